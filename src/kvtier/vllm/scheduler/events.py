"""vLLM's KV events for what the node's cache holds, so that routers can send requests to it."""

import itertools
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec import Struct
from vllm.distributed.kv_events import BlockStored

from kvtier.engine.scheduler.interfaces import EngineRequest
from kvtier.protocol import IN_RAM, IN_REMOTE, ON_DISK, Located, Watch
from kvtier.protocol.geometry import Group
from kvtier.vllm import compat
from kvtier.vllm.scheduler import descriptions

_REPEAT_SECONDS = 10.0  # a chunk that many requests use is announced again only this often
_MOST_WAITING = 1 << 16  # chunks. While so many wait for their events, no more are asked about
# A step's work, in blocks that are announced. It grows with the step, to keep up with any prefill.
_BLOCKS_PER_STEP = 1024
_EVENTS_PER_COMPUTED_BLOCK = 4
_REMOVAL_COST = 2  # of a chunk, or of finding that it needs no event


class _Announced(Struct, gc=False):
    description: bytes
    media: tuple[str, ...] = ()
    at: float = 0.0  # when it was last announced in full


class _Use(NamedTuple):
    request: Any
    positions: list[int]
    chunk_tokens: int


class _News(NamedTuple):
    prefix_hash: bytes
    places: int
    use: _Use | None = None  # None for a move
    position: int = 0


class Events:
    """The server bounds how many chunks are announced: it tells of the oldest as gone."""

    def __init__(self, pool: Any, block_tokens: int, hash_tokens: int) -> None:
        self._descriptions = descriptions.Descriptions(pool, block_tokens, hash_tokens)
        self._block_tokens = block_tokens
        self._announced: dict[bytes, _Announced] = {}  # by prefix hash
        self._withdrawn: list[_Announced] = []  # their removals have yet to be published
        self._numbers = itertools.count()
        self._asked: dict[int, _Use] = {}  # by the watch's number
        self._news: deque[_News] = deque()
        self._budget = _BLOCKS_PER_STEP

    @property
    def awaits_answer(self) -> bool:
        return bool(self._asked)

    @property
    def has_news(self) -> bool:
        return bool(self._news or self._withdrawn)

    def used(
        self, request: EngineRequest, chunks: dict[bytes, int], chunk_tokens: int
    ) -> Watch | None:
        now = time.monotonic()
        due = [each for each in chunks if self._is_due(each, now)]
        if not due or len(self._news) >= _MOST_WAITING:
            return None
        watch = Watch(next(self._numbers), due)
        self._asked[watch.number] = _Use(request.native, [chunks[h] for h in due], chunk_tokens)
        return watch

    def located(self, news: Located) -> None:
        pairs = zip(news.prefix_hashes, news.places, strict=True)
        if news.watch is None:
            self._news.extend(_News(*pair) for pair in pairs)
        elif use := self._asked.pop(news.watch, None):
            for pair, position in zip(pairs, use.positions, strict=True):
                self._news.append(_News(*pair, use, position))

    def disconnected(self) -> None:
        self._asked.clear()
        self._news.clear()
        self._withdraw_all()

    def device_was_reset(self, succeeded: bool) -> None:
        """vLLM publishes `AllBlocksCleared`, so each chunk's next use has to announce it."""
        if succeeded:
            self._withdraw_all()

    def step_scheduled(self, tokens: int) -> None:
        computed = tokens // self._block_tokens
        self._budget = _BLOCKS_PER_STEP + computed * _EVENTS_PER_COMPUTED_BLOCK

    def take(self) -> list[Any]:
        """This step's share. Withdrawals go first, as a new chunk may have the same blocks."""
        events: list[Any] = []
        work, now = 0, time.monotonic()
        while self.has_news and work < self._budget:
            if self._withdrawn:
                new = _change(self._withdrawn.pop(), ())
            else:
                new = self._events_for(self._news.popleft(), now)
            events += new
            stores = (event for event in new if isinstance(event, BlockStored))
            work += _REMOVAL_COST + sum(len(event.block_hashes) for event in stores)
        return events

    def _is_due(self, prefix_hash: bytes, now: float) -> bool:
        chunk = self._announced.get(prefix_hash)
        return chunk is None or now - chunk.at >= _REPEAT_SECONDS

    def _events_for(self, news: _News, now: float) -> list[Any]:
        chunk, events = self._announced.get(news.prefix_hash), []
        if news.use and news.places and self._is_due(news.prefix_hash, now):
            if chunk is None:
                request, _, size = news.use
                start = news.position * size
                chunk = _Announced(self._descriptions.of_chunk(request, start, start + size))
                self._announced[news.prefix_hash] = chunk
            # Dynamo's workers count a block's stores, and would wait for as many removals.
            events = _change(chunk, ())
            chunk.at = now
        if chunk is None:
            return []
        if not news.places:
            del self._announced[news.prefix_hash]
        return events + _change(chunk, _media_of(news.places))

    def _withdraw_all(self) -> None:
        self._withdrawn += self._announced.values()
        self._announced = {}


def events_for(
    vllm_config: Any, manager: Any, groups: Sequence[Group], hash_tokens: int
) -> Events | None:
    """None if events are off, or if no group has the whole prefix, which is what routers match."""
    config = vllm_config.kv_events_config
    full = [group for group in groups if group.window is None and not group.rebuilt]
    if not (config and config.enable_kv_cache_events and full):
        return None
    events = Events(manager.block_pool, full[0].block_tokens, hash_tokens)
    compat.after(manager, "reset_prefix_cache", events.device_was_reset)
    return events


def _media_of(places: int) -> tuple[str, ...]:
    """Routers take `DISK` and `STORAGE` for one tier, so a removal from either would end both."""
    media = ["CPU"] if places & IN_RAM else []
    if places & ON_DISK:
        media.append("DISK")
    elif places & IN_REMOTE:
        media.append("STORAGE")
    return tuple(media)


def _change(chunk: _Announced, media: tuple[str, ...]) -> list[Any]:
    """The events that leave the chunk in just these media."""
    earlier, chunk.media = chunk.media, media
    events = [descriptions.removed(chunk.description, m) for m in earlier if m not in media]
    return events + [descriptions.stored(chunk.description, m) for m in media if m not in earlier]
