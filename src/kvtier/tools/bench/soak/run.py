"""Runs the traffic and the faults, and reports what came of them."""

import asyncio
import contextlib
import random
from collections.abc import AsyncIterator
from pathlib import Path

import aiohttp

from kvtier.errors import UserError
from kvtier.tools.bench.client import Client
from kvtier.tools.bench.options import Soak, SoakSetup
from kvtier.tools.bench.paced import PacedEngine
from kvtier.tools.bench.results import FAILED, Figure, Run
from kvtier.tools.bench.session import Session
from kvtier.tools.bench.soak.faults import Faults
from kvtier.tools.bench.text import fresh_text
from kvtier.tools.harness.processes import CacheServer, Process, together

VERDICTS = "verdicts"  # in the model's folder: tokens checked and words wrong, for each hit
_WORKER = "kvtier.tools.bench.soak.worker.VerifyingWorker"
_LONGEST_TOKENS = 8000
_CONVERSATIONS = 50
_USERS = 6


def run(workload: Soak, setup: SoakSetup) -> None:
    with Session("soak", workload, setup) as session, session.disk_folder() as disk:
        logs, model = session.output / "logs", session.scratch / "model"
        flags = ["--ram", f"{setup.ram}B", "--disk", disk, "--disk-size", f"{setup.disk_size}B"]
        server = CacheServer(*flags, socket=session.scratch / "socket", log=logs / "server.log")
        survivor, victim = (
            PacedEngine(
                model,
                device_bytes=setup.device,
                max_tokens=_LONGEST_TOKENS + 2000,
                prefill_speed=setup.prefill_speed,
                bytes_per_token=setup.bytes_per_token,
                worker=_WORKER,
                connector=server.connector(),
                log=logs / f"{name}.log",
            )
            for name in ("survivor", "victim")
        )
        (model / VERDICTS).touch()
        session.progress("starting two engines")
        with together(server, survivor, victim):
            faults = Faults(server, victim, Path(disk), workload.seed)
            soak = _Soak(workload, session, faults, server, survivor, victim)
            result = asyncio.run(soak.run())
        verdicts = [line.split() for line in (model / VERDICTS).read_text().splitlines()]
        checked, wrong = (sum(int(verdict[column]) for verdict in verdicts) for column in (0, 1))
        result.figures[:0] = [
            Figure("wrong 8-byte words", wrong, "", "lower"),
            Figure("KV verified", checked * setup.bytes_per_token, "B", "higher"),
        ]
        session.add(result)
        if wrong:
            raise UserError(f"An engine was given wrong KV. Keep {logs} and report it.")


class _Soak:
    """One engine is never killed, and nothing is in the last third, so that leaks show."""

    def __init__(
        self,
        workload: Soak,
        session: Session,
        faults: Faults,
        server: CacheServer,
        survivor: PacedEngine,
        victim: PacedEngine,
    ) -> None:
        self._workload, self._session, self._faults = workload, session, faults
        self._server, self._survivor, self._victim = server, survivor, victim
        self._seconds = 60 * workload.minutes
        self._random = random.Random(workload.seed)
        self._histories = [""] * _CONVERSATIONS
        self._cut_off = 0

    async def run(self) -> Run:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(force_close=True),
            timeout=aiohttp.ClientTimeout(total=self._session.setup.timeout),
        ) as http:
            steady, shaky = (
                Client(http, engine.url, engine.model, self._session.progress)
                for engine in (self._survivor, self._victim)
            )
            steady.begin("surviving engine")
            shaky.begin("other engine")
            users = asyncio.gather(*(self._converse(steady, shaky) for _ in range(_USERS)))
            growth = [figure async for figure in self._inject_faults(steady)]
            await users
        requests = steady.requests + shaky.requests
        counts = {FAILED: sum(bool(request.error) for request in requests)}
        counts |= {"requests": len(requests), "retried after an engine's death": self._cut_off}
        counts |= {f"faults: {name}": count for name, count in self._faults.counts.items()}
        figures = [Figure(name, count, "", "lower") for name, count in counts.items()]
        sources = self._survivor.metrics().by("vllm:kvtier_prompt_tokens_total", "source")
        return Run("kvtier", "soak", figures + growth, requests, sources)

    async def _converse(self, steady: Client, shaky: Client) -> None:
        choose, faults = self._random, self._faults
        while steady.now() < self._seconds:
            await asyncio.sleep(choose.expovariate(2))
            number = choose.randrange(_CONVERSATIONS)
            history = self._histories[number]
            if not history or history.count(" ") > _LONGEST_TOKENS:
                history = fresh_text(choose.randint(200, _LONGEST_TOKENS // 2))
            prompt, tokens = history + fresh_text(choose.randint(1, 900)), choose.randint(1, 40)
            client = shaky if faults.victim_is_up and choose.random() < 0.5 else steady
            if choose.random() < 0.1:  # the user hangs up
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(steady.ask(prompt, tokens), choose.uniform(0, 0.1))
                continue
            request, answer = await client.ask(prompt, tokens)
            if request.error and client is shaky and not faults.victim_is_up:
                shaky.requests.remove(request)
                self._cut_off += 1
                _, answer = await steady.ask(prompt, tokens)
            self._histories[number] = prompt + answer

    async def _inject_faults(self, clock: Client) -> AsyncIterator[Figure]:
        watched = {"surviving engine": (self._survivor, 1 / 6), "server": (self._server, 3 / 4)}
        earlier: dict[str, tuple[int, int]] = {}
        while clock.now() < self._seconds:
            share = clock.now() / self._seconds
            for name, (process, since) in watched.items():
                if share >= since and name not in earlier:
                    earlier[name] = await _usage(process)
            await asyncio.to_thread(self._faults.inject, kills=share < 2 / 3)
            await asyncio.sleep(self._random.uniform(0, 2 * self._workload.fault_seconds))
            await asyncio.to_thread(self._faults.revive_engine)
        for name, (memory, descriptors) in earlier.items():
            now = await _usage(watched[name][0])
            yield Figure(f"{name}'s memory", now[0], "B", "lower", limit=memory)
            yield Figure(f"{name}'s descriptors", now[1], "", "lower", limit=descriptors)


async def _usage(process: Process) -> tuple[int, int]:
    """Resident bytes and descriptors of its process group: the least over a second."""
    samples = []
    for _ in range(10):
        memory = descriptors = 0
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                fields = stat.read_text().rpartition(")")[2].split()
                if int(fields[2]) == process.pid:
                    memory += int(fields[21]) * 4096
                    descriptors += len(list((stat.parent / "fd").iterdir()))
        samples.append((memory, descriptors))
        await asyncio.sleep(0.1)
    return min(memory for memory, _ in samples), min(count for _, count in samples)
