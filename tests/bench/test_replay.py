"""`bench replay` on generated traces: its plan, its prompts, and runs against stand-ins."""

import asyncio
import json
import re

import pytest
from aiohttp import web

from kvtier.errors import UserError
from kvtier.tools.bench.compare import compare
from kvtier.tools.bench.options import Replay
from kvtier.tools.bench.replay.plan import Plan
from kvtier.tools.bench.replay.prompts import Prompts
from kvtier.tools.bench.replay.turns import link
from kvtier.tools.bench.results import FAILED, load
from kvtier.tools.simulate.trace import read_trace
from tests.bench import test_commands
from tests.bench.test_commands import bench_against, bench_at, shared_length
from tests.bench.test_own_engine import bench  # noqa: F401


def line(seconds, blocks, tail=10, output=4):
    """Each of `blocks` is a hash."""
    return {
        "timestamp": 1000 * seconds,
        "input_length": 512 * len(blocks) + tail,
        "output_length": output,
        "hash_ids": list(blocks),
    }


def sessions(count, turns, gap=10, blocks=3):
    """They share one block, begin a tenth of the gap apart and grow by a block in each turn."""
    return [
        line(gap * (turn + session / 10), ["system"] + [session] * (blocks - 1 + turn))
        for session in range(count)
        for turn in range(turns)
    ]


@pytest.fixture
def write(tmp_path):
    def write(lines):
        path = tmp_path / "trace.jsonl"
        path.write_text("".join(json.dumps(each) + "\n" for each in lines))
        return path

    return write


@pytest.mark.parametrize(
    ("lines", "parents", "in_sessions"),
    [
        ([line(0, "abc"), line(1, "abcd"), line(2, "abcde")], [None, 0, 1], [0, 0, 0]),
        ([line(0, "abc"), line(1, "abc", 99), line(2, "abcd")], [None, 0, 1], [0, 0, 0]),
        ([line(0, "abc"), line(1, "abXY")], [None, 0], [0, 0]),
        ([line(0, "abc"), line(1, "abcd"), line(2, "abce")], [None, 0, 0], [0, 0, 1]),
        ([line(0, "abc"), line(1, "aXYZ")], [None, None], [0, 1]),
        ([line(0, "abc"), line(1, "abc")], [None, None], [0, 1]),
        ([line(0, "abc"), line(0, "abcd")], [None, None], [0, 1]),
        ([line(0, ""), line(1, "", 99)], [None, None], [0, 1]),
    ],
    ids=["chain", "short turn", "new end", "branch", "system prompt", "repeat", "at once", "tiny"],
)
def test_which_turn_extends_which(write, lines, parents, in_sessions):
    turns = link(read_trace(write(lines)))
    assert [turn.parent and turns.index(turn.parent) for turn in turns] == parents
    assert [turn.session for turn in turns] == in_sessions


@pytest.mark.parametrize("scale", [1, 0.125, 0.3, 2])
def test_prompts_share_what_their_hashes_share(write, scale):
    trace = read_trace(write([line(0, "abc", 200), line(1, "abXc"), line(2, "abc", 200)]))
    plan, prompts = Plan(trace, Replay(length_scale=scale)), Prompts(scale)
    first, *others = map(prompts.of, trace)
    assert len(first) == round(1736 * scale) and 0 < min(first) < max(first) < 256
    for other, turn, blocks in zip(others, plan.turns[1:], (2, 3), strict=True):
        assert len(other) == plan.prompt_tokens(turn)
        assert plan.reusable_tokens(turn) == round(512 * blocks * scale)
        # The next few tokens may be the same by chance.
        assert 0 <= shared_length(first, other) - plan.reusable_tokens(turn) < 8
    assert Prompts(scale).of(trace[0])[:8] != first[:8]


def test_nothing_is_scaled_to_nothing(write):
    trace = read_trace(write([line(0, "", 0, output=0), line(1, "ab")]))
    plan = Plan(trace, Replay(length_scale=1e-4))
    assert [len(Prompts(1e-4).of(request)) for request in trace] == [1, 1]
    assert [plan.output_tokens(turn) for turn in plan.turns] == [1, 1]
    assert "1 requests have no output_length" in plan.notes()[-1]


def test_a_window_starts_with_the_prefixes_that_it_reuses(write):
    trace = read_trace(write([*sessions(2, 5), line(3, "gone")]))
    plan = Plan(trace, Replay(start=20, time=20, speed=2))
    assert [plan.due(turn) for turn in plan.turns] == [0, 0.5, 5, 5.5]
    assert [turn.request.time for turn in plan.earlier] == [10, 11]
    assert plan.distinct_tokens == 512 * (1 + 2 * 5) + 6 * 10 + 4 * 4


def test_sessions_are_kept_whole_and_every_change_is_stated(write):
    trace = read_trace(write(sessions(8, 3)))
    assert len(Plan(trace, Replay()).notes()) == 1
    plan = Plan(trace, Replay(sessions=0.25))
    assert [turn.request.time for turn in plan.turns] == [0, 4, 10, 14, 20, 24]
    notes = "\n".join(Plan(trace, Replay(10, 5, 0.25, 3, 0.5)).notes())
    for fact in ("2 of the trace's 24", "10 s to 15 s", "2 earlier", "25%", "3 times", "0.5 times"):
        assert fact in notes


@pytest.mark.parametrize("most", [300, 1049, 2048, 2573])
def test_the_scale_that_is_advised_fits(write, most):
    trace = read_trace(write(sessions(1, 3)))
    with pytest.raises(UserError, match="the longest has 2,574") as refusal:
        Plan(trace, Replay()).check_fits(most, "")
    [scale] = re.findall(r"--length-scale ([\d.]+)", str(refusal.value))
    assert 0.8 * most < Plan(trace, Replay(length_scale=float(scale))).longest <= most


@pytest.mark.parametrize(
    ("lines", "flags", "advice"),
    [
        ([], "", "no requests"),
        ([{"timestamp": 0}], "", "line 1"),
        ([line(0, "a", output=2**40)], "", "correct the trace"),
        (sessions(1, 2), "--start 11", "span 10 s"),
        (sessions(1, 2), "--device 40MB", "1 of the requests are longer"),
        ([line(0, "", 2**23)] * 9999, "--systems floor", "the floor needs"),
    ],
)
def test_mistakes_show_before_anything_starts(write, tmp_path, lines, flags, advice):
    error = test_commands.bench(f"replay {write(lines)} {flags}", tmp_path / "out").exception
    assert isinstance(error, UserError) and advice in str(error)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("flag", ["--speed 0", "--sessions 2", "--time inf", "--length-scale nan"])
def test_a_flag_out_of_range_is_named(write, tmp_path, flag):
    outcome = test_commands.bench(f"replay {write(sessions(1, 2))} {flag}", tmp_path)
    assert outcome.exit_code == 2 and f"'{flag.split()[0]}'" in outcome.output


class Server:
    """Caches every prompt. It refuses an answer of 13 tokens, and ends any other by 50."""

    def __init__(self, delay=0, longest=None):
        self.delay, self.longest, self.seen = delay, longest, []

    async def models(self, request):
        return web.json_response({"data": [{"id": "m", "max_model_len": self.longest}]})

    async def complete(self, request):
        body = await request.json()
        assert body["ignore_eos"]
        prompt = list(body["prompt"])
        cached = max((shared_length(prompt, seen) for seen in self.seen), default=0)
        if isinstance(body["prompt"], list):
            self.seen.append(prompt)
            await asyncio.sleep(self.delay)
        usage = {"prompt_tokens": len(prompt), "completion_tokens": min(body["max_tokens"], 50)}
        usage["prompt_tokens_details"] = {"cached_tokens": cached}
        event = {"choices": [{"text": "a", "finish_reason": "length"}], "usage": usage}
        status = 500 if body["max_tokens"] == 13 else 200
        return web.Response(status=status, text=f"data: {json.dumps(event)}\n\n")


def test_a_turn_waits_for_its_time_and_for_the_turn_that_it_extends(write, tmp_path):
    trace = write([*sessions(2, 4, gap=1), line(5, "late", output=7)])
    flags = "--start 1 --speed 10"
    outcome, run, figures = bench_against(Server(0.15), f"replay {trace} {flags}", tmp_path / "a")
    assert outcome.exit_code == 0, outcome.exception
    assert [request.measured for request in run.requests] == [False] * 2 + [True] * 7
    turns = {(r.user, r.turn): r for r in run.requests if r.measured}
    for (user, turn), request in turns.items():
        if earlier := turns.get((user, turn - 1)):
            assert request.sent >= earlier.sent + earlier.latency
    late, primed = turns[2, 1], run.requests[1]
    assert late.sent >= primed.sent + primed.latency + 0.4 and late.output_tokens == 7
    assert figures["reusable tokens reused"] == 100 and figures["mean delay in sending"] > 0.03
    assert "10 times the trace" in (tmp_path / "a/report.html").read_text()

    renamed = trace.rename(tmp_path / "renamed")
    bench_at(Server(), f"replay {renamed} {flags}", tmp_path / "b")
    assert compare(load(tmp_path / "a"), load(tmp_path / "b"), 0.1)
    bench_at(Server(), f"replay {write(sessions(1, 2, gap=1))} {flags}", tmp_path / "c")
    with pytest.raises(UserError, match="differ in trace"):
        compare(load(tmp_path / "a"), load(tmp_path / "c"), 0.1)


def test_failed_and_short_answers_are_counted_and_the_session_goes_on(write, tmp_path):
    trace = write([line(0, "ab", output=13), line(0.01, "abc", output=60)])
    outcome, _, figures = bench_against(Server(), f"replay {trace}", tmp_path)
    assert "1 requests failed" in str(outcome.exception)
    assert figures[FAILED] == figures["answers that ended early"] == 1


def test_a_running_server_gets_nothing_if_a_request_is_beyond_its_context(write, tmp_path):
    server = Server(longest=2048)
    outcome = bench_at(server, f"replay {write(sessions(1, 2))}", tmp_path)
    assert "the engine's 2,048 tokens" in str(outcome.exception) and not server.seen


def test_the_users_engine_gets_the_trace_only_if_it_fits(write, bench):  # noqa: F811
    command = f"replay {write(sessions(2, 2))} --speed 100 --systems no-cache"
    assert "--length-scale 0.94, or raise --max-model-len" in str(bench.run(command).exception)
    outcome = bench.run(f"{command} --length-scale 0.5")
    assert outcome.exit_code == 0, outcome.exception
    [run] = load(bench.output).runs
    assert sorted(request.prompt_tokens for request in run.requests) == [773, 773, 1029, 1029]
    assert "do not overflow" in outcome.output and "None" not in outcome.output


@pytest.mark.e2e
def test_replay_reuses_what_the_device_cannot_hold(write, tmp_path):
    outcome = test_commands.bench(
        f"replay {write(sessions(6, 3, gap=1, blocks=8))} --start 1 --systems kvtier "
        "--prefill-speed 10000 --bytes-per-token 2048 --device 25MB --ram 200MB --disk-size 500MB",
        tmp_path,
    )
    assert outcome.exit_code == 0, outcome.exception
    [run] = load(tmp_path).runs
    assert {f.name: f.value for f in run.figures}["reusable tokens reused"] > 80
    assert run.sources["ram"] > 0
    assert {request.output_tokens for request in run.requests if request.measured} == {4}
