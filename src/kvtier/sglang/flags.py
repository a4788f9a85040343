"""SGLang's flags: those that attach kvtier, and those that it cannot serve beside."""

from collections.abc import Iterable, Mapping

from kvtier.errors import UserError
from kvtier.settings.foreign.rules import Refused
from kvtier.settings.foreign.table import SGLANG_FLAGS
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


def field_of(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def of_other_caches(flags: Iterable[str]) -> dict[str, str]:
    """Those of the flags that set another cache, each with why it is refused."""
    rules = {flag: SGLANG_FLAGS.find(field_of(flag)) for flag in flags}
    return {flag: rule.instead for flag, rule in rules.items() if isinstance(rule, Refused)}


_OTHER_CACHES = (
    "--enable-hierarchical-cache",
    "--hicache-storage-backend",
    "--enable-lmcache",
    "--enable-flexkv",
    "--radix-cache-backend",
)
_BESIDE_KV = "kvtier would restore KV without what SGLang keeps beside it"
_OTHER_LAYOUT = "kvtier cannot copy KV that is laid out so"
_REPLAYS = "SGLang would keep only a part of each window"
# Refused if they are set at all.
REFUSED = of_other_caches(_OTHER_CACHES) | {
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
