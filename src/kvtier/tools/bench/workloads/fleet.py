"""multi-round on several nodes behind round robin, with and without the store that they share."""

from collections import Counter
from functools import partial
from pathlib import Path

from kvtier.errors import UserError
from kvtier.tools.bench.comparison import Comparison
from kvtier.tools.bench.options import Fleet, FleetSetup, MultiRound
from kvtier.tools.bench.systems import EngineFactory, KVTier, System, build, paced_engines
from kvtier.tools.bench.workloads import multi_round
from kvtier.tools.harness.vllm import Router

_ALONE, _SHARING = "kvtier-alone", "kvtier"


class _Nodes(System):
    def __init__(self, name: str, nodes: list[KVTier], log: Path) -> None:
        self.nodes = nodes
        router = Router([node.url for node in nodes], [], log)
        super().__init__(name, router.url, nodes[0].model)
        self.engines = [engine for node in nodes for engine in node.engines]
        self.processes = [*(process for node in nodes for process in node.processes), router]

    def wait_until_connected(self) -> None:
        for node in self.nodes:
            node.wait_until_connected()

    def forget(self) -> None:
        """The store may be in use, so it is left alone. Each case has new text."""
        for node in self.nodes:
            node.forget()

    def counters(self) -> Counter[str]:
        return sum((node.counters() for node in self.nodes), Counter[str]())


class _FleetComparison(Comparison):
    def __init__(self, workload: MultiRound, fleet: Fleet, setup: FleetSetup) -> None:
        super().__init__("fleet", workload, setup)
        self._variables, self._nodes = fleet.variables(), fleet.nodes
        self.results.settings |= fleet.shown() | {"nodes": fleet.nodes}

    def _assemble(self, name: str, make_engine: EngineFactory, disk: Path) -> System:
        nodes = []
        for number in range(self._nodes):
            socket, logs = self.scratch / f"{number}.sock", self.logs / f"{name}-{number}"
            node = build("kvtier", self.setup, make_engine, socket, disk / str(number), logs)
            assert isinstance(node, KVTier)
            if name == _SHARING:
                node.server.env |= self._variables
            nodes.append(node)
        return _Nodes(name, nodes, self.logs / f"{name}-router.log")


def run(workload: MultiRound, fleet: Fleet, setup: FleetSetup) -> None:
    if not fleet.remote:
        raise UserError("name the store that the nodes share, with --remote URL")
    longest, total = multi_round.tokens_needed(workload)
    with _FleetComparison(workload, fleet, setup) as session:
        engines = paced_engines(setup, session.scratch, longest, total)
        session.run([_ALONE, _SHARING], engines, partial(multi_round.measure_cases, workload))
