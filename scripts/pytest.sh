#!/usr/bin/env bash
# pytest, with the paths that the tests need, and the rights to mount and to make networks.
set -euo pipefail
cd "$(dirname "$0")/.."

unset PYTHONDONTWRITEBYTECODE # else each of the tests' many processes compiles its imports anew
pytest=(scripts/paths.sh .venv/bin/pytest "$@")
as_owner=(unshare --map-current-user --keep-caps --mount --net)
if unshare --mount --net true 2>/dev/null || ! "${as_owner[@]}" true 2>/dev/null; then
  exec "${pytest[@]}"
fi

# Any user has those rights in namespaces of their own. There is only loopback, so download first.
.venv/bin/python -c 'from tests.support.serving import download_smollm; download_smollm()'
export HF_HUB_OFFLINE=1 UV_OFFLINE=1
exec "${as_owner[@]}" sh -c '.venv/bin/python -m tests.support.network && exec "$@"' - "${pytest[@]}"
