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
        is_ours = isinstance(transfer, arguments.KVTransferConfig) and transfer.has_connector(
            connector
        )
        if is_ours and self.kv_offloading_size is not None:
            raise Refusal("vLLM would offload in place of kvtier: drop --kv-offloading-size")
        config = create(self, *args, **kwargs)
        if config.kv_transfer_config and config.kv_transfer_config.has_connector(connector):
            from kvtier.vllm.support import check_engine

            try:
                check_engine(config)
            except UserError as error:
                raise Refusal(str(error)) from None
        return config

    arguments.EngineArgs.create_engine_config = create_and_check
