"""Engines that are forked from one process which has vLLM imported.

Each process of `vllm serve` takes 15 s to import vLLM, and an engine has two to four of them.
Forked engines share a hash seed and are not sent their settings by pickle, so some engines of the
suite must stay plain ones: see docs/contributing.md.
"""

import multiprocessing
import os
import sys
import threading
from multiprocessing import forkserver
from unittest import mock

from kvtier.tools.harness.processes import wait_until
from kvtier.tools.harness.vllm import Engine
from tests.support import network

PRELOADED = ["vllm.entrypoints.cli.serve", "vllm.v1.worker.cpu_worker"]
PRELOADED += ["vllm.entrypoints.serve.profile.api_router", "vllm.v1.engine.async_llm"]
# Nothing of kvtier: with numba imported, a worker of vLLM fails in its search for kernels.
_CONTEXT = multiprocessing.get_context("forkserver")
# The first start changes os.environ for a moment, and every start reads it.
_STARTING = threading.Lock()


class ForkedEngine(Engine):
    _has_parent = False

    def start(self):
        with _STARTING:
            return super().start()

    def _spawn(self, variables):
        if not ForkedEngine._has_parent:
            _start_forkserver(variables)
            ForkedEngine._has_parent = True
        child = _Child(target=_serve, args=(self.command, variables, self.log, network.current()))
        child.start()
        wait_until(child.has_session, "the engine to have a session of its own")
        return child


class _Child(_CONTEXT.Process):
    """What `Process` uses of `subprocess.Popen`."""

    @property
    def returncode(self):
        return self.exitcode

    def poll(self):
        return self.exitcode

    def wait(self):
        self.join()

    def has_session(self):
        return self.exitcode is not None or os.getsid(self.pid) == self.pid


def _start_forkserver(variables):
    """torch reads some variables on import."""
    with mock.patch.dict(os.environ, variables, clear=True):
        _CONTEXT.set_forkserver_preload(PRELOADED)
        forkserver.ensure_running()


def _serve(command, variables, log, namespace):
    network.join(namespace)
    os.setsid()
    with log.open("ab") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    os.environ.clear()
    os.environ.update(variables)

    from vllm import envs
    from vllm.entrypoints.cli.main import main
    from vllm.model_executor.models import registry

    # vLLM's CPU platform overwrites the variable itself.
    envs.environment_variables["VLLM_WORKER_MULTIPROC_METHOD"] = lambda: "fork"
    # It inspects a model's class in a new process only to keep CUDA out of this one.
    registry._run_in_subprocess = lambda inspect: inspect()
    sys.argv = command
    main()
