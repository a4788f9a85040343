"""What a lookup of 20,000 tokens costs at the given TP, against one at TP=1."""

from dataclasses import dataclass, field
from statistics import median

from kvtier.errors import UserError
from kvtier.tools.bench.node.engine import Prompt, Ticket, WireEngine
from kvtier.tools.bench.node.rig import Rig
from kvtier.tools.bench.node.watch import cpu_seconds_at_rest
from kvtier.tools.bench.results import Figure
from kvtier.tools.harness.server import CacheServer

_ROUNDS = 7
_BURST = 25
_TP_RATIO = 1.5
_LOOKUPS_PER_SECOND = 2000


@dataclass
class _Costs:
    """In milliseconds for a lookup."""

    round_trips: list[float] = field(default_factory=list)
    cpu: list[float] = field(default_factory=list)  # the mean of each round


def measure(rig: Rig, server: CacheServer, on_disk: bool) -> list[Figure]:
    """The two engines take turns, so that a busy spell on the machine slows both."""
    wide, narrow = _Costs(), _Costs()
    with WireEngine(server.socket, rig.tp) as engine, WireEngine(server.socket, 1) as tp1_engine:
        for _ in range(_ROUNDS):
            if on_disk:
                server.clear("ram")
            _round(server, engine, rig.documents, on_disk, wide)
            _round(server, tp1_engine, rig.tp1_documents, on_disk, narrow)
    rates = [1000 / cpu for cpu in wide.cpu]
    return [
        Figure("lookups per CPU second", median(rates), "", "higher", rates, _LOOKUPS_PER_SECOND),
        *_against_tp1("server CPU", wide.cpu, narrow.cpu),
        *_against_tp1("round trip", wide.round_trips, narrow.round_trips),
    ]


def _round(
    server: CacheServer, engine: WireEngine, documents: list[Prompt], on_disk: bool, costs: _Costs
) -> None:
    """One at a time for the round trips, and then in bursts, as on a busy node, for the CPU."""
    for document in documents:
        costs.round_trips.append(1000 * _look_up(engine, [document], on_disk)[0].answer_seconds)
    if on_disk:
        server.clear("ram")
    before = cpu_seconds_at_rest(server)
    for first in range(0, len(documents), _BURST):
        _look_up(engine, documents[first : first + _BURST], on_disk)
    costs.cpu.append(1000 * (cpu_seconds_at_rest(server) - before) / len(documents))


def _look_up(engine: WireEngine, documents: list[Prompt], on_disk: bool) -> list[Ticket]:
    requests = engine.look_up(documents)
    for request in requests:
        if request.hit != len(request.prompt):
            raise UserError(f"A lookup hit {request.hit} of {len(request.prompt)} stored chunks")
        if request.waited != on_disk:
            raise UserError(f"A hit was not {'on disk' if on_disk else 'in RAM'}, as it should be")
    engine.close(*requests)
    return requests


def _against_tp1(name: str, wide: list[float], narrow: list[float]) -> list[Figure]:
    ratio = median(wide) / median(narrow)
    return [
        Figure(name, median(wide), "ms", "lower", wide),
        Figure(f"{name} at TP=1", median(narrow), "ms", "lower", narrow),
        Figure(f"{name} against TP=1", ratio, "", "lower", [], _TP_RATIO, noise=0.2),
    ]
