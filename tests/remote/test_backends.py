"""Each backend against its real store, without a server."""

import os
import sys
import time

import pytest
import valkey

from kvtier.backends.remote import open_remote
from kvtier.core.tiers.lower import probe_seconds
from kvtier.core.tiers.ops import ChunkRef, Outcome
from kvtier.errors import UserError
from kvtier.settings import Settings
from kvtier.tools.doctor import tiers as doctor
from tests.remote.nodes import name_of, on

SIZE = 3_000_001  # larger than any buffer on the way


def backend_of(store, url=None, ttl=1000):
    return open_remote(url or store.url, ttl, timeout=5)


def written(backend, count, size=SIZE):
    pool = memoryview(bytearray(os.urandom(count * size)))
    refs = [ChunkRef(os.urandom(24), b"", size, n * size) for n in range(count)]
    backend.write(refs, pool)
    return refs, pool


def exists(backend, refs):
    return set(backend.probe([[ref.key] for ref in refs], 1))


@on("valkey", "password", "tls", "cluster", "tls-cluster", "s3")
def test_round_trip(store):
    backend = backend_of(store)
    backend.check()
    refs, pool = written(backend, 4)
    assert exists(backend, refs) == {ref.key for ref in refs}
    other = memoryview(bytearray(len(pool)))
    assert [backend.read(ref, other) for ref in refs] == [Outcome.OK] * 4
    assert other.tobytes() == pool.tobytes()
    backend.delete(refs[2:])
    assert exists(backend, refs) == {ref.key for ref in refs[:2]}
    assert backend.read(refs[2], other) is Outcome.MISSING


@on("password", "tls")
def test_redis_schemes_reach_the_same_entries(store):
    refs, _ = written(backend_of(store), 1, 10)
    assert exists(backend_of(store, store.url.replace("valkey", "redis", 1)), refs)


@on("valkey", "s3")
def test_stored_format(store):
    """Nodes of different versions share these entries, so a change needs a new format number."""
    key = bytes(range(24))
    name = ("cache/kvtier-v1/" if store.url.startswith("s3") else "kvtier:v1:") + key.hex()
    value = b"KVTC\1\0\0\0" + key + b"\3\0\0\0\0\0\0\0" + bytes.fromhex("50392f89945faf78") + b"abc"
    backend, ref, pool = backend_of(store), ChunkRef(key, b"", 3), memoryview(bytearray(3))
    backend.write([ref], memoryview(b"abc"))
    assert (store.names(), store.get(name)) == ([name], value)
    assert (backend.read(ref, pool), pool) == (Outcome.OK, b"abc")


@on("valkey", "cluster", "s3")
def test_damaged_values_are_corrupt_and_stay_inside_their_slot(store):
    backend = backend_of(store)
    (ref, neighbour), pool = written(backend, 2, 50_000)
    name, beside = name_of(store, ref.key), pool[ref.size :].tobytes()
    good = store.get(name)
    flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in (0, 4, 8, 32, 40, 9000)]
    swapped = store.get(name_of(store, neighbour.key))
    for value in (*flipped, swapped, good[:-1], good[:10], b"", good + b"x", good * 2):
        store.put(name, value)
        assert backend.read(ref, pool) is Outcome.CORRUPT
        assert pool[ref.size :] == beside
    store.put(name, good)
    assert backend.read(ref, pool) is Outcome.OK


def test_an_entry_of_another_type_is_corrupt(store):
    backend = backend_of(store)
    (ref,), pool = written(backend, 1, 10)
    name = name_of(store, ref.key)
    store.delete(name)
    store.command("LPUSH", name, "x")
    assert backend.read(ref, pool) is Outcome.CORRUPT


@on("valkey", "s3")
def test_what_the_store_has_is_not_sent_again(store):
    backend = backend_of(store)
    (ref,), pool = written(backend, 1, 10)
    store.put(name := name_of(store, ref.key), b"earlier")
    backend.write([ref], pool)
    assert store.get(name) == b"earlier"


@on("valkey", "cluster")
def test_a_lookup_is_not_a_round_trip_a_key(store):
    def reads():
        return sum(client.info("stats")["total_reads_processed"] for client in store.clients)

    backend = backend_of(store)
    refs, _ = written(backend, 500, 10)
    before = reads()
    assert len(exists(backend, refs)) == 500
    assert reads() - before < 25
    assert all(client.dbsize() for client in store.clients)


@on("s3")
def test_an_s3_lookup_stops_at_a_gap_and_before_its_deadline(store):
    backend = backend_of(store)
    refs, _ = written(backend, 70, 10)
    assert 0 < backend._search_seconds < probe_seconds(5)
    backend._search_seconds = 60
    assert len(exists(backend, refs)) == 70
    assert exists(backend, [ChunkRef(bytes(24), b"", 10), *refs]) == {refs[0].key}
    backend._search_seconds = 0
    assert exists(backend, refs) == {ref.key for ref in refs[:2]}


@on("valkey", "cluster")
def test_entries_expire_unless_they_are_used(store):
    backend = backend_of(store, ttl=1000)
    (ref,), _ = written(backend, 1, 10)
    name = name_of(store, ref.key)
    assert 900 < store.command("TTL", name) <= 1000
    store.command("EXPIRE", name, 100)
    assert exists(backend, [ref])
    assert store.command("TTL", name) > 900
    assert exists(backend_of(store, ttl=1), [ref])
    time.sleep(1.1)
    assert not exists(backend, [ref])


@on("valkey", "cluster")
def test_a_prefix_is_not_a_pattern(store):
    written(backend_of(store, store.url + "?prefix=team1"), 3, 10)
    kept = store.names()
    starred = backend_of(store, store.url + "?prefix=team*")
    written(starred, 1500, 10)
    starred.wipe()
    assert store.names() == kept != []


@on("cluster")
def test_reads_and_writes_follow_a_slot_that_has_moved(store):
    backend = backend_of(store)
    (ref,), pool = written(backend, 1, 10)
    reader, name = backend_of(store), name_of(store, ref.key)
    reader.check()
    backend.delete([ref])
    slot = store.clients[0].execute_command("CLUSTER", "KEYSLOT", name)
    target = store.clients[0 if slot > 8000 else 2]
    target.execute_command("CLUSTER", "BUMPEPOCH")  # or gossip could take the slot back
    for client in (target, *store.clients):
        client.execute_command("CLUSTER", "SETSLOT", slot, "NODE", target.cluster("MYID"))
    backend._refresh = lambda keys: [False]  # or it would learn of the move before it writes
    backend.write([ref], pool)
    assert target.exists(name)
    assert reader.read(ref, pool) is Outcome.OK


@on("tls")
def test_tls_checks_the_certificate_and_its_host(store):
    untrusted = store.url.partition("?")[0]
    for url in (untrusted, store.url.replace("127.0.0.1", "localhost")):
        with pytest.raises(valkey.ConnectionError, match="CERTIFICATE_VERIFY_FAILED"):
            backend_of(store, url).check()
    assert written(backend_of(store, untrusted + "?ssl_cert_reqs=none"), 1, 10)


@on("s3")
def test_s3_takes_its_keys_from_the_shared_file_and_its_endpoint_from_a_variable(
    store, monkeypatch, tmp_path
):
    file = tmp_path / "credentials"
    file.write_text(f"[p]\naws_access_key_id={store.KEY}\naws_secret_access_key={store.SECRET}")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "p")
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", store.endpoint)
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", store.endpoint)  # should the file be overlooked
    (ref,), _ = written(backend_of(store, "s3://bucket"), 1, 10)
    assert store.names() == [f"kvtier-v1/{ref.key.hex()}"]


@on("s3")
def test_a_missing_bucket_is_an_error_and_not_a_miss(store):
    with pytest.raises(Exception, match="NoSuchBucket"):
        backend_of(store, store.url.replace("bucket", "absent")).check()


@on("tls-cluster", "s3")
def test_the_doctor_passes_it_and_leaves_nothing(store):
    findings = list(doctor.remote(Settings(remote=store.url)))
    assert "reads" in findings[0].text and all(finding.level != "FAIL" for finding in findings)
    assert not store.names()


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("valkey://127.0.0.1?prefx=a", "'prefix'"),
        ("valkey://127.0.0.1/team", r"\?prefix=NAME"),
        ("valkey://127.0.0.1?ssl_ca_certs=ca.pem", "valkeys://"),
        ("s3://bucket?endpont=http://127.0.0.1", "'endpoint'"),
        ("s3://bucket?endpoint=127.0.0.1:9000", "http://"),
        ("s3://key:secret@bucket?endpoint=http://127.0.0.1", "AWS_ACCESS_KEY_ID"),
    ],
)
def test_a_mistaken_url_gets_advice(url, advice):
    with pytest.raises(UserError, match=advice):
        open_remote(url, 1, 1)


@pytest.mark.parametrize(("extra", "client"), [("valkey", "valkey"), ("s3", "obstore.store")])
def test_a_missing_extra_names_the_install_command(monkeypatch, extra, client):
    monkeypatch.delitem(sys.modules, f"kvtier.backends.{extra}", raising=False)
    monkeypatch.setitem(sys.modules, client, None)
    with pytest.raises(UserError, match=rf"pip install '\.\[{extra}\]'"):
        open_remote(f"{extra}://127.0.0.1", 1, 1)
