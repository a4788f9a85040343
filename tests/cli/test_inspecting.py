import json
import os
import pty
import signal
import subprocess

from kvtier import protocol
from kvtier.tools.harness.stand_in import hashes_of
from tests.support.servers import command, files, kvtier, load, store, until

NAME = "[/red]\x1b[2J"  # neither markup nor a terminal control may get through


def serve_a_request(server, engine, request_id):
    engine.look_up(hashes_of("a", 3), request_id)
    engine.client.send(protocol.Started(engine.ticket, {"ram": 512, "computed": 257}))
    engine.end_request()
    until(lambda: server.status()["tickets"] == 0)


def test_status_and_explain_show_a_request_over_the_socket_and_over_http(lab):
    server = lab.server("--disk", lab.disk)
    store(engine := lab.engine(name=NAME), "a", 2)
    serve_a_request(server, engine, "cmpl-a/b c-0-0123abcd")
    for place in (["--socket", lab.socket], ["--http-port", server.url.rpartition(":")[2]]):
        status = json.loads(kvtier("status", "--json", *place).stdout)
        assert status["accounts"][NAME]["tokens"]["ram"] == 512
        explained = kvtier("explain", "cmpl-a/b c", *place).stdout
        assert "257  never stored" in explained and "scheduled at" in explained
        unknown = kvtier("explain", "cmpl-a", *place)
        assert unknown.returncode == 2 and "No request 'cmpl-a'" in unknown.stderr
    table = kvtier("status", "--socket", lab.socket).stdout
    assert "66.6%" in table and "[/red]" in table and "\x1b" not in table
    sources = server.metrics().by("kvtier_prompt_tokens_total", "source")
    assert sources == dict.fromkeys(protocol.SOURCES, 0) | {"ram": 512, "computed": 257}


def test_clearing_ram_leaves_the_disk_and_the_default_clears_both(lab):
    server = lab.server("--disk", lab.disk)
    store(engine := lab.engine(), "a", 4)
    assert kvtier("clear", "--tier", "RAM", "--socket", lab.socket).stdout == "Cleared: ram\n"
    assert server.status()["tiers"]["ram"]["chunks"] == 0
    assert load(engine, "a", 4) == 4
    assert kvtier("clear", "--socket", lab.socket).stdout == "Cleared: ram, disk\n"
    assert (load(engine, "a", 4), files(lab.disk)) == (0, [])


def test_watch_shows_rates_outlives_the_server_and_ends_quietly(lab):
    server = lab.server("--disk", lab.disk)
    screen, terminal = pty.openpty()
    watch = command("status", "--watch", "--socket", lab.socket)
    options = {"env": os.environ | {"TERM": "xterm"}, "stderr": subprocess.PIPE}
    # A shell's background job, as a test run may be, starts with Ctrl-C ignored.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(watch, stdout=terminal, **options) as process:
        os.close(terminal)
        try:
            until(lambda: b"B/s" in os.read(screen, 1 << 16))
            server.kill()
            until(lambda: b"No kvtier server" in os.read(screen, 1 << 16))
        finally:
            process.send_signal(signal.SIGINT)
        assert b"Traceback" not in process.stderr.read()
    os.close(screen)


def test_simulate_reads_what_the_server_recorded(lab):
    trace = lab.folder / "trace.jsonl"
    server, engine = lab.server("--record", trace), lab.engine()
    for _ in range(4):
        serve_a_request(server, engine, "a secret id")
    server.stop()
    assert "secret" not in trace.read_text()
    result = kvtier("simulate", trace, "--capacity-tokens", 100_000, "--policy", "lru", "--json")
    assert round(json.loads(result.stdout)["results"][0]["hit_rate"], 2) == 0.75
