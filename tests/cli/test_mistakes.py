"""A mistake gets a message that names it, and no traceback."""

import shlex
import socket

import pytest

from kvtier.tools.harness.processes import free_port
from tests.support.servers import kvtier

SERVE = "serve --socket s --http-port 0 --ram 8MiB"


@pytest.mark.fault(16)
@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{SERVE} --disk-sise 1GB", "--disk-size"),
        (f"{SERVE} --ram 50", "add a unit"),
        (f"{SERVE} --config ~nobody-at-all/kvtier.toml", "Cannot read the settings file"),
        (f"{SERVE} --disk file/below", "Cannot use"),
        (f"{SERVE} --socket file", "not a socket"),
        (f"{SERVE} --socket file/below", "Cannot listen"),
        (f"{SERVE} --record .", "Cannot record"),
        (f"{SERVE} --group 99999999999999", "no group"),
        (f"{SERVE} --http-port TAKEN", "Choose another"),
        (f"{SERVE} --instance-id \udcff", "UTF-8"),
        ("run --socket s -- no-such-vllm serve", "Cannot find"),
        ("status --socket s", "No kvtier server"),
        ("status --http-port FREE", "No kvtier server"),
        ("explain --socket s", "Missing argument"),
        ("explain --socket s \udcff", "control characters"),
    ],
)
def test_a_mistake_is_named(lab, line, message):
    (lab.folder / "file").touch()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        line = line.replace("TAKEN", str(taken.getsockname()[1])).replace("FREE", str(free_port()))
        result = kvtier(*shlex.split(line), cwd=lab.folder)
    assert result.returncode == 2
    assert message in result.stderr and "Traceback" not in result.stderr
