"""Refuses an engine as soon as it has a config. vLLM makes connectors only after the weights."""

import functools
import sys
from typing import Any

from kvtier.errors import Refusal, UserError


def install(connector: str) -> None:
    """An engine without our connector is left as it is."""
    arguments = sys.modules.get("vllm.engine.arg_utils")
    if arguments is None:  # this process makes no config
        return
    create = arguments.EngineArgs.create_engine_config

    @functools.wraps(create)
    def create_and_check(self: Any, *args: Any, **kwargs: Any) -> Any:
        transfer = self.kv_transfer_config
        if isinstance(transfer, arguments.KVTransferConfig) and transfer.has_connector(connector):
            from kvtier.vllm.settings import adopt_offloading

            adopt_offloading(self)
        config = create(self, *args, **kwargs)
        if config.kv_transfer_config and config.kv_transfer_config.has_connector(connector):
            _check(config)
        return config

    arguments.EngineArgs.create_engine_config = create_and_check


def _check(config: Any) -> None:
    from kvtier.vllm import settings, support

    settings.count_replicas(config)
    try:
        support.check_engine(config)
        settings.set_up_of(config)
    except UserError as error:
        raise Refusal(str(error)) from None
