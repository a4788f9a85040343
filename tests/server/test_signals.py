import os
import signal
from pathlib import Path

from kvtier.tools.harness.server import CacheServer
from tests.support.servers import load, store, until

# The first cannot be caught, and the others do not end a process.
NOT_FATAL = "KILL STOP TSTP TTIN TTOU CONT CHLD URG WINCH"


def fatal_signals(server):
    lines = Path(f"/proc/{server.pid}/status").read_text().splitlines()
    masks = [int(line.split()[1], 16) for line in lines if line.startswith(("SigCgt", "SigIgn"))]
    unhandled = {n for n in signal.valid_signals() if not (masks[0] | masks[1]) >> (n - 1) & 1}
    return unhandled - {signal.Signals[f"SIG{name}"] for name in NOT_FATAL.split()}


def logs(server, text):
    until(lambda: text in server.log.read_text())


def test_no_signal_is_left_to_end_the_server_in_silence(lab):
    server = lab.server()
    assert not fatal_signals(server)
    store(engine := lab.engine(), "a", 2)
    for number, name in [(signal.SIGHUP, "SIGHUP"), (signal.SIGUSR1, "SIGUSR1"), (40, "signal 40")]:
        os.kill(server.pid, number)
        logs(server, f"Ignoring {name}")
    assert load(engine, "a", 2) == 2

    os.kill(server.pid, signal.SIGINT)
    logs(server, "Stopping on SIGINT")
    until(lambda: not lab.socket.exists())


def test_a_signal_during_a_long_start_stops_it_with_a_line(lab):
    os.mkfifo(pipe := lab.folder / "pipe")  # with no reader, opening it never ends
    flags = ("--ram", "8MiB", "--record", str(pipe))
    server = CacheServer(*flags, socket=lab.socket, log=lab.folder / "server.log").start()
    try:
        until(lab.socket.exists)
        assert not fatal_signals(server)
        os.kill(server.pid, signal.SIGTERM)
        logs(server, "Stopping on SIGTERM, before it was ready")
    finally:
        server.kill()
