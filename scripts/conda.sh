#!/usr/bin/env bash
# conda.sh FOLDER PACKAGE...: makes FOLDER anew, with these packages of conda-forge.
set -euo pipefail
folder=$(realpath --canonicalize-missing "$1")
shift
cd "$(dirname "$0")/.."

# One at a time, since they share a cache of downloads.
mkdir -p .venv
exec 9>.venv/conda.lock
flock 9

rm -rf "$folder"
trap 'rm -rf "$folder"' ERR
if command -v micromamba >/dev/null; then
  micromamba create --quiet --yes --prefix "$folder" --override-channels --channel conda-forge "$@"
  exit
fi

# rattler is the conda project's installer as a library, and PyPI has it.
[ -x .venv/rattler/bin/pip ] || "${PYTHON:-python3}" -m venv .venv/rattler
.venv/rattler/bin/pip install --quiet py-rattler==0.28.0
.venv/rattler/bin/python - "$folder" "$@" <<'END'
import asyncio
import os
import sys

import rattler


async def create(folder, *packages):
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], packages, virtual_packages=machine)
    await rattler.install(records, folder, show_progress=False)


asyncio.run(create(*sys.argv[1:]))
os._exit(0)  # its threads may abort an interpreter that ends in the usual way
END
