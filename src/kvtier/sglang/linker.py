"""SGLang's interface for an external cache. Each rank's scheduler builds one."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from kvtier.engine.autostart import with_socket
from kvtier.engine.embedded import EmbeddedServer, unapplied_limits
from kvtier.errors import UserError
from kvtier.settings import load_settings
from kvtier.sglang import compat, support
from kvtier.sglang.driver import Driver
from kvtier.sglang.ranks import Ranks

log = logging.getLogger(__name__)


class KVTierLinker(compat.Linker):
    """Keeps KV in a kvtier server. `linker_extra_config` takes any of kvtier's settings."""

    load_mode = "prefetch"
    supported_load_modes = ("prefetch",)

    def __init__(
        self,
        server_args: Any,
        params: Any,
        *,
        components: object,
        extra_config: dict[str, Any],
        forward_stream: Any,
    ) -> None:
        self.forward_stream = forward_stream
        self.layer_done_counter = compat.LayerCounter(0)
        compat.check_attaches_at_start()  # SGLang answers its caller with this error
        try:
            self._attach(server_args, Ranks(params.tp_cache_group), extra_config)
        except UserError as error:
            raise SystemExit(f"kvtier: {error}") from None  # an exception would get a traceback

    def _attach(self, arguments: Any, ranks: Ranks, extra_config: dict[str, Any]) -> None:
        support.check_engine(arguments)
        engine, given = compat.Engine(), compat.flags_of(arguments)
        self.pools = {pool.name: pool.native for pool in engine.pools}
        # Data-parallel ranks have the same address, and so share a private server.
        settings = with_socket(load_settings(extra_config), f"sglang {given.host}:{given.port}")
        self._embedded = EmbeddedServer(settings) if settings.autostart else None
        for notice in () if ranks.number else unapplied_limits(settings):
            log.warning("kvtier: %s", notice)
        self._driver = Driver(settings, arguments, engine, ranks, self.record_transfer_ready)
        engine.hook(self._driver, self._driver.weights, self)

    def lookup(self, rid: str, transfers: Sequence[Any]) -> list[int]:
        return self._driver.loads.offer()

    def prefetch(self, transfers: Sequence[Any]) -> Future[bool]:
        indices = {transfer.name: transfer.device_indices for transfer in transfers}
        return self._driver.loads.copy([indices[name] for name in self.pools])

    def offload(self, transfers: Sequence[Any], session_id: str | None = None) -> bool:
        """Declined on every rank alike: `Stores` takes what it wants with its request."""
        return False

    def num_completed_offloads(self) -> int:
        return self._driver.stores.count_ended()

    def pop_completed_offload(self) -> bool:
        return self._driver.stores.take_oldest()

    def reset(self) -> None:
        self._driver.reset()

    def close(self) -> None:
        self._driver.close()
        if self._embedded:
            self._embedded.close()

    # Layer-wise loads are never asked for: one that failed would fail its request.

    def load(self, rid: str, transfers: Sequence[Any]) -> bool:
        return False

    def start_layer_wise_loading(self) -> int:
        return -1

    def finish_layer_wise_loading(self, counter_index: int) -> bool:
        return True

    def cancel_queued_load(self, rid: str) -> bool:
        return False
