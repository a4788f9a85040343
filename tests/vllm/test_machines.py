"""One engine over two machines, with a server on each."""

import pytest

from kvtier.tools.harness.processes import wait_until
from tests.support.servers import frozen
from tests.vllm.conftest import started_server
from tests.vllm.rig import prompt
from tests.vllm.test_faults import explained, flip_a_byte
from tests.vllm.test_restore import CONTEXT_PARALLEL

ENGINES = {
    "tensor parallel": {"tensor_parallel_size": 4},
    "stages of a hybrid": {"kind": "hybrid", "pipeline_parallel_size": 2},
    "recurrent": {"kind": "recurrent", "block_size": 256, "tensor_parallel_size": 2},
    "mla": {"kind": "mla", "tensor_parallel_size": 4},
    "context parallel mla": {"kind": "mla"} | CONTEXT_PARALLEL,
}
HIT, MISS = {"ram": 1024, "computed": 76}, {"computed": 1100}


@pytest.fixture(scope="module")
def second_server():
    with started_server() as server:
        yield server


@pytest.fixture
def servers(server, second_server):
    second_server.start().wait().clear()
    yield server, second_server
    second_server.wait_until_idle()


@pytest.fixture
def spanning(engine, servers):
    def start(name="tensor parallel", **more):
        return engine(sockets=[each.socket for each in servers], **ENGINES[name] | more)

    return start


@pytest.mark.parametrize("name", ENGINES)
def test_each_machine_restores_its_part(spanning, servers, name):
    rig, tokens = spanning(name), prompt(1100)
    cold = rig.ask(tokens, 5)
    assert rig.ask(tokens, 5).sources == HIT
    assert all(server.files() for server in servers)
    servers[1].clear("ram")
    from_disk = rig.ask(tokens, 5)
    assert (from_disk.sources, from_disk.tokens) == ({"disk": 1024, "computed": 76}, cold.tokens)


@pytest.mark.parametrize("name", ENGINES)
def test_a_hand_off_spans_them(spanning, name):
    prefiller, decoder = spanning(name, role="kv_producer"), spanning(name, role="kv_consumer")
    params = prefiller.ask(tokens := prompt(1100), params={"do_remote_decode": True}).params
    assert decoder.ask(tokens, 3, params=params).sources == {"handoff": 1099, "computed": 1}


def test_a_server_has_only_its_own_ranks_and_tokens_count_once(spanning, servers):
    rig = spanning()
    rig.ask(prompt(1100))
    assert [len(server.files()) for server in servers] == [4 * 2, 4 * 2]
    name = "kvtier_prompt_tokens_total"
    assert [server.metrics().total(name, engine=rig.name) for server in servers] == [1100, 0]


@pytest.mark.fault(10)
@pytest.mark.parametrize("machine", [0, 1])
def test_no_load_starts_for_what_one_machine_has_lost(spanning, servers, machine):
    rig, tokens = spanning(), prompt(1100)
    rig.ask(tokens)
    servers[machine].clear()
    failed = [server.status()["failed_transfers"] for server in servers]
    answers = [rig.ask(tokens) for _ in range(2)]
    assert [answer.sources for answer in answers] == [MISS, HIT]
    reason = "not on every machine" if machine else "cleared"
    assert explained(servers[0], answers[0])["missed"][reason] >= 1024
    assert [server.status()["failed_transfers"] for server in servers] == failed


def test_a_hit_ends_where_all_machines_have_windows(spanning, servers):
    rig, tokens = spanning("stages of a hybrid"), prompt(3100)
    rig.ask(tokens[:600])
    early = [set(server.files()) for server in servers]
    rig.ask(tokens[:1800])
    middle = [set(server.files()) - old for server, old in zip(servers, early, strict=True)]
    rig.ask(tokens)
    late = set(servers[1].files()) - middle[1] - early[1]
    windows = rig.workers[0].connector._worker._shard._loads._hello.groups[0].id.hex()
    lost = [path for path in middle[0] if path.name.split(".")[0].endswith(windows)]
    for server, paths in zip(servers, (lost, late), strict=True):
        server.kill()
        for path in paths:
            path.unlink()
        server.start().wait().wait_for(lambda status: not status["tiers"]["disk"]["recovering"])
    wait_until_connected(rig, servers)
    assert rig.ask(tokens).cached == 512  # the first could hit at 3,072, and the second at 1,792


def test_a_damaged_file_on_one_machine_is_recomputed_on_all(spanning, servers):
    rig, tokens = spanning(), prompt(1100)
    cold = rig.ask(tokens, 3)
    for path in servers[1].files():
        flip_a_byte(path)
    servers[1].clear("ram")
    again = rig.ask(tokens, 3)
    assert (again.sources, again.tokens) == (MISS, cold.tokens)


def wait_until_connected(rig, servers):
    for server in servers:
        server.wait_for_engines()
    delegates = filter(None, (worker.connector._worker._delegate for worker in rig.workers))
    for delegate in delegates:
        wait_until(lambda client=delegate._client: client.usable, "a thawed server's answer")


@pytest.mark.fault(2)
@pytest.mark.parametrize("machine", [0, 1])
def test_a_dead_server_costs_only_recomputation(spanning, servers, machine):
    rig, tokens = spanning(), prompt(1100)
    rig.ask(tokens)
    servers[machine].wait_until_idle()
    running = rig.add(prompt(1500), 300)
    rig.run_until(lambda: running.tokens)
    servers[machine].kill()
    assert rig.ask(tokens).sources == MISS and len(running.tokens) == 300
    servers[machine].start().wait()
    wait_until_connected(rig, servers)
    assert rig.ask(tokens).sources == {"disk": 1024, "computed": 76}


def test_a_frozen_server_holds_no_request_for_long(spanning, servers):
    rig, tokens = spanning(), prompt(1100)
    rig.ask(tokens)
    with frozen(servers[1]):
        assert rig.ask(tokens).sources == MISS
    wait_until_connected(rig, servers)
    assert rig.ask(tokens).sources == HIT


def test_servers_with_other_chunk_sizes_are_not_used(engine, server, own_server):
    other = own_server("--chunk-size", "128")
    rig = engine(sockets=[server.socket, other.socket], tensor_parallel_size=2)
    tokens = prompt(1100)
    assert [rig.ask(tokens).sources for _ in range(2)] == [MISS, MISS]


def test_branches_share_one_load(spanning):
    rig, tokens = spanning(), prompt(1100)
    rig.ask(tokens)
    assert rig.core.reset_prefix_cache()
    for _ in range(4):
        rig.add(tokens + prompt(10))
    rig.drain()
    assert rig.counted["ram"] == 1024


def test_another_interleaving_of_context_is_a_clean_miss(engine):
    tokens = prompt(600)
    sizes = [(2, 1), (2, 64), (1, 1), (2, 1)]
    rigs = [
        engine(
            cp_kv_cache_interleave_size=interleave,
            **CONTEXT_PARALLEL | {"decode_context_parallel_size": ranks},
        )
        for ranks, interleave in sizes
    ]
    assert [rig.ask(tokens).cached for rig in rigs] == [0, 0, 0, 512]
