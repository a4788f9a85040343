#!/usr/bin/env bash
# Puts the servers and programs that the tests start into .venv. It needs no root.
set -euo pipefail
cd "$(dirname "$0")/.."

echo "Installing Valkey, SeaweedFS, Helm and fio into .venv/programs ..."
# SeaweedFS 4.18 stalls writes for its first 15 s.
scripts/conda.sh .venv/programs valkey-server=9.1.0 seaweedfs=4.09 kubernetes-helm=4.2.0 fio=3.41
