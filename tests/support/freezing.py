"""Stops a process as a hang would."""

import os
import signal
from contextlib import suppress
from pathlib import Path

from kvtier.tools.harness.processes import wait_until


def freeze(process):
    """One thread takes the signal, and the others go on serving until that one has had a core."""
    os.kill(process.pid, signal.SIGSTOP)
    threads = Path(f"/proc/{process.pid}/task")
    wait_until(lambda: any(map(_is_stopped, threads.iterdir())), "the process to stop")


def _is_stopped(thread):
    with suppress(FileNotFoundError, ProcessLookupError):
        return "(stopped)" in (thread / "status").read_text()
    return False
