"""The order of the measurements, and the figures that compare one with another."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from statistics import median

from kvtier.errors import UserError
from kvtier.settings.sizes import format_size
from kvtier.tools.bench import empty_files
from kvtier.tools.bench.empty_files import CHUNK_BYTES
from kvtier.tools.bench.node import lookups, phases
from kvtier.tools.bench.node.rig import Rig, count_documents
from kvtier.tools.bench.node.watch import Watch, private_bytes
from kvtier.tools.bench.options import Node, Setup
from kvtier.tools.bench.results import Figure, Run
from kvtier.tools.bench.session import Session

_READY_RATIO = 2
_INDEX_BYTES = 250
_WORK_RATIO = 10


def run(workload: Node, setup: Setup) -> None:
    documents = count_documents(workload)
    _check_room(workload, documents, setup.disk_dir)
    with Session("node", workload, setup) as session:
        session.results.settings = asdict(workload)  # the rest of a setup is for engines
        session.note(f"{workload.waiters:,} waiters share {documents:,} prompts of 20,000 tokens")
        try:
            tenth = _at_a_tenth(session, workload)
            _at_full_size(session, workload, tenth)
        except (UserError, OSError) as error:
            session.fail(f"kvtier did not finish: {error}. See {session.logs}")


def _at_a_tenth(session: Session, workload: Node) -> dict[str, Watch]:
    """The same phases with a tenth of the chunks, of which only the CPU time is reported."""
    watches = {}
    session.progress("running with a tenth of the chunks")
    with _rig(session, workload, workload.chunks // 10) as rig:
        with rig.filled_server():
            pass
        with rig.slow_server() as server:
            watches["recovery"], _ = phases.recover(rig, server)
            watches["waiters"] = phases.serve_waiters(rig, server, rig.waiters)
            watches["loss of a disk"] = phases.lose_disk(rig, server)
        with rig.slow_server() as server:
            empty_files.wait_for_recovery(server, rig.chunks)
            watches["clear"] = phases.clear(rig, server)
    return watches


def _at_full_size(session: Session, workload: Node, tenth: dict[str, Watch]) -> None:
    watches = {}

    def report(case: str, watch: Watch, *more: Figure) -> None:
        watches[case] = watch
        session.add(Run("kvtier", case, [*watch.figures(), *more]))

    with _rig(session, workload, workload.chunks) as rig, _rig(session, workload, 0) as empty:
        session.progress(f"making {rig.chunks:,} files")
        with rig.filled_server() as server:
            session.progress("measuring lookups")
            for case, on_disk in (("lookups in RAM", False), ("lookups on disk", True)):
                session.add(Run("kvtier", case, lookups.measure(rig, server, on_disk)))

        session.progress("measuring a recovery, the waiters and the loss of a disk")
        _start_empty(empty)
        with rig.slow_server() as server:
            watch, slowest = phases.recover(rig, server)
            answer = Figure("slowest lookup", 1000 * slowest, "ms", "lower", noise=50)
            report("recovery", watch, answer)
            few = phases.serve_waiters(rig, server, rig.waiters[: len(rig.waiters) // 10])
            report("waiters", phases.serve_waiters(rig, server, rig.waiters))
            report("loss of a disk", phases.lose_disk(rig, server))

        # A new server has the lost disk again. The clear is last, as it takes the files.
        session.progress("measuring the start, the index and a clear")
        empty_bytes = _start_empty(empty)
        began = time.perf_counter()
        with rig.slow_server() as server:
            empty_files.wait_for_recovery(server, rig.chunks)
            session.add(Run("kvtier", "start", _start(rig, empty, time.perf_counter() - began)))
            full_bytes = private_bytes(server) - empty_bytes
            report("clear", phases.clear(rig, server))
            server.clear()  # of what was stored meanwhile
            left_bytes = private_bytes(server) - empty_bytes
        session.add(Run("kvtier", "index", _index(rig, full_bytes, left_bytes)))
        session.add(Run("kvtier", "growth of server CPU", _growth(watches, tenth, few)))


@contextmanager
def _rig(session: Session, workload: Node, chunks: int) -> Iterator[Rig]:
    log = session.logs / f"server-{chunks}-chunks.log"
    with session.disk_folder() as folder:
        yield Rig(workload, chunks, folder, session.socket, log)


def _start_empty(empty: Rig) -> int:
    """Returns the memory of a server that has no files."""
    with empty.slow_server() as server:
        empty_files.wait_for_recovery(server, 0)
        return private_bytes(server)


def _start(rig: Rig, empty: Rig, recovery_seconds: float) -> list[Figure]:
    ready, empty_ready = median(rig.ready_seconds), median(empty.ready_seconds)
    return [
        Figure("ready", ready, "s", "lower", rig.ready_seconds, _READY_RATIO * empty_ready, 0.2),
        Figure("ready with no files", empty_ready, "s", "lower", empty.ready_seconds, noise=0.2),
        Figure("recovered, with no requests", recovery_seconds, "s", "lower", noise=0.5),
    ]


def _index(rig: Rig, full_bytes: int, left_bytes: int) -> list[Figure]:
    each, left = max(0, full_bytes) / rig.chunks, max(0, left_bytes) / rig.chunks
    return [
        Figure("memory for each chunk", each, "B", "lower", [], _INDEX_BYTES),
        Figure("left of it after the clear", left, "B", "lower", noise=_INDEX_BYTES / 10),
    ]


def _growth(full: dict[str, Watch], tenth: dict[str, Watch], few: Watch) -> list[Figure]:
    """Each phase has a figure too, as the waiters' large share would hide it in the total."""
    total, tenth_total = (sum(w.cpu_seconds for w in each.values()) for each in (full, tenth))
    ratios = {
        "ten times the waiters": full["waiters"].cpu_seconds / few.cpu_seconds,
        "ten times the chunks": total / tenth_total,
    }
    for case, watch in full.items():
        ratios[f"ten times the chunks: {case}"] = watch.cpu_seconds / tenth[case].cpu_seconds
    return [Figure(name, ratio, "", "lower", [], _WORK_RATIO, 1) for name, ratio in ratios.items()]


def _check_room(workload: Node, documents: int, folder: Path) -> None:
    """Running out of either would show only after minutes, and would harm others on that disk."""
    system = os.statvfs(folder)
    if system.f_files and system.f_favail < 1.1 * workload.chunks:
        raise UserError(
            f"{folder} has room for only {system.f_favail:,} more files: "
            "lower --chunks or choose another --disk-dir"
        )
    real_chunks = documents * empty_files.PREFIX_POSITIONS * (workload.tp + 1)
    # A real file is a header and a page. An empty one costs its name and perhaps its inode.
    needed = real_chunks * 2 * CHUNK_BYTES + workload.chunks * 512
    if shutil.disk_usage(folder).free < needed:
        raise UserError(
            f"{folder} has less than {format_size(needed)} free: "
            "lower --chunks or choose another --disk-dir"
        )
