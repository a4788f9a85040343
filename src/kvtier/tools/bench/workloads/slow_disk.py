"""Prompts whose KV is only on a disk so slow that computing it again is faster."""

from collections.abc import AsyncIterator, Callable
from functools import partial
from statistics import fmean

from kvtier.errors import UserError
from kvtier.protocol.status import DiskStatus
from kvtier.settings.sizes import format_size
from kvtier.tools.bench.client import Client
from kvtier.tools.bench.comparison import Comparison, finish
from kvtier.tools.bench.options import PacedSetup, SlowDisk
from kvtier.tools.bench.own import sizing
from kvtier.tools.bench.own.command import Command
from kvtier.tools.bench.own.comparison import OwnComparison
from kvtier.tools.bench.results import Run, first_token_times, summarise
from kvtier.tools.bench.systems import KVTier, System, paced_engines
from kvtier.tools.bench.text import fresh_text

# From the status of a disk tier that was given the prompts, the bandwidth to restart it with.
Bandwidth = Callable[[DiskStatus], float]
_LACKING = "the disk lacks the prompts: raise --disk-size or --prompt-tokens"


def run(workload: SlowDisk, setup: PacedSetup) -> None:
    def bandwidth(disk: DiskStatus) -> float:
        expected = workload.repeats * workload.prompt_tokens * setup.bytes_per_token
        if disk.used_bytes < 0.9 * expected:
            raise UserError(_LACKING)
        return setup.prefill_speed * setup.bytes_per_token / workload.slowdown

    longest = workload.prompt_tokens + 17
    with Comparison("slow-disk", workload, setup) as session:
        engines = paced_engines(setup, session.scratch, longest, longest)
        session.run(["no-cache", "kvtier"], engines, partial(_measure, bandwidth, workload))


def run_own(workload: SlowDisk, setup: PacedSetup, command: Command) -> None:
    def measure(sized: SlowDisk, system: System, client: Client) -> AsyncIterator[Run]:
        def bandwidth(disk: DiskStatus) -> float:
            if disk.evictions or not disk.used_bytes:
                raise UserError(_LACKING)
            prefill_seconds = sized.repeats * session.pace.seconds(sized.prompt_tokens, 0)
            speed = float(disk.used_bytes) / prefill_seconds / sized.slowdown
            session.note(f"kvtier's disk was slowed to {format_size(speed)}/s")
            return speed

        return _measure(bandwidth, sized, system, client)

    no_peers = "the benchmark can slow only kvtier's disk"
    with OwnComparison("slow-disk", workload, setup, command, no_peers) as session:
        session.compare(sizing.slow_disk, measure)


async def _measure(
    bandwidth: Bandwidth, workload: SlowDisk, system: System, client: Client
) -> AsyncIterator[Run]:
    client.begin(f"disk {workload.slowdown:g}x slower than prefill")
    prompts = [fresh_text(workload.prompt_tokens) for _ in range(workload.repeats)]
    if isinstance(system, KVTier):
        system.forget()  # so that the disk holds these prompts only
        for prompt in prompts:
            await client.ask(prompt, measured=False)
        _restart_with_slow_disk(system, bandwidth)
    before = system.counters()
    for prompt in prompts:
        await client.ask(prompt)
    figures = summarise("mean time to first token", first_token_times(client.requests), fmean)
    yield finish(system, client, figures, system.counters() - before)


def _restart_with_slow_disk(system: KVTier, bandwidth: Bandwidth) -> None:
    system.drop_to_disk()
    speed = round(bandwidth(system.server.disk()))
    system.server.stop()
    system.server.command += ["--disk-bandwidth", f"{speed}B"]
    system.server.start().wait()
    system.wait_until_connected()
