"""What a stretch of work costs the server, and how long it keeps others waiting."""

import threading
import time
from pathlib import Path
from typing import Self

from kvtier import protocol
from kvtier.protocol.client import SILENCE_SECONDS, dial, wait_for
from kvtier.protocol.status import LoopStatus
from kvtier.tools.bench.results import Figure
from kvtier.tools.harness.processes import resident_bytes
from kvtier.tools.harness.server import CacheServer

_LONGEST_STEP_MILLISECONDS = 50
_SLOW_BUCKET = "0.005"
_SLOW_PERCENT = 1
_PING_SECONDS = 0.01
_REST_POLL_SECONDS = 0.0005


def cpu_seconds(server: CacheServer) -> float:
    """Of all its threads. /proc counts in ticks of 10 ms, too coarse for a round of lookups."""
    process_clock = (~server.pid << 3) | 2  # what clock_getcpuclockid(3) gives on Linux
    return time.clock_gettime(process_clock)


def cpu_seconds_at_rest(server: CacheServer) -> float:
    """A running thread's time is added only at the kernel's tick, which a short round can miss."""
    stat = Path(f"/proc/{server.pid}/stat")
    while stat.read_text().rpartition(")")[2].split()[0] == "R":
        time.sleep(_REST_POLL_SECONDS)
    return cpu_seconds(server)


def private_bytes(server: CacheServer) -> int:
    """Neither the pool nor mapped files."""
    return resident_bytes(server.pid, "Anon")


def longest_step(before: LoopStatus, after: LoopStatus) -> float:
    """Exact if it is the server's longest so far. Otherwise it is rounded up to a bucket."""
    steps = after.steps - before.steps
    bounds = [after.longest_seconds]
    for bound, count in after.buckets.items():
        if count - before.buckets.get(bound, 0) == steps:
            bounds.append(float(bound))
    return float(min(bounds))


def slow_share(before: LoopStatus, after: LoopStatus, pings: int) -> float:
    """Each ping is taken off as a quick step, or measuring would improve the share."""
    steps = after.steps - before.steps
    slow = steps - (after.buckets[_SLOW_BUCKET] - before.buckets.get(_SLOW_BUCKET, 0))
    return float(slow / max(steps - pings, slow, 1))


class Watch:
    """Measures a `with` block. With `since_start`, the steps before the block count too."""

    def __init__(self, server: CacheServer, since_start: bool = False) -> None:
        self.seconds = self.cpu_seconds = 0.0
        self._server = server
        self._since_start = since_start
        self._before = LoopStatus()
        self._after = self._before
        self._round_trips = [0.0]
        self._ending = threading.Event()
        self._pinger = threading.Thread(target=self._ping, daemon=True)

    def __enter__(self) -> Self:
        if not self._since_start:
            self._before = self._server.state().loop
        self._began, self._cpu_before = time.perf_counter(), cpu_seconds(self._server)
        self._wire = dial(str(self._server.socket))
        self._pinger.start()
        return self

    def __exit__(self, raised: object, *_: object) -> None:
        self._ending.set()
        self._pinger.join()
        self._wire.close()
        if not raised:
            self.seconds = time.perf_counter() - self._began
            self.cpu_seconds = cpu_seconds(self._server) - self._cpu_before
            self._after = self._server.state().loop

    def figures(self) -> list[Figure]:
        longest = 1000 * longest_step(self._before, self._after)
        slow = 100 * slow_share(self._before, self._after, len(self._round_trips))
        silence = 1000 * max(self._round_trips)
        return [
            Figure("longest step", longest, "ms", "lower", [], _LONGEST_STEP_MILLISECONDS, 20),
            Figure("steps over 5 ms", slow, "%", "lower", [], _SLOW_PERCENT, 0.5),
            Figure("longest silence", silence, "ms", "lower", [], 1000 * SILENCE_SECONDS, 50),
            Figure("server CPU", self.cpu_seconds, "s", "lower", noise=0.5),
            Figure("duration", self.seconds, "s", "lower", noise=1),
        ]

    def _ping(self) -> None:
        wire = self._wire
        while not wire.broken and not self._ending.wait(_PING_SECONDS):
            sent = time.perf_counter()
            wire.send(protocol.Ping())
            while not wire.broken and not self._ending.is_set():
                wait_for(wire, _PING_SECONDS)
                if list(wire.parse(wire.read())):
                    break
            self._round_trips.append(time.perf_counter() - sent)
