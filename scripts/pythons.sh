#!/usr/bin/env bash
# Builds the two environments of tests/test_pythons.py, on conda-forge's builds of CPython.
# It needs the uv that scripts/setup.sh installs.
set -euo pipefail
cd "$(dirname "$0")/.."

FOLDER=$(realpath .venv)/pythons

build() {
  local environment=$FOLDER/$1 version=$2 resolution=$3
  local python=$FOLDER/cpython-$version
  local install=(.venv/bin/uv pip install --quiet --system-certs --python "$environment/bin/python")

  [ -x "$python/bin/python" ] || scripts/conda.sh "$python" "python=$version"
  # From nothing each time: uv keeps whatever is installed, as long as it is within the bounds.
  .venv/bin/uv venv --quiet --clear --python "$python/bin/python" "$environment"
  "${install[@]}" --resolution "$resolution" --all-extras -r pyproject.toml --editable .
  grep -E '^(pytest|hypothesis)==' requirements/dev.txt | "${install[@]}" -r -
}

build lowest 3.11 lowest-direct
build newest 3.15 highest
