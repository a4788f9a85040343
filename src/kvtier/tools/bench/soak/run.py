"""Runs the traffic and the faults, and reports what came of them."""

import asyncio
import os
import random
import time
from collections import Counter
from contextlib import ExitStack, suppress

from kvtier.tools.bench.client import connect
from kvtier.tools.bench.options import ModelShape, Remote, Soak, SoakSetup
from kvtier.tools.bench.results import Figure, Run, failed_requests
from kvtier.tools.bench.session import Session
from kvtier.tools.bench.soak.faults import Faults
from kvtier.tools.bench.soak.rig import Pair, Rig
from kvtier.tools.bench.soak.tally import WRONG, ModelTally, coverage, findings, never_exercised
from kvtier.tools.bench.soak.traffic import COPIED, RETRIED, SAMPLES, SUBAGENTS, Traffic
from kvtier.tools.bench.soak.verdicts import read_verdicts
from kvtier.tools.harness.processes import Process, resident_bytes, together

UNERASED = "remote entries that outlived an erasure"
_AT_QUOTA = 0.9  # of it


def run(workload: Soak, setup: SoakSetup, remote: Remote) -> None:
    with Session("soak", workload, setup) as session, ExitStack() as folders:
        session.results.settings |= remote.shown()
        rig = Rig(session, setup, remote, folders)
        if setup.systems or setup.lmcache_path:
            session.note("A soak is of kvtier alone: --systems and --lmcache-path change nothing")
        if not rig.remote_link:
            session.note("The remote store gets no faults: only a file:// one can be given them")
        session.progress(f"starting {2 * len(rig.pairs)} engines")
        with together(*rig.processes):
            result, covered = asyncio.run(_Soak(workload, session, rig).run())
        session.add(result)
        judge(session, workload, result, covered)


def judge(session: Session, workload: Soak, result: Run, covered: list[Figure]) -> None:
    """A short run may miss something by chance, but a full one that does has proved too little."""
    values = {figure.name: figure.value for figure in result.figures}
    advice = f"Keep {session.logs} and report it."
    if values[WRONG]:
        session.fail(f"An engine was given wrong KV. {advice}")
    if values[UNERASED]:
        session.fail(f"An erasure left some of its tenant's entries behind. {advice}")
    if gaps := never_exercised(covered):
        if workload.minutes >= Soak.minutes:
            session.fail(f"{gaps}. Run it with the default sizes and --fault-seconds")
        else:
            session.note(gaps)


class _Soak:
    """Nothing is killed in the last third, so that leaks show."""

    def __init__(self, workload: Soak, session: Session, rig: Rig) -> None:
        self._workload, self._session, self._rig = workload, session, rig
        self._seconds = 60 * workload.minutes
        self._faults = Faults(rig, workload.seed)
        self._times_at_quota = 0

    async def run(self) -> tuple[Run, list[Figure]]:
        """The result, and those of its figures that say what was covered."""
        rig, seed = self._rig, self._workload.seed
        async with connect(self._session.setup.timeout) as http:
            traffic = [Traffic(p, rig.salts, http, self._session.progress, seed) for p in rig.pairs]
            users = asyncio.gather(*(each.run(self._seconds) for each in traffic))
            growth = await self._inject_faults()
            await users
        models = list(map(_tally, rig.pairs, traffic))
        covered = list(coverage(models))
        covered.append(
            Figure("times a tenant was at its quota", self._times_at_quota, "", "higher")
        )
        covered += _counted({f"faults: {name}": n for name, n in self._faults.counts.items()})
        requests = [request for each in traffic for request in each.requests]
        counts = {
            "requests": len(requests),
            RETRIED: sum(each.counts[RETRIED] for each in traffic),
            UNERASED: self._faults.unerased_entries,
        }
        sources = Counter[str]()
        for model in models:
            sources.update(model.sources)
        figures = [
            *findings(models),
            failed_requests(requests),
            *_counted(counts),
            *covered,
            *growth,
        ]
        return Run("kvtier", "soak", figures, requests, dict(sources)), covered

    async def _inject_faults(self) -> list[Figure]:
        """Gives how the processes grew, from when each had warmed up until the end."""
        watched: dict[str, tuple[Process, float]] = {
            _name_of_survivor(pair): (pair.survivor, 1 / 6) for pair in self._rig.pairs
        }
        watched["server"] = self._rig.server, 3 / 4
        earlier: dict[str, tuple[int, int]] = {}
        pauses, began = random.Random(self._workload.seed), time.monotonic()
        while (share := (time.monotonic() - began) / self._seconds) < 1:
            for name, (process, since) in watched.items():
                if share >= since and name not in earlier:
                    earlier[name] = await _usage(process)
            await asyncio.to_thread(self._faults.inject, kills=share < 2 / 3)
            await asyncio.sleep(pauses.uniform(0, 2 * self._workload.fault_seconds))
            await asyncio.to_thread(self._look_around)
        growth = []
        for name, (old_memory, old_count) in earlier.items():
            memory, count = await _usage(watched[name][0])
            growth.append(Figure(f"{name}'s memory", memory, "B", "lower", limit=old_memory))
            growth.append(Figure(f"{name}'s descriptors", count, "", "lower", limit=old_count))
        return growth

    def _look_around(self) -> None:
        rig = self._rig
        for process in (rig.server, *(pair.survivor for pair in rig.pairs)):
            process.check_alive()
        self._faults.revive_engines()
        small = rig.server.state().tenants.get(rig.small_tenant)
        if small and small.used_bytes.get("disk", 0) > _AT_QUOTA * rig.small_disk_quota:
            self._times_at_quota += 1


def _tally(pair: Pair, traffic: Traffic) -> ModelTally:
    sources = pair.survivor.metrics().by("vllm:kvtier_prompt_tokens_total", "source")
    counts = {name: traffic.counts[name] for name in (SAMPLES, SUBAGENTS, COPIED)}
    return ModelTally(pair.shape, read_verdicts(pair.model), sources, counts)


def _counted(counts: dict[str, int]) -> list[Figure]:
    return [Figure(name, count, "", "lower") for name, count in counts.items()]


def _name_of_survivor(pair: Pair) -> str:
    is_dense = pair.shape is ModelShape.DENSE
    return "surviving engine" if is_dense else f"surviving {pair.shape} engine"


async def _usage(process: Process) -> tuple[int, int]:
    """Resident bytes and descriptors, with its children's: the least over a second."""
    samples = []
    for _ in range(10):
        memory = shared = descriptors = 0
        for pid in process.pids():
            with suppress(OSError):
                memory += resident_bytes(pid, "Anon", "File")
                shared = max(shared, resident_bytes(pid, "Shmem"))  # each may map the one pool
                descriptors += len(os.listdir(f"/proc/{pid}/fd"))
        samples.append((memory + shared, descriptors))
        await asyncio.sleep(0.1)
    return min(memory for memory, _ in samples), min(count for _, count in samples)
