"""Prefixes whose turn it is to be renewed in the remote store.

The store sees no local hit, and gets a prefix's tail after its head. Left alone it would evict the
heads, which makes the tails useless. So each prefix that is used or grows is renewed, tail first.
"""

from collections import OrderedDict
from typing import NamedTuple

from kvtier.core.index.entry import Entry

MOST_POSITIONS = 250  # in a batch. With its pause, that is a thousand a second
_MOST_CHUNKS = 1024
_PAUSE_SECONDS = 0.25
_SETTLE_SECONDS = 1.0  # so that a prefix that is being written is renewed once
_MOST_TAILS = 4096


class _Turn(NamedTuple):
    due: float
    was_used: bool


class Renewals:
    def __init__(self) -> None:
        self._tails: OrderedDict[Entry, _Turn] = OrderedDict()
        self._paused_until = 0.0

    def add(self, position: Entry, now: float, was_used: bool) -> None:
        """Add a prefix's positions in order: each takes its parent's place."""
        due = now + _SETTLE_SECONDS
        if position.parent is not None and position.parent in self._tails:
            was_used |= self._tails.pop(position.parent).was_used
        if position in self._tails:
            due = self._tails[position].due
            was_used |= self._tails[position].was_used
        self._tails[position] = _Turn(due, was_used)
        if len(self._tails) > _MOST_TAILS:
            self._tails.popitem(last=False)

    def clear(self) -> None:
        self._tails.clear()

    def next_batch(self, now: float) -> dict[Entry, bool]:
        """Positions, each before its parent, and whether a request has used them."""
        batch: dict[Entry, bool] = {}
        positions = chunks = 0
        while self._tails and now >= self._paused_until:
            position, turn = next(iter(self._tails.items()))
            if turn.due > now or positions >= MOST_POSITIONS or chunks >= _MOST_CHUNKS:
                break
            del self._tails[position]
            batch[position] = batch.pop(position, False) or turn.was_used
            positions += 1
            chunks += known(position).bit_count()
            if position.parent is not None:
                waiting = self._tails.get(position.parent, turn)
                self._tails[position.parent] = _Turn(turn.due, turn.was_used or waiting.was_used)
                self._tails.move_to_end(position.parent, last=False)
        if batch:
            self._paused_until = now + _PAUSE_SECONDS
        return batch


def known(entry: Entry) -> int:
    """Its chunks that this node knows of, wherever they are."""
    return entry.ram | entry.disk | (entry.remote.mask if entry.remote else 0)
