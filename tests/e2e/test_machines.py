"""One engine on two machines, each with a server of its own. Here they differ only in sockets."""

import socket

import pytest
from torch.distributed import TCPStore

from kvtier.tools.harness.processes import HOST, together
from kvtier.tools.harness.server import CacheServer
from tests.e2e.forked import ForkedEngine
from tests.e2e.models import GEMMA
from tests.support.serving import (
    TINY_FLAGS,
    TINY_SPEED,
    ask,
    prompt,
    recomputed,
    settle,
    sources,
    tiny_model,
)


class Headless(ForkedEngine):
    def is_ready(self):
        """It has no HTTP. The head is healthy only once all workers are."""
        self.check_alive()
        return True


@pytest.fixture(scope="module")
def servers(server, folder):
    flags = ["--ram", "200MB", "--disk", str(folder / "disk-1"), "--disk-size", "1GB"]
    with CacheServer(*flags, socket=folder / "socket-1", log=folder / "server-1.log") as second:
        yield server, second


@pytest.fixture(scope="module")
def rendezvous():
    """Rank 0's own store would listen on every interface."""
    listener = socket.create_server((HOST, 0))
    port = listener.getsockname()[1]
    return TCPStore(
        HOST, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


@pytest.fixture(scope="module")
def engine(servers, rendezvous, folder):
    model = tiny_model(folder / "model", **GEMMA)
    flags = [*TINY_FLAGS, "--tensor-parallel-size", "2", "--distributed-executor-backend", "mp"]
    flags += ["--nnodes", "2", "--master-addr", HOST, "--master-port", str(rendezvous.port)]

    def node(kind, rank, *more):
        return kind(
            model,
            *(*flags, "--node-rank", str(rank), *more),
            connector=servers[rank].connector(prefill_speed=TINY_SPEED),
            env={"TORCHELASTIC_USE_AGENT_STORE": "True"},
            log=folder / f"node-{rank}.log",
        )

    head, second = node(ForkedEngine, 0), node(Headless, 1, "--headless")
    with together(second, head):
        yield head
    assert "cannot read the weights" not in head.log.read_text() + second.log.read_text()


def settle_all(servers, engine):
    for server in servers:
        settle(server, engine)


def stored(servers, engine):
    tokens = prompt(800)
    cold = ask(engine, tokens)
    assert cold.cached == 0
    settle_all(servers, engine)
    return tokens, cold


def check_hit(servers, engine, tokens, cold, tier="ram"):
    warm = ask(engine, tokens)
    assert sources(servers[0], warm) == {tier: 768, "computed": 32}
    assert warm.agrees_with(cold)
    settle_all(servers, engine)


def check_miss(engine, tokens, cold):
    reply = ask(engine, tokens)
    assert reply.cached == 0 and reply.agrees_with(cold)


def test_each_server_restores_its_own_rank(servers, engine):
    for server in servers:
        server.clear()
    tokens, cold = stored(servers, engine)
    head_bytes = 256 * 64 * 2 * 4  # of one of the two heads, in a chunk of one layer
    for server in servers:
        ram = server.state().tiers.ram
        assert (ram.chunks, ram.used_bytes) == (6, 6 * head_bytes)
    other = recomputed(engine, [*prompt(780), *tokens[780:]])
    assert not other.agrees_with(cold), "this model would not notice wrong KV"
    settle_all(servers, engine)
    check_hit(servers, engine, tokens, cold)
    for server in servers:
        server.clear("ram")
    check_hit(servers, engine, tokens, cold, "disk")


@pytest.mark.parametrize("machine", [0, 1])
def test_a_hit_needs_both_servers(servers, engine, machine):
    tokens, cold = stored(servers, engine)
    servers[machine].clear()
    check_miss(engine, tokens, cold)
    settle_all(servers, engine)
    check_hit(servers, engine, tokens, cold)


@pytest.mark.parametrize("machine", [0, 1])
def test_hits_come_back_with_a_killed_server(servers, engine, machine):
    tokens, cold = stored(servers, engine)
    servers[machine].kill()
    for _ in range(2):  # before the scheduler has heard of it, and after
        check_miss(engine, tokens, cold)
        engine.reset_device_cache()
    servers[machine].start().wait()
    for server in servers:
        server.wait_for_engines()
    warm = ask(engine, tokens)
    assert warm.cached == 768 and warm.agrees_with(cold)
    check_hit(servers, engine, *stored(servers, engine))
