"""One rank's cache: follows the scheduler through a step. The methods are in that order."""

import functools
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kvtier.engine.copiers import devices
from kvtier.engine.identity.namespace import name_in_memory
from kvtier.engine.layout import Layout, Pages
from kvtier.engine.worker.shard import open_shard
from kvtier.errors import UserError
from kvtier.protocol import SchedulerHello
from kvtier.protocol.geometry import Group
from kvtier.settings import Settings
from kvtier.sglang import identity
from kvtier.sglang.compat import models, requests
from kvtier.sglang.compat.engine import Engine
from kvtier.sglang.compat.hooks import Candidate, Verdict
from kvtier.sglang.first_rank import FirstRank
from kvtier.sglang.loads import Loads
from kvtier.sglang.ranks import Ranks
from kvtier.sglang.stores import Stores
from kvtier.sglang.transfers import Transfers
from kvtier.sglang.weights import Checksums, SglangWeightWatch


class RankSide:
    def __init__(
        self,
        settings: Settings,
        arguments: Any,
        engine: Engine,
        ranks: Ranks,
        mark: Callable[[], Sequence[Any]],
    ) -> None:
        assert settings.socket is not None
        given = models.flags_of(arguments)
        engine_id = ranks.from_first(lambda: uuid.uuid4().hex)
        checksums = Checksums(engine, ranks)
        name, file_bytes = _name_weights(settings, arguments, checksums, ranks)
        namespace = identity.namespace_of(arguments, name)
        layout = _layout_of(engine)
        hello = identity.worker_hello(engine_id, ranks.number, arguments, engine, layout)
        device = functools.partial(devices.device_for, torch.device(engine.pools[0].native.device))
        shard = open_shard(
            settings.socket, hello, layout, device, settings.copy_path, settings.timeout
        )
        self._engine = engine
        self._first_rank = None
        if ranks.is_first:
            ours = _scheduler_hello(engine_id, given, namespace, engine, ranks.count)
            self._first_rank = FirstRank(settings, ours, engine, given)
        self._transfers = Transfers(shard, engine.page_tokens, mark)
        self.loads = Loads(engine, ranks, self._first_rank, self._transfers)
        self.stores = Stores(engine, ranks, self._first_rank, self._transfers)
        self.weights = SglangWeightWatch(
            namespace, self._change_namespace, engine, checksums, file_bytes, given.attn_dp_size > 1
        )

    def arrive(self, request: Any) -> None:
        self._engine.match(request)
        if self._first_rank and not requests.is_health_check(request):
            self._first_rank.arrive(request)

    def before_step(self) -> None:
        self._transfers.poll()
        if self._first_rank:
            self._first_rank.begin_step()

    def loads_published(self) -> None:
        self.loads.take_ended()

    def reserved_tokens(self) -> int:
        return sum(load.rest for load in self.loads.awaited)

    def will_free_slots(self) -> bool:
        """Or hand them to a request that is waiting for them."""
        return bool(self.stores.pending) or self.loads.will_free_slots

    def consider(self, candidate: Candidate) -> Verdict:
        self.weights.in_use()
        return self.loads.consider(candidate)

    def batch_begins(self, batch: Sequence[Any], extends: Sequence[range]) -> None:
        self.weights.in_use()
        self._transfers.poll()
        if self._first_rank:
            self._first_rank.batch_begins(batch, extends)
        self._transfers.start_stores()

    def inserted(self, request: Any, node: Any, tokens: int) -> None:
        self.stores.inserted(request, node, tokens)

    def batch_ended(self) -> None:
        self._transfers.poll()
        if self._first_rank:
            self._first_rank.batch_ended()

    def idle(self) -> None:
        if self._first_rank:
            self._first_rank.idle()
        self._transfers.wait_briefly()

    def has_copies(self, loads_too: bool) -> bool:
        return bool(self.stores.pending) or (loads_too and self.loads.will_free_slots)

    def wait_for_copies(self) -> None:
        self._transfers.wait_briefly()

    def reset(self) -> None:
        """The tree is about to be emptied."""
        self._transfers.drain()
        while self.stores.pending:
            self.stores.take_oldest()
        self.weights.device_is_empty()

    def close(self) -> None:
        self._transfers.close()
        if self._first_rank:
            self._first_rank.tracker.close()

    def _change_namespace(self, namespace: dict[str, str]) -> None:
        if self._first_rank:
            self._first_rank.tracker.change_namespace(namespace)


def _name_weights(
    settings: Settings, arguments: Any, checksums: Checksums, ranks: Ranks
) -> tuple[str, int | None]:
    """With the bytes of their files, if they are named by those."""
    if settings.weights_id:
        return settings.weights_id, None
    if by_files := ranks.from_first(lambda: identity.weights_by_files(arguments)):
        return by_files
    checksum = checksums.read()
    if checksum is None or models.flags_of(arguments).attn_dp_size > 1:
        raise UserError(
            "kvtier cannot tell these weights from others, as they come from no files. "
            "Set weights_id to a name that changes whenever the weights do."
        )
    return name_in_memory(checksum), None


def _layout_of(engine: Engine) -> Layout:
    tensors = [pool.tensors() for pool in engine.pools]
    groups = [[Pages(address, size, size) for address, _, size in each] for each in tensors]
    return Layout(groups, [min(length // size for _, length, size in each) for each in tensors])


def _scheduler_hello(
    engine_id: str, given: Any, namespace: dict[str, str], engine: Engine, shards: int
) -> SchedulerHello:
    model, page = str(given.served_model_name)[:200], engine.page_tokens
    is_prefiller = given.disaggregation_mode == "prefill"
    return SchedulerHello(
        engine=engine_id,
        name=f"{model}-prefill" if is_prefiller else model,
        is_unnamed=True,
        model=model,
        role="kv_producer" if is_prefiller else "kv_both",
        namespace=namespace,
        groups=tuple(Group(page, pool.window, trimmed=bool(pool.window)) for pool in engine.pools),
        shards=shards,
    )
