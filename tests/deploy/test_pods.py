"""The rendered commands, as local processes."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from kvtier.protocol.messages import VERSION
from kvtier.protocol.wire import GREETING, MAGIC
from kvtier.tools.harness.processes import HOST
from kvtier.tools.harness.stand_in import StandIn
from tests.deploy.chart import ENGINE, container_of, pod_of, render, variables_of
from tests.deploy.node import Node, as_user
from tests.e2e.forked import ForkedEngine
from tests.support import needs
from tests.support.network import Network
from tests.support.servers import files, flush, load, store, until
from tests.support.serving import TINY_FLAGS, TINY_SPEED, ask, prompt, settle, sources, tiny_model
from tests.support.stores import Mooncake

DISKS = ["/mnt/nvme0", "/mnt/nvme1"]
SERVER = {"ram": "16Mi", "disks": DISKS, "diskSize": "100 MB", "httpTokenSecret": {"name": "kv"}}
SECRETS = {"kv": {"token": "word"}}
CONNECT = "import socket, sys; socket.socket(socket.AF_UNIX).connect(sys.argv[1])"


@pytest.fixture
def node():
    """Its pods listen on all addresses. Its folder is on a disk, and short enough for a socket."""
    needs.other_users()
    with Network().entered(), tempfile.TemporaryDirectory(prefix="kvtier-", dir="/var/tmp") as root:
        node = Node(Path(root))
        for disk in DISKS:
            node.path(disk).mkdir(0o755, parents=True)
        yield node
        for log in node.root.glob("*.log"):
            print(f"--- {log.name}", *log.read_text().splitlines()[-60:], sep="\n")


def connect_as(groups, path):
    """As a user of no standing, through a read-only mount. Returns the error, if any."""
    mount = 'mount --bind -o ro "$0" "$0" && exec "$@"'
    command = ["unshare", "--mount", "sh", "-c", mount, path.parent, *as_user(2000, 2000, groups)]
    command += [sys.executable, "-I", "-c", CONNECT, path]
    return subprocess.run(command, capture_output=True, text=True).stderr


def test_the_servers_pod_lets_its_group_in_and_leaves_its_disks_to_the_next(node):
    objects = render(server=SERVER, engine=ENGINE)
    groups = pod_of(objects["Deployment"])["securityContext"]["supplementalGroups"]
    with node.server(objects["DaemonSet"], SECRETS) as server:
        assert connect_as(groups, server.socket) == ""
        assert "PermissionError" in connect_as([], server.socket)
        with StandIn(server.socket, blocks=256) as engine:
            assert store(engine, "prompt", 8) == 8
        flush(server)
        assert all(files(node.path(disk)) for disk in DISKS)
        server.kill()  # which leaves its socket behind
    with node.server(objects["DaemonSet"], SECRETS) as server:
        until(lambda: server.disk().chunks == 8)
        with StandIn(server.socket, blocks=256) as engine:
            assert load(engine, "prompt", 8) == 8


def test_the_server_starts_although_one_disk_cannot_be_prepared(node):
    (node.path(DISKS[0]) / "kvtier").touch()
    with node.server(render(server=SERVER)["DaemonSet"], SECRETS) as server:
        with StandIn(server.socket, blocks=256) as engine:
            store(engine, "prompt", 4)
        flush(server)
    assert len(files(node.path(DISKS[1]))) == 4


def check_remote(node, remote):
    daemon_set = render(server=SERVER, remote=remote)["DaemonSet"]
    with node.server(daemon_set, SECRETS) as server, StandIn(server.socket, blocks=256) as engine:
        store(engine, "prompt", 4)

        def is_shared():
            """The server is ready before its store is, and a use sends what the store lacks."""
            assert load(engine, "prompt", 4) == 4
            written = server.metrics().total("kvtier_tier_written_bytes_total", tier="remote")
            return written >= 4 * engine.chunk_bytes

        until(is_shared)
        server.call("/clear", "POST")  # RAM and disk
        assert load(engine, "prompt", 4) == 4


def test_a_shared_volume_serves(node):
    share = node.path("/mnt/share")
    share.mkdir()
    os.chown(share, 6880, -1)
    volume = {"hostPath": {"path": "/mnt/share", "type": "Directory"}}
    check_remote(node, {"volume": volume, "folder": "kv", "size": "1GB"})
    assert list(share.glob("kv/*/*/*"))


def test_ram_that_is_lent_to_mooncake_serves(node):
    with Mooncake(node.root, lend=0) as master, master.network.entered():
        check_remote(node, {"url": master.url, "lend": "64Mi"})


@contextmanager
def another_release(path):
    """Greets one connection of an engine with the next protocol version."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        listener.listen()
        listener.settimeout(30)
        with listener.accept()[0] as connection:
            connection.sendall(GREETING.pack(MAGIC, VERSION + 1))
            yield


@pytest.mark.e2e
def test_the_engine_stays_ready_whatever_becomes_of_the_server(node):
    model = tiny_model(node.root / "model")
    flags = [*TINY_FLAGS, "--enforce-eager", "--enable-prompt-tokens-details", "--dtype=float32"]
    speed = [{"name": "KVTIER_PREFILL_SPEED", "value": str(TINY_SPEED)}]
    objects = render(
        server=SERVER, engine=ENGINE | {"model": str(model), "args": flags, "env": speed}
    )
    container = container_of(objects["Deployment"])
    variables = variables_of(container) | {"OMP_WAIT_POLICY": "PASSIVE", "GLOO_SOCKET_IFNAME": "lo"}
    engine = ForkedEngine(model, env=variables, log=node.root / "engine.log")
    engine.command = node.command(pod_of(objects["Deployment"]), container)
    engine.url = f"http://{HOST}:{container['ports'][0]['containerPort']}"
    engine.health_path = container["readinessProbe"]["httpGet"]["path"]
    tokens = prompt()

    def recomputes():
        engine.reset_device_cache()
        reply = ask(engine, tokens)
        return engine.is_ready() and reply.cached == 0 and reply.agrees_with(cold)

    try:
        cold = ask(engine.start().wait(), tokens)
        assert not list(node.path("/run/kvtier").iterdir()), "it has started a server"
        with node.server(objects["DaemonSet"], SECRETS) as server:
            server.wait_for_engines()
            assert recomputes()
            settle(server, engine)
            server.kill()
        assert recomputes()
        with node.server(objects["DaemonSet"], SECRETS) as server:
            server.wait_for_engines()
            until(lambda: server.disk().chunks == 2)
            engine.reset_device_cache()
            warm = ask(engine, tokens)
            assert sources(server, warm) == {"disk": 512, "computed": 8} and warm.agrees_with(cold)
        with another_release(server.socket):
            until(lambda: "a newer kvtier" in engine.log.read_text())
            assert recomputes()
    finally:
        engine.kill()
