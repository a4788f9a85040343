"""`kvtier bench node` at a tiny size. Speeds are not asserted."""

import pytest
from typer.testing import CliRunner

from kvtier.cli.bench import app
from kvtier.errors import UserError
from kvtier.protocol.status import LoopStatus
from kvtier.tools.bench.compare import compare
from kvtier.tools.bench.node import phases
from kvtier.tools.bench.node.engine import WireEngine
from kvtier.tools.bench.node.watch import longest_step, slow_share
from kvtier.tools.bench.results import load
from kvtier.tools.harness.server import scratch_server
from kvtier.tools.harness.stand_in import hashes_of


def bench_node(flags, folder):
    places = ["--output", str(folder / "results"), "--disk-dir", str(folder)]
    return CliRunner().invoke(app, ["node", *places, *flags.split()])


def test_every_target_gets_a_figure_and_no_file_is_left(tmp_path):
    outcome = bench_node("--tp 2 --chunks 7100 --waiters 10", tmp_path)
    assert outcome.exit_code == 0, outcome.exception
    results = load(tmp_path / "results")
    targets = {(run.case, f.name): f.limit for run in results.runs for f in run.figures}
    for phase in ("recovery", "waiters", "loss of a disk", "clear"):
        assert targets[phase, "longest step"] == 50
        assert targets[phase, "steps over 5 ms"] == 1
    for case in ("lookups in RAM", "lookups on disk"):
        assert targets[case, "server CPU against TP=1"] == 1.5
        assert targets[case, "lookups per CPU second"] == 2000
    for more in ("ten times the chunks", "ten times the waiters"):
        assert targets["growth of server CPU", more] == 10
    assert targets["start", "ready"] > 0
    assert targets["index", "memory for each chunk"] == 250
    assert len(compare(results, results, 0)) == len(targets)
    assert [path.name for path in tmp_path.iterdir()] == ["results"]


def test_a_wrong_hit_gives_no_figure():
    with scratch_server(1 << 20) as server, WireEngine(server.socket, 2) as engine:
        assert engine.store(hashes_of("stored in part", 5)) == 5
        with pytest.raises(UserError, match="hit 5 chunks, and not 78"):
            phases.queue_up(engine, [hashes_of("stored in part", 78)])


def test_a_phase_counts_only_its_own_steps():
    def loop(longest, *counts):
        buckets = dict(zip(("0.005", "0.02", "0.5"), counts, strict=True))
        return LoopStatus(steps=counts[-1], longest_seconds=longest, buckets=buckets)

    before = loop(0.1, 90, 95, 100)
    assert longest_step(before, loop(0.1, 288, 295, 300)) == 0.02
    assert longest_step(before, loop(0.3, 288, 294, 300)) == 0.3
    assert slow_share(before, loop(0.1, 288, 295, 300), pings=100) == 0.02


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--chunks 1000", "give --chunks 21060 or more"),
        ("--chunks 1000000000000000", "lower --chunks"),
        ("-- vllm serve MODEL", "takes no command"),
    ],
)
def test_bad_settings_are_explained(tmp_path, flags, advice):
    error = bench_node(flags, tmp_path).exception
    assert isinstance(error, UserError)
    assert advice in str(error)
