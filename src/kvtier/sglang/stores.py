"""Stores what SGLang puts into its tree, which keeps it locked until every rank has copied it."""

from collections import deque
from concurrent.futures import Future
from itertools import takewhile
from typing import Any

from kvtier.sglang.compat.engine import Engine
from kvtier.sglang.first_rank import FirstRank
from kvtier.sglang.ranks import Ranks
from kvtier.sglang.transfers import Transfers


class Stores:
    """Every rank takes every store, even with no server, or their trees would come to differ."""

    def __init__(
        self, engine: Engine, ranks: Ranks, first_rank: FirstRank | None, transfers: Transfers
    ) -> None:
        self.pending: deque[tuple[int, Future[bool]]] = deque()  # with the job, oldest first
        self._engine = engine
        self._ranks = ranks
        self._first_rank = first_rank
        self._transfers = transfers

    def inserted(self, request: Any, node: Any, tokens: int) -> None:
        first, slots = self._first_rank, self._engine.slots_of(node)
        store = self._ranks.from_first(lambda: first and first.store(request, slots, tokens))
        if store:
            pages = sum(len(chunk.blocks) for chunk in store.chunks if chunk.group == 0)
            self._engine.lock_for_store(node, pages * self._engine.page_tokens)
            self.pending.append((store.job, self._transfers.submit(store, slots)))

    def count_ended(self) -> int:
        return len(list(takewhile(lambda store: store[1].done(), self.pending)))

    def take_oldest(self) -> bool:
        """It has ended on every rank. Gives whether it succeeded on this one."""
        job, future = self.pending.popleft()
        if self._first_rank:
            self._first_rank.store_ended(job)
        return future.result()
