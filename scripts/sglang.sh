#!/usr/bin/env bash
# Builds .venv/sglang, in which real SGLang serves on a CPU, and which has no vLLM.
# It needs the .venv of scripts/setup.sh, and the compiler that scripts/system.sh sees to.
set -euo pipefail
cd "$(dirname "$0")/.."

FOLDER=$PWD/.venv/sglang
site_of() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

echo "Installing SGLang into .venv/sglang (about 1 GB) ..."
.venv/bin/uv venv --quiet --clear --python .venv/bin/python "$FOLDER"
.venv/bin/uv pip install --quiet --system-certs --python "$FOLDER/bin/python" --no-deps \
  -r requirements/sglang.txt --editable .

site=$(site_of "$FOLDER")
ln -s "$(site_of "$PWD/.venv")"/{torch,torchgen,functorch,torch-*.dist-info} "$site"
# PyPI's torchvision registers operators that the CPU's torch lacks.
: >"$site/torchvision/_meta_registrations.py"
cat >"$site/sgl_kernel.py" <<'END'
"""SGLang imports its GPU kernels even on a CPU. The tests call none."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name} needs a GPU")

    return missing
END

# SGLang compiles its hash at first use, which would hold up a test for half a minute.
PATH=$FOLDER/bin:$PATH SGLANG_USE_CPU_ENGINE=1 "$FOLDER/bin/python" -W ignore -c '
from sglang.srt.mem_cache.utils import get_hash_str
get_hash_str([0], None, 1)'
