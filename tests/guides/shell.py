"""One bash in which a reader types a guide's blocks, on a network of its own."""

import json
import select
import shlex
import socketserver
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

from kvtier.errors import UserError
from kvtier.tools.harness.processes import Process, wait_until
from tests.e2e.forked import ForkedEngine
from tests.guides.pages import DOCS, NOT_RUN_HERE, blocks_of, has_line_like, substituted
from tests.support.network import Network
from tests.support.serving import TINY_SPEED

_CPU_FLAGS = ["--enforce-eager", "--dtype", "float32", "--kv-cache-memory-bytes", "50000000"]
_CPU_FLAGS += ["--max-model-len", "2048", "--max-num-seqs", "8"]
_BLOCK_SECONDS = 300


class _EngineOrder(socketserver.StreamRequestHandler):
    """Runs `vllm serve MODEL ...` for vllm_shim.py, with its output, until either of them ends."""

    def handle(self):
        order = json.loads(self.rfile.readline())
        serve, model, *flags = order["words"]
        engine = ForkedEngine(model, log=Path(f"/proc/{order['pid']}/fd/1").resolve())
        engine.command = ["vllm", serve, model, *_CPU_FLAGS, *flags]
        del engine.env["VLLM_SERVER_DEV_MODE"]  # a page that needs it has to say so
        engine.env |= order["variables"]
        try:
            engine.start()
            while not select.select([self.connection], [], [], 0.1)[0]:
                engine.check_alive()
        except UserError as error:
            self.server.failures.append(error)
        finally:
            engine.kill()


class _Engines(socketserver.ThreadingUnixStreamServer):
    def __init__(self, path):
        super().__init__(path, _EngineOrder)
        self.failures = []


class _Bash(Process):
    def _spawn(self, variables):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
        self.bash = subprocess.Popen(
            self.command, env=variables, cwd=self.log.parent, start_new_session=True, **pipes
        )
        return self.bash

    def type(self, line):
        self.bash.stdin.write(f"{line}\n".encode())
        self.bash.stdin.flush()


class Shell:
    def __init__(self, folder, model, bash, engines, network):
        self.folder, self.model, self.network = folder, model, network
        self._bash, self._engines, self._count = bash, engines, 0

    def run(self, script):
        """Its output, with that of the jobs which it has started so far. No command may fail."""
        self._count += 1
        source, log, done = (self.folder / f"{self._count}.{end}" for end in ("sh", "log", "done"))
        source.write_text(substituted(script, folder=self.folder, model=self.model))
        self._bash.type(f"source {source} >>{log} 2>&1 </dev/null; : >{done}")
        try:
            wait_until(lambda: done.exists() or self._check_alive(), script, _BLOCK_SECONDS)
        finally:
            print(f"$ {source.read_text()}\n{log.read_text()}")
        return log.read_text()

    def _check_alive(self):
        """A block would wait for ever for an engine that has failed."""
        self._bash.check_alive()
        assert not self._engines.failures

    def stop(self, job):
        """Ends the job whose command has these words, as a reader would."""
        self.run(f"job=$(jobs -p {shlex.quote('%?' + job)}); kill $job; wait $job || true")

    @contextmanager
    def following(self, name):
        """Gives a function that runs the page's next block. All of them have to be run."""
        blocks = blocks_of(DOCS / "guides" / name)
        left = [block for block in blocks if (name, block.heading) not in NOT_RUN_HERE]

        def step(heading):
            block = left.pop(0)
            assert block.heading == heading
            output = self.run(block.script)
            for line in block.shown:
                line = substituted(line, folder=self.folder, model=self.model)
                assert has_line_like(output, line), line
            return output

        yield step
        assert not left


@contextmanager
def open_shell(folder, model, **variables):
    (folder / "nvme").mkdir(parents=True)
    (folder / "shared/kv").mkdir(parents=True)
    (folder / "bin").mkdir()
    shim = shlex.join([sys.executable, "-I", "-S", str(Path(__file__).with_name("vllm_shim.py"))])
    (folder / "bin/vllm").write_text(f'#!/bin/sh\nexec {shim} "$@"\n')
    (folder / "bin/vllm").chmod(0o755)
    variables |= {
        "GUIDE_ENGINES": str(folder / "engines.sock"),
        "KVTIER_PREFILL_SPEED": str(TINY_SPEED),
        "COLUMNS": "250",
        "no_proxy": "*",
        "HF_HUB_OFFLINE": "1",
        "OMP_WAIT_POLICY": "PASSIVE",
        "TORCHDYNAMO_DISABLE": "1",
    }
    network = Network()
    with ExitStack() as stack:
        with network.entered():
            engines = stack.enter_context(_Engines(variables["GUIDE_ENGINES"]))
            threading.Thread(target=engines.serve_forever, args=(0.05,)).start()
            stack.callback(engines.shutdown)
            bash = _Bash(["bash", "-eu"], 0, folder / "bash.log", variables).start()
            stack.callback(bash.kill)
        bash.type(f"PATH={folder}/bin:{Path(sys.executable).parent}:$PATH")
        yield Shell(folder, model, bash, engines, network)
