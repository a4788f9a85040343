"""Starts and asks real SGLang engines, which live in an environment of their own."""

import json
import os
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kvtier.tools import sglang_command
from kvtier.tools.harness.processes import wait_until
from kvtier.tools.harness.sglang import CPU_ENV, CPU_FLAGS, SGLANG_ENV, SglangEngine
from tests.support.forking import fork
from tests.support.serving import TINY_SPEED, Reply, post, prompt, settle, stories

BIN = Path(__file__).parents[3] / ".venv/sglang/bin"
PYTHON = str(BIN / "python")
ENV = SGLANG_ENV | CPU_ENV | {"PATH": f"{BIN}:{os.environ['PATH']}", "OMP_WAIT_POLICY": "PASSIVE"}
ENV |= {"HF_HUB_OFFLINE": "1"}
# Steps end where chunks do, so a recompute adds up its numbers in the same order as a hit.
FLAGS = ("--dtype", "float32", "--max-total-tokens", "2048", "--chunked-prefill-size", "256")
FLAGS += ("--max-running-requests", "8")


def command(model, *flags):
    launcher = [PYTHON, "-m", "sglang.launch_server", "--model-path", str(model)]
    return [*launcher, *CPU_FLAGS, *FLAGS, *flags]


class ForkedSglang(SglangEngine):
    """`patch` is Python that its first process runs before it starts."""

    def __init__(self, model, server, *flags, log, env=None, patch="", **settings):
        settings = {"socket": str(server.socket), "prefill_speed": TINY_SPEED} | settings
        words = sglang_command.wired(command(model, *flags), settings)
        cores = (
            {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"} if {"--tp-size", "--dp-size"} & {*flags} else {}
        )
        super().__init__(words, log, ENV | cores | (env or {}))
        self.model, self.patch = str(model), patch
        self.command += ["--admin-api-key", "key"]
        self.headers = {"Authorization": "Bearer key"}
        self.gate = log.with_suffix(".gate")  # while it exists, the engine admits no request
        self.env["GATE_FILE"] = str(self.gate)

    def _spawn(self, variables):
        return fork("tests.e2e.sglang.parent", self.command, variables, self.log, self.patch)

    def stop(self, grace=0):
        super().stop(grace)


def ask(engine, tokens, max_tokens=4, custom_params=None, **extra):
    """The text of the reply is that of a tiny model, whichever model it is."""
    sampling = {"max_new_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    body = {"input_ids": tokens, "sampling_params": sampling | {"custom_params": custom_params}}
    body |= {"return_logprob": True, "top_logprobs_num": 3} | extra
    reply = json.loads(post(f"{engine.url}/generate", body))
    meta = reply["meta_info"]
    logprobs = [each[0] for top in meta.get("output_top_logprobs", ()) for each in top]
    text = "".join(f" w{token}" for token in reply["output_ids"])
    return Reply(meta["id"], text, logprobs, meta["cached_tokens"], meta)


def control(engine, route, **body):
    reply = post(f"{engine.url}/{route}", body, engine.headers)
    return json.loads(reply) if reply else None


def recomputed(engine, tokens, **extra):
    reply = ask(engine, tokens, cache_salt=uuid.uuid4().hex, **extra)
    assert reply.cached == 0
    return reply


def miss(server, engine, tokens, **extra):
    """It leaves the prompt's KV in the cache alone."""
    reply = ask(engine, tokens, **extra)
    assert reply.cached == 0
    settle(server, engine)
    return reply


def check_hit(server, engine, tokens, expected, tier="ram", hit=512, **extra):
    warm = ask(engine, tokens, **extra)
    story = stories(server, warm)[-1]
    assert story["tokens"] == {tier: hit, "computed": len(tokens) - hit}, story
    assert warm.params["cached_tokens_details"]["storage"] == warm.cached == hit
    assert warm.agrees_with(expected)
    settle(server, engine)
    return warm


def check_restores(server, engine, length=520, hit=512, **extra):
    """From RAM and from disk, the output is that of a recompute."""
    tokens = prompt(length)
    cold = miss(server, engine, tokens, **extra)
    other = miss(server, engine, [*prompt(length - 20), *tokens[-20:]], **extra)
    assert not other.agrees_with(cold), "this model would not notice wrong KV"
    check_hit(server, engine, tokens, cold, "ram", hit, **extra)
    server.clear("ram")
    check_hit(server, engine, tokens, cold, "disk", hit, **extra)


def ask_together(server, engine, prompts, **extra):
    """They are all in the queue, in this order, before the first has its turn."""
    engine.gate.touch()
    with ThreadPoolExecutor(len(prompts)) as threads:
        try:
            replies = []
            for tokens in prompts:
                replies.append(threads.submit(ask, engine, tokens, **extra))
                wait_until(lambda: server.status()["tickets"] == len(replies), "its arrival", 30)
        finally:
            engine.gate.unlink()
        return [reply.result() for reply in replies]
