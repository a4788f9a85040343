"""SGLang's flags: those that attach kvtier, and those that it cannot serve beside."""

from collections.abc import Mapping

from kvtier.errors import UserError
from kvtier.sglang import LINKER

ENABLE_FLAG = "--enable-unified-cache-external-linker"
BACKEND_FLAG = "--unified-cache-external-linker-backend"
CONFIG_FLAG = "--unified-cache-external-linker-config"
PAGE_FLAG = "--page-size"
PAGE_TOKENS, LEAST_PAGE_TOKENS = 64, 16
CONFIG = {
    "linker": LINKER,
    "linker_module_path": "kvtier.sglang",
    "load_mode": "prefetch",
    "prefetch_policy": "wait_complete",
}

ANOTHER_CACHE = "kvtier takes the place of that cache"
_BESIDE_KV = "kvtier would restore KV without what SGLang keeps beside it"
_OTHER_LAYOUT = "kvtier cannot copy KV that is laid out so"
_REPLAYS = "SGLang would keep only a part of each window"
# Refused if they are set at all.
REFUSED = {
    "--enable-hierarchical-cache": ANOTHER_CACHE,
    "--hicache-storage-backend": ANOTHER_CACHE,
    "--enable-lmcache": ANOTHER_CACHE,
    "--enable-flexkv": ANOTHER_CACHE,
    "--radix-cache-backend": ANOTHER_CACHE,
    "--disable-radix-cache": "kvtier loads into SGLang's radix cache",
    "--enable-linker-mla-dedup": "kvtier stores MLA's KV once by itself",
    "--enable-return-routed-experts": _BESIDE_KV,
    "--enable-return-indexer-topk": _BESIDE_KV,
    "--enable-prefill-weight-versions": _BESIDE_KV,
    "--enable-unified-memory": _OTHER_LAYOUT,
    "--enable-page-major-kv-layout": _OTHER_LAYOUT,
    "--enable-hisparse": _OTHER_LAYOUT,
    "--enable-kv-cache-sharding": _OTHER_LAYOUT,
    "--enable-prefill-cp": _OTHER_LAYOUT,
    "--enable-encoder-swa-bounded-replay": _REPLAYS,
    "--enable-decoder-swa-bounded-replay": _REPLAYS,
    "--dllm-algorithm": "a diffusion model's KV depends on later tokens",
    "--elastic-ep-backend": "kvtier's copies could break graph capture",
}


def is_ours(config: object) -> bool:
    return isinstance(config, dict) and config.get("linker") == LINKER


def refuse(flag: str, why: str, place: str = "") -> UserError:
    return UserError(f"drop {flag}{place}: {why}")


def check_config(config: Mapping[str, object]) -> None:
    """SGLang's other ways to load answer a failed load with 503, or give a sound one up."""
    for key, ours in CONFIG.items():
        if config.get(key, ours) != ours:
            raise UserError(f"{CONFIG_FLAG} has {key} {config[key]!r}: kvtier needs {ours!r}")
    if config.get("prefetch_async_lookup"):
        raise refuse("prefetch_async_lookup", "kvtier looks up at arrival", f" from {CONFIG_FLAG}")
    if not isinstance(config.get("linker_extra_config", {}), dict):
        raise UserError('linker_extra_config must be a JSON object, like {"ram": "50GB"}')
