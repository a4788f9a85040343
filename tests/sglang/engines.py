"""Starts and asks real SGLang engines, which live in an environment of their own."""

import functools
import json
import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

from kvtier.tools import sglang_command
from kvtier.tools.harness.processes import _inherited, wait_until
from kvtier.tools.harness.sglang import CPU_ENV, CPU_FLAGS, SGLANG_ENV, SglangEngine
from tests.support.serving import TINY_SPEED, Reply, post

BIN = Path(__file__).parents[2] / ".venv/sglang/bin"
PYTHON = str(BIN / "python")
ENV = SGLANG_ENV | CPU_ENV | {"PATH": f"{BIN}:{os.environ['PATH']}", "OMP_WAIT_POLICY": "PASSIVE"}
ENV |= {"HF_HUB_OFFLINE": "1"}
# Steps end where chunks do, so a recompute adds up its numbers in the same order as a hit.
FLAGS = ("--dtype", "float32", "--max-total-tokens", "2048", "--chunked-prefill-size", "256")
FLAGS += ("--max-running-requests", "8")


def command(model, *flags):
    launcher = [PYTHON, "-m", "sglang.launch_server", "--model-path", str(model)]
    return [*launcher, *CPU_FLAGS, *FLAGS, *flags]


@functools.cache
def _parent():
    """It ends with this process, which has its input."""
    script = Path(__file__).with_name("parent.py")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return subprocess.Popen([PYTHON, "-P", script], env=_inherited() | ENV, text=True, **pipes)


class ForkedSglang(SglangEngine):
    """`patch` is Python that its first process runs before it starts."""

    def __init__(self, model, server, *flags, log, env=None, patch="", **settings):
        settings = {"socket": str(server.socket), "prefill_speed": TINY_SPEED} | settings
        words = sglang_command.wired(command(model, *flags), settings)
        super().__init__(words, log, ENV | (env or {}))
        self.model, self.patch = str(model), patch

    def start(self):
        self.kill()
        self.log.touch()
        parent, variables = _parent(), _inherited() | self.env
        order = {"command": self.command, "variables": variables, "log": str(self.log)}
        print(json.dumps(order | {"patch": self.patch}), file=parent.stdin, flush=True)
        forked = next(line for line in parent.stdout if line.startswith("forked"))
        self._child = _Child(int(forked.split()[1]))
        wait_until(self._child.has_session, "the engine to have a session of its own")
        return self

    def stop(self, grace=0):
        super().stop(grace)


class _Child:
    """What `Process` uses of `subprocess.Popen`."""

    def __init__(self, pid):
        self.pid, self.returncode = pid, None

    def poll(self):
        if not os.path.exists(f"/proc/{self.pid}"):
            self.returncode = 1
        return self.returncode

    def terminate(self):
        with suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGTERM)

    def wait(self):
        pass

    def has_session(self):
        with suppress(ProcessLookupError):
            return os.getsid(self.pid) == self.pid
        return True


def ask(engine, tokens, max_tokens=4, custom_params=None, **extra):
    """The text of the reply is that of a tiny model, whichever model it is."""
    sampling = {"max_new_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    body = {"input_ids": tokens, "sampling_params": sampling | {"custom_params": custom_params}}
    body |= {"return_logprob": True, "top_logprobs_num": 3} | extra
    reply = json.loads(post(f"{engine.url}/generate", body))
    meta = reply["meta_info"]
    logprobs = [each[0] for top in meta["output_top_logprobs"] for each in top]
    text = "".join(f" w{token}" for token in reply["output_ids"])
    return Reply(meta["id"], text, logprobs, meta["cached_tokens"], meta)


def control(engine, route, **body):
    reply = post(f"{engine.url}/{route}", body, engine.headers)
    return json.loads(reply) if reply else None
