"""Requests with a common prefix share one load. The first leads, and the others wait for it.

They then find the prefix in the engine's own cache, with all that the leader goes on to compute.
"""

import bisect
import math
import time
from collections.abc import Container
from dataclasses import dataclass

from kvtier.engine.scheduler import policy
from kvtier.engine.scheduler.prefill_speed import PrefillSpeed
from kvtier.engine.scheduler.state import Lead, LoadPlan, RequestState


@dataclass(eq=False)
class _Leader:
    state: RequestState
    plan: LoadPlan
    first: int  # position
    prefix_hashes: list[bytes]  # from there on, without a hand-off's tail
    reads_due: float | None  # when they should end; None if all is in RAM

    def shared_positions(self, prefix_hashes: list[bytes]) -> int:
        theirs = self.prefix_hashes
        ours = prefix_hashes[self.first : self.first + len(theirs)]
        # Finds the first that differs. All later ones differ too.
        return bisect.bisect_left(range(len(ours)), True, key=lambda at: ours[at] != theirs[at])


class Leaders:
    """A plan counts from the moment that the engine takes it, which it may tell only later."""

    def __init__(self, speed: PrefillSpeed, under_way: Container[str]) -> None:
        self._speed = speed
        self._under_way = under_way  # an aborted request's blocks stay taken until its load ends
        self._by_request: dict[str, _Leader] = {}
        self._by_hash: dict[bytes, list[_Leader]] = {}

    def add(self, state: RequestState, plan: LoadPlan, read_seconds: float) -> None:
        request, size = state.request, plan.geometry.chunk_tokens
        first, stop = plan.start // size, min(math.ceil(plan.end / size), request.tokens // size)
        due = time.monotonic() + read_seconds if read_seconds else None
        leader = _Leader(state, plan, first, plan.prefix_hashes[first:stop], due)
        self._by_request[request.id] = leader
        for prefix_hash in leader.prefix_hashes:
            self._by_hash.setdefault(prefix_hash, []).append(leader)

    def remove(self, request_id: str) -> None:
        leader = self._by_request.pop(request_id, None)
        if leader is None:
            return
        for prefix_hash in leader.prefix_hashes:
            self._by_hash[prefix_hash].remove(leader)
            if not self._by_hash[prefix_hash]:
                del self._by_hash[prefix_hash]

    def find(self, prefix_hashes: list[bytes], on_device: int, size: int) -> Lead | None:
        """A load that brings this prefix's next chunk, and is worth waiting for."""
        position = on_device // size
        if position >= len(prefix_hashes):
            return None
        for leader in filter(self._is_loading, self._by_hash.get(prefix_hashes[position], ())):
            shared = leader.shared_positions(prefix_hashes)
            if leader.state.request.shares_blocks and self._is_worth_it(leader, shared, on_device):
                return Lead(leader.state, (leader.first + shared) * size)
        return None

    def seconds_to_compute(self) -> float:
        """What the running loads save. With no cache, a later request would queue for that long."""
        if not self._speed.known:
            return 0.0
        plans = (each.plan for each in filter(self._is_loading, self._by_request.values()))
        return sum(self._speed.seconds_for(plan.start, plan.end) for plan in plans)

    def _is_loading(self, leader: _Leader) -> bool:
        request = leader.state.request
        return request.is_loading or request.id in self._under_way

    def _is_worth_it(self, leader: _Leader, shared: int, on_device: int) -> bool:
        geometry, whole = leader.plan.geometry, len(leader.prefix_hashes)
        if geometry.has_windows:  # the leader loads windows only for its own end
            return shared == whole
        if 2 * shared >= whole or leader.reads_due is None:
            return True
        # Reads that are overdue may take as long again.
        seconds = abs(leader.reads_due - time.monotonic())
        opening = policy.Option((leader.first + shared) * geometry.chunk_tokens, seconds)
        return self._speed.known and policy.worth_waiting(self._speed, on_device, opening)
