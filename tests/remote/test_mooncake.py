"""What is particular to Mooncake, against a real master."""

import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kvtier.backends.base import RunawayError
from kvtier.core.tiers.ops import ChunkRef, Outcome
from kvtier.tools.doctor import tiers as doctor
from kvtier.tools.harness.processes import wait_until
from kvtier.tools.harness.stand_in import hashes_of
from tests.remote.nodes import children_of, exists, on, settings_of, written
from tests.remote.test_contract import HEADER, KEY, payload
from tests.support.servers import frozen, kvtier
from tests.support.stores import Mooncake

pytestmark = on("mooncake")

HASHES = hashes_of("shared", 40)


def lenders(store):
    return store.master.call("/get_all_segments").split()


def shares(writer, reader, name):
    """A use sends what the store lacks."""
    prefix = hashes_of(name, 8)
    writer.store(prefix)
    wait_until(lambda: writer.fetch(prefix) and reader.fetch(prefix) == 8, "a shared hit", 60)


def test_nodes_lend_all_the_room_and_outlive_the_master_and_each_other(store, node):
    store.kill()
    store.master.start().wait()
    (finding,) = doctor.remote(settings_of(store.url, remote_lend="16MiB"))
    assert "Start a server" in finding.advice
    first = node()
    first.share(HASHES)
    assert "--remote-lend" in first.remote["last_error"] and first.remote["up"]
    second, third = node("--remote-lend", "16MiB"), node("--remote-lend", "16MiB")
    wait_until(lambda: len(lenders(store)) == 2, "the lent RAM")
    shares(first, second, "with two lenders")
    wait_until(lambda: first.fetch(HASHES) and third.fetch(HASHES) == 40, "what had no room", 60)

    store.master.kill()
    assert second.fetch(HASHES) == 0
    store.master.start().wait()
    wait_until(lambda: len(lenders(store)) == 2, "the RAM to be lent again")
    shares(first, second, "with another master")

    first.share(lost := hashes_of("half of it is lost", 40))
    third.server.kill()
    assert second.fetch(lost) < 40
    wait_until(lambda: len(lenders(store)) == 1, "the master to give the node up")
    shares(first, second, "with one lender")

    for pid in children_of(second.server):
        os.kill(pid, signal.SIGKILL)
    shares(first, second, "with new clients")
    children = children_of(second.server)
    wait_until(lambda: len(lenders(store)) == 1, "the master to give the old lender up")
    os.kill(second.server.pid, signal.SIGTERM)
    wait_until(lambda: not Path(f"/proc/{second.server.pid}").exists(), "the server to end")
    assert not lenders(store)
    wait_until(lambda: not any(Path(f"/proc/{pid}/exe").exists() for pid in children), "their end")


def test_a_node_may_give_its_address_as_a_name(store, node, lending_node):
    url = f"{store.url}?address=localhost"
    shares(lending_node("64MiB", url=url), node(url=url), "by name")


def test_a_read_that_is_given_up_ends_the_client_that_might_yet_finish_it(store, backend):
    ours = backend(timeout=1)
    (ref,) = written(ours, 1, 1 << 20)
    client = Path(f"/proc/{ours._child._process.pid}")
    with frozen(store.lender), pytest.raises(RunawayError, match="a node that lends"):
        ours.read(ref, ours.pool)
    assert not client.exists()
    assert not exists(ours, [ref]) and ours.read(ref, ours.pool) is Outcome.MISSING
    store.kill()  # the master may have given the node up


def test_under_an_age_limit_a_name_ends_with_its_time(store, backend):
    """A stored format: the Unix time in milliseconds, rounded down to a sixteenth of the limit."""
    ours, ref = backend(max_age=1600), ChunkRef(KEY, b"", 3)
    start = int(time.time() - 500) // 100 * 100
    store.put(name := f"kvtier:v1:{KEY.hex()}@{start}000", HEADER + b"abc")
    assert ours.read(ref, ours.pool) is Outcome.OK
    ours.delete([ref])
    assert not store.names()
    ours.write([ref], ours.pool, [start + 99])
    assert store.names() == [name]


def test_a_node_leaves_alone_what_another_has_just_swept(store, backend):
    limit = 10**9
    backend(max_age=limit).expire(limit / 16)
    written(backend(), 1)
    backend(max_age=limit).expire(limit / 16)
    assert store.names()


def test_a_full_store_evicts_an_unused_prefix_from_its_tail(store, backend, tmp_path):
    small = Mooncake(tmp_path, 32 << 20, "--default_kv_lease_ttl=100")
    with small, small.network.entered():
        ours, size = backend(small.url), 1 << 17
        unused = written(ours, 120, size)
        ours.renew([[ref] for ref in reversed(unused)])
        time.sleep(0.2)
        for _ in range(10):
            ours.renew([[ref] for ref in written(ours, 16, size)])
        names = "".join(small.names())
    kept = [ref.key.hex() in names for ref in unused]
    assert 30 < sum(kept) < 100 and kept.index(False) > sum(kept) - 8


def test_reads_that_are_made_together_each_get_their_own_answer(backend):
    """Some are of one key, and some of none."""
    ours, size = backend(), 1 << 16
    refs = written(ours, 20, size)
    wanted = [*refs, *refs[:1] * 20, *(ref._replace(key=bytes(24)) for ref in refs[:5])]
    random.Random(0).shuffle(wanted)
    places = [ref._replace(offset=(20 + at) * size) for at, ref in enumerate(wanted)]
    with ThreadPoolExecutor(32) as threads:
        outcomes = list(threads.map(lambda ref: ours.read(ref, ours.pool), places))
    for ref, place, outcome in zip(wanted, places, outcomes, strict=True):
        assert outcome is (Outcome.OK if ref in refs else Outcome.MISSING)
        assert ref not in refs or payload(ours, place) == payload(ours, ref)


def test_a_prefix_is_not_a_pattern(store, backend):
    ours = backend(store.url + "?prefix=team1")
    refs = written(ours, 3)
    dotted = backend(store.url + "?prefix=team.*(")
    written(dotted, 3)
    dotted.wipe()
    assert len(store.names()) == 3 and exists(ours, refs) == refs


def test_rdma_without_a_device_is_named_and_not_passed_over(store):
    settings = settings_of(store.url + "?protocol=rdma&device=absent0", timeout=5)
    (finding,) = doctor.remote(settings)
    assert finding.level == "FAIL" and "URL's options" in finding.text


def test_ram_that_is_not_there_is_not_lent(store, tmp_path):
    flags = "--ram", "8MiB", "--remote", store.url, "--remote-lend", "900TB"
    said = kvtier("serve", "--socket", tmp_path / "s", "--http-port", 0, *flags)
    assert said.returncode and "--remote-lend" in said.stderr
