"""The vLLM connector. `KVTierConnector` is the only public name in the package."""

from typing import Any

CONNECTOR = "KVTierConnector"


def register() -> None:
    """vLLM's plugin entry point. It runs in every vLLM process, so it imports little."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    from kvtier.vllm import preflight

    try:
        KVConnectorFactory.register_connector(CONNECTOR, __name__, CONNECTOR)
    except ValueError:
        return  # it is registered already
    preflight.install(CONNECTOR)


def __getattr__(name: str) -> Any:
    if name != CONNECTOR:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        from kvtier.vllm.connector import KVTierConnector
    except ImportError as error:
        raise ImportError(f"kvtier needs vLLM 0.32 or newer: {error}") from None

    register()  # MultiConnector finds its children's statistics by name
    return KVTierConnector
