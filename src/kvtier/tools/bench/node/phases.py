"""What a node goes through. Each phase checks the server's answers, and fails on a wrong one."""

import itertools
import time
from pathlib import Path

from kvtier.errors import UserError
from kvtier.protocol.keys import HASH_BYTES
from kvtier.tools.bench import empty_files
from kvtier.tools.bench.empty_files import PREFIX_POSITIONS
from kvtier.tools.bench.node.engine import Prompt, Ticket, WireEngine
from kvtier.tools.bench.node.rig import Rig
from kvtier.tools.bench.node.watch import Watch
from kvtier.tools.harness.server import CacheServer
from kvtier.tools.harness.stand_in import hashes_of

_NEW_POSITIONS = 8
_PAUSE_SECONDS = 0.05  # between the requests that go on beside a recovery or a clear


def recover(rig: Rig, server: CacheServer) -> tuple[Watch, float]:
    """Returning and new prompts arrive meanwhile. Also gives the longest wait for an answer."""
    slowest = 0.0
    with Watch(server, since_start=True) as watch, WireEngine(server.socket, rig.tp) as engine:
        for number, document in enumerate(itertools.cycle(rig.documents)):
            [request] = engine.look_up([document])
            slowest = max(slowest, request.answer_seconds)
            promised = request.hit  # any length is right while the scan goes on
            if (loaded := engine.serve(request)) < promised:
                raise UserError(f"During recovery, a hit of {promised} chunks loaded {loaded}")
            engine.store(hashes_of(f"during recovery {number}", _NEW_POSITIONS))
            if not server.disk().recovering:
                break
            time.sleep(_PAUSE_SECONDS)
    empty_files.wait_for_recovery(server, rig.chunks)
    return watch, slowest


def serve_waiters(rig: Rig, server: CacheServer, prompts: list[Prompt]) -> Watch:
    """All arrive at once, and are then served in order."""
    server.clear("ram")
    with WireEngine(server.socket, rig.tp) as engine, Watch(server) as watch:
        for request in queue_up(engine, prompts):
            if (loaded := engine.serve(request)) != PREFIX_POSITIONS:
                raise UserError(f"A waiter loaded {loaded} of its {PREFIX_POSITIONS} chunks")
    return watch


def lose_disk(rig: Rig, server: CacheServer) -> Watch:
    """The queue is served without one disk. The disk is back afterwards, for the next server."""
    disk, lost = _disk_to_lose(rig)
    server.clear("ram")
    with WireEngine(server.socket, rig.tp) as engine:
        requests = queue_up(engine, rig.waiters)
        with rig.losing(disk):
            with Watch(server) as watch:
                loaded = [engine.serve(request) for request in requests]
            if min(loaded) == PREFIX_POSITIONS:
                raise UserError("Every waiter was served in full, though a disk was lost")
            for document in rig.documents:
                intact = len(list(itertools.takewhile(lambda key: key not in lost, document)))
                if (hit := _hit(engine, document)) < intact:
                    raise UserError(f"A prompt hit {hit} chunks with {intact} on the other disks")
            server.kill()  # or it would go on to delete what it has given up on that disk
    return watch


def clear(rig: Rig, server: CacheServer) -> Watch:
    """The waiters stay queued, and new prompts are stored meanwhile."""
    new_prompts = 0
    with WireEngine(server.socket, rig.tp) as engine:
        requests = queue_up(engine, rig.waiters)
        with Watch(server) as watch:
            engine.begin_clear()
            while engine.command_running:
                time.sleep(_PAUSE_SECONDS)
                engine.store(hashes_of(f"during the clear {new_prompts}", _NEW_POSITIONS))
                new_prompts += 1
            loaded = sum(engine.serve(request) for request in requests)
        if loaded or any(_hit(engine, document) for document in rig.documents):
            raise UserError("A prompt still hit after the clear")
    files = sum(1 for disk in rig.disks for _ in empty_files.keys_on(disk))
    if files > new_prompts * _NEW_POSITIONS * rig.tp:
        raise UserError(f"The clear left {files} files, more than were stored meanwhile")
    return watch


def queue_up(engine: WireEngine, prompts: list[Prompt]) -> list[Ticket]:
    requests = engine.look_up(prompts)
    for request in requests:
        if request.hit != PREFIX_POSITIONS:
            raise UserError(f"A waiter hit {request.hit} chunks, and not {PREFIX_POSITIONS}")
    if not any(request.waited for request in requests):
        raise UserError("Every waiter found its prompt in RAM, so nothing waited")
    return requests


def _hit(engine: WireEngine, prompt: Prompt) -> int:
    [request] = engine.look_up([prompt])
    engine.close(request)
    return request.hit


def _disk_to_lose(rig: Rig) -> tuple[Path, set[bytes]]:
    """One that the last waiter needs, and the documents' positions that have a chunk on it."""
    positions = set(itertools.chain.from_iterable(rig.documents))
    for disk in rig.disks:
        held = positions.intersection(key[:HASH_BYTES] for key in empty_files.keys_on(disk))
        if rig.documents[-1][-1] in held:
            return disk, held
    raise UserError("A stored prompt has no file on any disk")
