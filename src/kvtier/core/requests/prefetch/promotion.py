"""While the disks are idle, read ahead what the policy expects to be asked for."""

import math
from typing import NamedTuple

from kvtier.core.index.entry import Entry, Hold
from kvtier.core.index.shards import count_chunks
from kvtier.core.requests.match import Steps
from kvtier.core.requests.order import Urgency
from kvtier.core.requests.prefetch.plan import PrefetchPlan
from kvtier.core.requests.prefetch.planner import Planner
from kvtier.core.stats.stats import Stats
from kvtier.core.tiers.storage import Storage

_GIVE_UP_SECONDS = 2.0


class _Promoted(NamedTuple):
    plan: PrefetchPlan
    hold: Hold
    deadline: float


class Promotion:
    """One prefix at a time, so that none takes the place of another that is due as soon."""

    def __init__(self, storage: Storage, planner: Planner, stats: Stats) -> None:
        self.running: _Promoted | None = None
        self._storage = storage
        self._planner = planner
        self._stats = stats
        self._resting = True  # until a tick finds the disks idle
        self._cleared = -math.inf

    def clear(self, now: float) -> None:
        """RAM stays as empty as the operator left it, until requests fill it."""
        self._cleared = now
        self._end()

    def tick(self, now: float) -> None:
        if self.running and now > self.running.deadline:
            self._end()
            self._resting = True
        disks = self._storage.disks.tiers
        if disks and not any(disk.reads.running for disk in disks):
            self._resting = False

    def advance(self, now: float) -> bool:
        """Plan the next prefix, once all reads of the last have started. True if it has."""
        if self.running and _is_done(self.running.plan):
            self._end()
        if self.running or self._resting:
            return False
        key = next(self._storage.index.policy.expected(now), None)
        if key is None:
            self._resting = True
            return False
        tail = self._storage.index.get(key)
        if tail is not None and tail.visit.time > self._cleared:
            steps = _prefix(_with_output(tail))
            if steps.cold:
                hold = self._storage.holds.keep(self, steps.entries)
                plan = self._planner.add(self, None, self._planner.order(Urgency.EXPECTED), steps)
                self.running = _Promoted(plan, hold, now + _GIVE_UP_SECONDS)
        return True

    def _end(self) -> None:
        promoted, self.running = self.running, None
        if promoted is not None:
            self._planner.remove(promoted.plan)
            self._stats.promoted += count_chunks(promoted.plan.fetched.values())
            self._storage.holds.release(promoted.hold)


def _with_output(tail: Entry) -> Entry:
    """The policy knows a request by its prompt, but the next turn brings the output back too."""
    while tail.child is not None and tail.child.visit is tail.visit:
        tail = tail.child
    return tail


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
