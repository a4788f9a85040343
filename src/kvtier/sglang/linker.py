"""SGLang's interface for an external cache. Each rank's scheduler builds one."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from kvtier.engine.autostart import with_socket
from kvtier.engine.embedded import EmbeddedServer, unapplied_limits
from kvtier.errors import UserError
from kvtier.settings import Topology, set_up
from kvtier.sglang import support
from kvtier.sglang.compat import models
from kvtier.sglang.compat.engine import Engine, LayerCounter, Linker, check_attaches_at_start
from kvtier.sglang.compat.hooks import Hooks
from kvtier.sglang.ranks import Ranks
from kvtier.sglang.side import RankSide

log = logging.getLogger(__name__)


class KVTierLinker(Linker):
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
        self.layer_done_counter = LayerCounter(0)
        check_attaches_at_start()  # SGLang answers its caller with this error
        try:
            self._attach(server_args, Ranks(params.tp_cache_group), extra_config)
        except UserError as error:
            raise SystemExit(f"kvtier: {error}") from None  # an exception would get a traceback

    def _attach(self, arguments: Any, ranks: Ranks, extra_config: dict[str, Any]) -> None:
        support.check_engine(arguments)
        engine, given = Engine(), models.flags_of(arguments)
        self.pools = {pool.name: pool.native for pool in engine.pools}
        topology = Topology(given.tp_size, given.dp_size / given.nnodes)
        found = set_up(keys=extra_config, topology=topology)
        # Data-parallel ranks have the same address, and so share a private server.
        settings = with_socket(found.settings, f"sglang {given.host}:{given.port}")
        self._embedded = EmbeddedServer(settings) if settings.autostart else None
        if ranks.is_first:
            for notice in found.notes + unapplied_limits(settings):
                log.warning("kvtier: %s", notice)
        self._side = RankSide(settings, arguments, engine, ranks, self.record_transfer_ready)
        Hooks(engine, self._side, self._side.weights).install(self)

    def lookup(self, rid: str, transfers: Sequence[Any]) -> list[int]:
        return [self._side.loads.beginning_pages]

    def prefetch(self, transfers: Sequence[Any]) -> Future[bool]:
        indices = {transfer.name: transfer.device_indices for transfer in transfers}
        return self._side.loads.copy([indices[name] for name in self.pools])

    def offload(self, transfers: Sequence[Any], session_id: str | None = None) -> bool:
        """Declined on every rank alike: `Stores` takes what it wants with its request."""
        return False

    def num_completed_offloads(self) -> int:
        return self._side.stores.count_ended()

    def pop_completed_offload(self) -> bool:
        return self._side.stores.take_oldest()

    def reset(self) -> None:
        self._side.reset()

    def close(self) -> None:
        self._side.close()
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
