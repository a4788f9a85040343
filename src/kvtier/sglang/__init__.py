"""The SGLang linker. `KVTierLinker` is the only public name in the package."""

from typing import Any

LINKER = "KVTierLinker"


def register() -> None:
    """SGLang's plugin entry point. It runs in every SGLang process, so it imports little."""
    from kvtier.sglang import preflight

    preflight.install()


def __getattr__(name: str) -> Any:
    if name != LINKER:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kvtier.sglang.linker import KVTierLinker

    return KVTierLinker
