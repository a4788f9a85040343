"""Recent requests, each known by a few of its keys, whose returns teach the model."""

from collections import deque
from collections.abc import Sequence
from functools import lru_cache

from msgspec import Struct

from kvtier.core.eviction.curve import STAGE_ENDS, STAGES, stage_of
from kvtier.core.eviction.model import KnownVisit, Model
from kvtier.core.eviction.traits import Past

_MARKS_AT = (1 / 4, 1 / 2, 3 / 4, 7 / 8, 15 / 16, 1)  # chains mostly part near their ends
_MOVES_PER_STAGE = 8  # spreads the ageing that an idle spell leaves over later calls
_MAX_DUE = 256


class _Record(Struct, eq=False, gc=False):
    visit: KnownVisit
    marks: tuple[bytes, ...]  # each stands for the chunks between it and the one before
    length: int
    past: Past
    unused: int  # chunks that no later request has asked for
    due_until: int = 0  # a stage. If it has not returned by then, it may fall due again


class History:
    """Follows each chain, cached or not, until it is asked for again or pushed out."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._due: dict[bytes, _Record] = {}  # by last key
        self._marks: dict[bytes, _Record] = {}
        self._stages: list[deque[_Record]] = [deque() for _ in range(STAGES)]
        self._records = 0

    def visit(self, keys: Sequence[bytes], now: float, limit: int) -> KnownVisit:
        """Learn from a chain of at least one key, and remember at most `limit` chains."""
        self.age(now)
        known, past = self._match(keys, now)
        visit = self._model.begin(past, len(keys), max(len(keys) - known, 0), now)
        marks = tuple([keys[depth - 1] for depth in _mark_depths(len(keys))])
        record = _Record(visit, marks, len(keys), past, unused=len(keys))
        self._marks.update(dict.fromkeys(marks, record))
        self._stages[0].append(record)
        self._records += 1
        for _ in range(min(self._records - limit, 2)):
            self._forget(next(filter(None, reversed(self._stages))).popleft())
        return visit

    def age(self, now: float) -> None:
        """Count the chains that have passed a stage unused, and note those that fall due."""
        for stage, records in enumerate(self._stages):
            if not records:
                continue
            cutoff, moves = now - STAGE_ENDS[stage], _MOVES_PER_STAGE
            while moves and records and records[0].visit.time <= cutoff:
                self._pass_stage(records.popleft(), stage)
                moves -= 1

    def due(self, now: float) -> list[tuple[bytes, KnownVisit]]:
        """The last key and the visit of each chain that is due to return, oldest first."""
        for key, record in list(self._due.items()):
            if not record.unused or stage_of(now - record.visit.time) > record.due_until:
                del self._due[key]
        return [(key, record.visit) for key, record in self._due.items()]

    def take_due(self, key: bytes) -> None:
        del self._due[key]

    def _pass_stage(self, record: _Record, stage: int) -> None:
        if not record.unused or stage + 1 == STAGES:
            self._forget(record)
            return
        share = record.unused / record.length
        self._model.pass_on(record.visit, stage, share)
        self._stages[stage + 1].append(record)
        if stage < record.due_until or share <= 0.5:
            return
        if self._model.is_due(record.visit, stage + 1):
            record.due_until = stage + 2  # `is_due` looks at two stages
            self._due[record.marks[-1]] = record
            if len(self._due) > _MAX_DUE:
                del self._due[next(iter(self._due))]

    def _match(self, keys: Sequence[bytes], now: float) -> tuple[int, Past]:
        """Count the reuse of earlier chains. Gives the known length, and the chain's past."""
        depths: dict[_Record, int] = {}
        record = None
        for key in filter(self._marks.__contains__, keys):
            record = self._marks.pop(key)
            depths[record] = _mark_depths(record.length)[record.marks.index(key)]
        if record is None:
            return 0, Past()
        for earlier, depth in depths.items():
            self._count_reuse(earlier, depth, now)
        known = depths[record]  # the deepest match
        if 2 * known < len(keys):
            return known, Past()  # only a common opening, such as a system prompt
        gap, lateness = now - record.visit.time, self._model.lateness(record.visit, now)
        return known, record.past.after(known == record.length, gap, lateness)

    def _count_reuse(self, record: _Record, depth: int, now: float) -> None:
        reused = max(record.unused - (record.length - depth), 0)
        record.unused -= reused
        stage = stage_of(now - record.visit.time)
        self._model.count_reuse(record.visit, stage, reused / record.length)

    def _forget(self, record: _Record) -> None:
        self._records -= 1
        self._model.forget(record.visit)
        for key in record.marks:
            if self._marks.get(key) is record:
                del self._marks[key]


@lru_cache(maxsize=1024)
def _mark_depths(length: int) -> tuple[int, ...]:
    return tuple(sorted({max(int(length * share), 1) for share in _MARKS_AT}))
