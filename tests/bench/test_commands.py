"""The commands against a small stand-in for an OpenAI-compatible server, and once on vLLM."""

import asyncio
import json
import operator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise, takewhile

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from typer.testing import CliRunner

from kvtier.cli.bench import app
from kvtier.errors import UserError
from kvtier.tools.bench.paced import PacedEngine
from kvtier.tools.bench.results import FAILED, load
from tests.e2e.forked import ForkedEngine

SMALL = "multi-round --num-users 3 --qps 30 --time 1 --warmup 0 --user-history-prompt 50"


def shared_length(one, other):
    return len(list(takewhile(bool, map(operator.eq, one, other))))


class Server:
    """Caches every prefix. `fault` strikes the third request."""

    def __init__(self, fault=None, delay=0):
        self.fault, self.delay, self.seen = fault, delay, []

    async def models(self, request):
        raise web.HTTPNotFound

    async def complete(self, request):
        words = (await request.json())["prompt"].split()
        cached = max((shared_length(words, seen) for seen in self.seen), default=0)
        self.seen.append([*words, "an", "answer"])
        fault = self.fault if len(self.seen) == 3 else None
        await asyncio.sleep(3600 if fault == "hang" else self.delay)
        if fault == "status":
            return web.Response(status=500, text="broken")
        usage = {"prompt_tokens": len(words), "completion_tokens": 2}
        events = [
            {"choices": [{"text": " an"}]},
            {"choices": [{"text": " answer", "finish_reason": "length"}]},
            {"choices": [], "usage": usage | {"prompt_tokens_details": {"cached_tokens": cached}}},
        ]
        endings = {"cut": [], "error": [{"error": {"message": "no"}}], "garbage": ["?"]}
        events[1:] = endings.get(fault, events[1:])
        lines = [*map(json.dumps, events), "[DONE]"]
        return web.Response(text="".join(f"data: {line}\n\n" for line in lines))


def bench(command, folder):
    return CliRunner().invoke(app, [*command.split(), "--output", str(folder)])


def bench_at(server, command, folder):
    loop = asyncio.new_event_loop()
    application = web.Application()
    application.router.add_post("/v1/completions", server.complete)
    application.router.add_get("/v1/models", server.models)
    http = TestServer(application, host="127.0.0.1")
    loop.run_until_complete(http.start_server())
    # The command sets signal handlers, so it is the one that gets the main thread.
    with ThreadPoolExecutor() as threads:
        threads.submit(loop.run_forever)
        try:
            outcome = bench(f"{command} --base-url {http.make_url('/v1')} --model m", folder)
        finally:
            asyncio.run_coroutine_threadsafe(http.close(), loop).result()
            loop.call_soon_threadsafe(loop.stop)
    loop.close()
    return outcome


def bench_against(server, command, folder):
    outcome = bench_at(server, command, folder)
    [run] = load(folder).runs
    return outcome, run, {figure.name: figure.value for figure in run.figures}


def test_users_wait_for_their_answers_and_send_them_back(tmp_path):
    server = Server(delay=0.15)  # longer than the gap between a user's turns
    outcome, run, figures = bench_against(server, f"{SMALL} --time 3", tmp_path)
    assert outcome.exit_code == 0
    assert not load(tmp_path).paced
    assert figures["reusable tokens reused"] == 100
    assert any(words[:-2].count("answer") for words in server.seen)
    assert all(request.measured == (request.turn > 1) for request in run.requests)
    for earlier, later in pairwise(sorted(run.requests, key=lambda r: (r.user, r.turn))):
        assert earlier.user != later.user or later.sent >= earlier.sent + earlier.latency


@pytest.mark.parametrize("fault", ["status", "cut", "error", "garbage", "hang"])
def test_a_failed_request_is_counted(tmp_path, fault):
    server = Server(fault)
    outcome, run, figures = bench_against(server, f"{SMALL} --timeout 2", tmp_path)
    assert "1 requests failed" in str(outcome.exception)
    assert figures[FAILED] == 1
    assert len(run.requests) == len(server.seen) - 1  # all but the warm-up


def test_backlog_stores_exactly_its_prefixes_first(tmp_path):
    _, run, _ = bench_against(Server(), "backlog --repeats 1", tmp_path)
    measured = [request for request in run.requests if request.measured]
    assert [r.prompt_tokens for r in measured] == [44166, 69849, 25058, 72925, 30049, 11912]
    assert [r.cached_tokens // 256 * 256 for r in measured] == [0, 55808, 512, 45056, 23040, 512]


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("multi-round --qps 0", "positive numbers"),
        ("multi-round --qps nan", "positive numbers"),
        ("multi-round --num-users 1.5", "whole numbers"),
        ("multi-round --num-users 1,2,3 --qps 1,2", "one --qps"),
        ("multi-round --warmup 200", "--warmup shorter"),
        ("multi-round --systems flor", "choose from floor"),
        ("multi-round --model m", "give both"),
        ("multi-round --systems lmcache --lmcache-path .", "--lmcache-path"),
        ("backlog --systems no-cache --device 100MB", "raise --device"),
        ("backlog --systems no-cache --bytes-per-token 1000", "multiple of 512"),
        ("backlog --shape gemma3 --bytes-per-token 2048", "multiple of 3072"),
        ("backlog --systems kvtier --disk-size 900PB", "lower --disk-size"),
        ("fan-out --branches 2.5", "whole numbers"),
        ("fan-out --branches 4,1000", "up to 256"),
        ("fleet", "--remote URL"),
        ("fleet --remote file:///mnt/kv", "--remote-size"),
        ("pd --num-users 1", "fit the device"),
    ],
)
def test_bad_settings_are_explained(tmp_path, command, advice):
    error = bench(command, tmp_path).exception
    assert isinstance(error, UserError)
    assert advice in str(error)


@pytest.fixture
def forked_engines(monkeypatch):
    """test_replay.py starts the paced engine as a user does."""
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # their parent also serves tests/e2e
    monkeypatch.setattr(PacedEngine, "_spawn", ForkedEngine._spawn)


@pytest.mark.e2e
def test_multi_round_on_two_nodes_reuses_what_the_device_cannot_hold(tmp_path, forked_engines):
    outcome = bench(
        "fleet --systems kvtier --num-users 7 --qps 7 --time 8 --warmup 0 --answer-len 8 "
        "--user-history-prompt 4000 --bytes-per-token 2048 --device 25MB --ram 200MB "
        f"--disk-size 500MB --remote file://{tmp_path}/shared --remote-size 1GB",
        tmp_path,
    )
    assert outcome.exit_code == 0, outcome.exception
    [run] = load(tmp_path).runs
    assert {f.name: f.value for f in run.figures}["reusable tokens reused"] > 80
    assert run.sources["ram"] > 0 and run.sources["remote"] > 0


@pytest.mark.e2e
def test_fan_out_reads_and_loads_its_prefix_once(tmp_path, forked_engines):
    outcome = bench(
        "fan-out --systems kvtier --branches 4 --repeats 1 --prompt-tokens 8192 --answer-len 2 "
        "--branch-tokens 300 --prefill-speed 4000 --bytes-per-token 2048 --device 25MB "
        "--ram 200MB --disk-size 500MB",
        tmp_path,
    )
    assert outcome.exit_code == 0, outcome.exception
    runs = load(tmp_path).runs
    assert len(runs) == 4
    for run in runs:
        figures, tier = {f.name: f.value for f in run.figures}, run.case.split()[-1].lower()
        assert run.sources[tier] == 8192 and figures["prompt tokens computed"] <= 4 * 300
        assert figures["read from disk"] == (8192 * 2048 if tier == "disk" else 0)
