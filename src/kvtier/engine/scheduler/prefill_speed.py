"""How fast this engine computes a prompt, at each depth, apart from the decoding beside it."""

import bisect
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

_LEAST_TOKENS = 128  # a smaller step measures overhead, not speed
_LEAST_SHARE = 1 / 4  # of the largest step: a long prefix is recomputed in large steps
_SAMPLES = 7
# A token costs more the more tokens come before it, so each band is measured apart.
_BAND_STARTS = [0, *(4096 << doublings for doublings in range(12))]


class Batch(NamedTuple):
    """What one step computes."""

    prefills: Sequence[range] = ()  # the tokens of each request that has several to compute
    decodes: int = 0  # how many other requests

    @property
    def is_empty(self) -> bool:
        return not (self.prefills or self.decodes)


class _Sample(NamedTuple):
    seconds_per_token: float
    tokens: int


class PrefillSpeed:
    """`given` is in tokens a second, and replaces all measuring."""

    def __init__(self, given: float | None = None) -> None:
        self._given = given
        self._steps: deque[tuple[float, Batch]] = deque(maxlen=64)  # scheduled and not yet done
        self._last_done = 0.0
        self._decode_steps: deque[tuple[float, int]] = deque(maxlen=3)  # seconds, requests
        self._largest = 0
        self._samples: dict[int, deque[_Sample]] = defaultdict(lambda: deque(maxlen=_SAMPLES))
        self._seconds_per_token: dict[int, float] = {}  # by band

    @property
    def known(self) -> bool:
        return bool(self._given or self._seconds_per_token)

    @property
    def computing(self) -> bool:
        return not all(batch.is_empty for _, batch in self._steps)

    @property
    def decode_seconds(self) -> float:
        """A step's time when nothing is prefilled."""
        return min(self._decode_steps)[0] if self._decode_steps else 0.0

    def seconds_for(self, start: int, end: int) -> float:
        """To compute these tokens. A band that is not measured is taken for the one before it."""
        if self._given:
            return (end - start) / self._given
        measured = self._seconds_per_token
        seconds, per_token = 0.0, measured[min(measured)]
        for band in range(_band_of(end) + 1):
            per_token = measured.get(band, per_token)
            stop = end if band == _band_of(end) else _BAND_STARTS[band + 1]
            seconds += per_token * max(0, stop - max(start, _BAND_STARTS[band]))
        return seconds

    def step_scheduled(self, batch: Batch) -> None:
        self._steps.append((time.monotonic(), batch))

    def step_done(self) -> None:
        now = time.monotonic()
        scheduled, batch = self._steps.popleft() if self._steps else (now, Batch())
        seconds = now - max(scheduled, self._last_done)
        self._last_done = now
        if batch.prefills:
            self._learn(batch, seconds)
        elif batch.decodes:
            self._decode_steps.append((seconds, batch.decodes))

    def _learn(self, batch: Batch, seconds: float) -> None:
        tokens = sum(map(len, batch.prefills))
        self._largest = max(self._largest, tokens)
        least = max(_LEAST_TOKENS, self._largest * _LEAST_SHARE)
        if tokens < least:
            return
        depth = sum(len(each) * (each.start + each.stop) // 2 for each in batch.prefills) // tokens
        seconds = max(seconds - self._seconds_without_prefill(batch), seconds / 10)
        self._samples[_band_of(depth)].append(_Sample(seconds / tokens, tokens))
        self._seconds_per_token = {}
        for band, samples in self._samples.items():
            times = sorted(each.seconds_per_token for each in samples if each.tokens >= least)
            if times:  # the median, so that a pause or a warm-up counts for nothing
                self._seconds_per_token[band] = times[(len(times) - 1) // 2]

    def _seconds_without_prefill(self, batch: Batch) -> float:
        if not self._decode_steps:
            return 0.0
        seconds, decodes = min(self._decode_steps)
        return seconds * min(1.0, max(1, batch.decodes) / decodes)


def _band_of(token: int) -> int:
    return bisect.bisect_right(_BAND_STARTS, token) - 1
