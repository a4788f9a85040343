"""Prompts whose KV is only on a disk so slow that computing it again is faster."""

from collections.abc import AsyncIterator
from statistics import fmean

from kvtier.bench.client import Client
from kvtier.bench.options import PacedSetup, SlowDisk
from kvtier.bench.results import Run, first_token_times, summarise
from kvtier.bench.session import Session, finish
from kvtier.bench.systems import KVTier, System, paced_engines
from kvtier.bench.text import fresh_text
from kvtier.errors import UserError


def run(workload: SlowDisk, setup: PacedSetup) -> None:
    bandwidth = round(setup.prefill_speed * setup.bytes_per_token / workload.slowdown)

    async def measure(system: System, client: Client) -> AsyncIterator[Run]:
        client.begin(f"disk {workload.slowdown:g}x slower than prefill")
        prompts = [fresh_text(workload.prompt_tokens) for _ in range(workload.repeats)]
        if isinstance(system, KVTier):
            for prompt in prompts:
                await client.ask(prompt, measured=False)
            restart_with_slow_disk(system)
        before = system.counters()
        for prompt in prompts:
            await client.ask(prompt)
        figures = summarise("mean time to first token", first_token_times(client.requests), fmean)
        yield finish(system, client, figures, system.counters() - before)

    def restart_with_slow_disk(system: KVTier) -> None:
        system.drop_to_disk()
        system.server.stop()
        system.server.command += ["--disk-bandwidth", f"{bandwidth}B"]
        system.server.start().wait()
        system.wait_until_connected()
        stored = system.server.status()["tiers"]["disk"]["used_bytes"]
        if stored < 0.9 * workload.repeats * workload.prompt_tokens * setup.bytes_per_token:
            raise UserError("the disk lacks the prompts: raise --disk-size or --prompt-tokens")

    longest = workload.prompt_tokens + 17
    with Session("slow-disk", workload, setup) as session:
        engines = paced_engines(setup, session.scratch, longest, longest)
        session.run(["no-cache", "kvtier"], engines, measure)
