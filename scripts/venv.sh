#!/usr/bin/env bash
# Makes an empty .venv. conda-forge's CPython is the version that the pins are for, has its headers,
# and is built with a profile, which runs the suite a fifth faster.
set -euo pipefail
cd "$(dirname "$0")/.."

if scripts/conda.sh .venv/pythons/cpython-3.11 python=3.11; then
  PYTHON=.venv/pythons/cpython-3.11/bin/python
else
  echo "Cannot get CPython from conda-forge, so .venv uses ${PYTHON:=python3}" >&2
fi
"$PYTHON" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
  { echo "kvtier needs Python 3.11 or newer: run again with PYTHON=/path/to/python3.11" >&2; exit 1; }
"$PYTHON" -m venv .venv
