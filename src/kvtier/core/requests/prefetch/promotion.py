"""While the disks are idle, read ahead what the policy expects to be asked for."""

import math
from collections import deque
from typing import NamedTuple

from kvtier.core.index.entry import Entry, Hold
from kvtier.core.requests.match import Steps
from kvtier.core.requests.order import Urgency
from kvtier.core.requests.prefetch.plan import PrefetchPlan
from kvtier.core.requests.prefetch.planner import Planner
from kvtier.core.stats.stats import Stats
from kvtier.core.tiers.storage import Storage

_GIVE_UP_SECONDS = 2.0
_ENDED_PER_TICK = 8


class _Promoted(NamedTuple):
    plan: PrefetchPlan
    hold: Hold
    deadline: float


class Promotion:
    def __init__(self, storage: Storage, planner: Planner, stats: Stats) -> None:
        self.running: list[_Promoted] = []
        self._storage = storage
        self._planner = planner
        self._stats = stats
        self._expected: deque[bytes] = deque()
        self._cleared = -math.inf

    def clear(self, now: float) -> None:
        """RAM stays as empty as the operator left it, until requests fill it."""
        self._cleared = now
        for promoted in list(self.running):
            self._end(promoted)

    def tick(self, now: float) -> None:
        over = [each for each in self.running if _is_done(each.plan) or now > each.deadline]
        for promoted in over[:_ENDED_PER_TICK]:
            self._end(promoted)
        disks = self._storage.disks.tiers
        if self.running or self._expected or not disks:
            return
        if not any(disk.reads.running for disk in disks):
            self._expected.extend(self._storage.index.policy.expected(now))

    def advance(self, now: float) -> bool:
        """Plan one prefix. True if there are more."""
        tail = self._storage.index.get(self._expected.popleft()) if self._expected else None
        if tail is not None and tail.visit.time > self._cleared:
            steps = _prefix(tail)
            if steps.cold:
                hold = self._storage.holds.keep(self, steps.entries)
                plan = self._planner.add(self, None, self._planner.order(Urgency.EXPECTED), steps)
                deadline = now + _GIVE_UP_SECONDS * (len(self.running) + 1)
                self.running.append(_Promoted(plan, hold, deadline))
        return bool(self._expected)

    def _end(self, promoted: _Promoted) -> None:
        self.running.remove(promoted)
        self._planner.remove(promoted.plan)
        self._stats.promoted += sum(map(int.bit_count, promoted.plan.fetched.values()))
        self._storage.holds.release(promoted.hold)


def _is_done(plan: PrefetchPlan) -> bool:
    return plan.cursor == len(plan.entries)


def _prefix(tail: Entry) -> Steps:
    """What the node has of this prefix up to its first gap, and the windows of its last use."""
    chain: list[Entry] = []
    windows: list[Entry] = []
    entry: Entry | None = tail
    while entry is not None:
        if entry.ram or entry.disk:
            chain.append(entry)
        else:
            chain.clear()
            windows.clear()
        if entry.windows is not None and entry.windows.visit is tail.visit:
            windows.append(entry.windows)
        entry = entry.parent
    masks = [(entry.ram | entry.disk) & entry.table.full for entry in reversed(chain)]
    masks += [leaf.ram | leaf.disk for leaf in reversed(windows)]
    return Steps([*reversed(chain), *reversed(windows)], masks)
