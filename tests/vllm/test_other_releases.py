"""What the first release stored still hits. Beside its server, an engine recomputes."""

import functools
import tarfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from kvtier import protocol
from tests.released import protocol_1
from tests.support.servers import disk_of, until
from tests.support.stores import Valkey
from tests.vllm.fake_model import next_token
from tests.vllm.format_1 import scenario
from tests.vllm.rig import prompt, running

ENTRIES = 4 * scenario.CHUNKS  # two groups on each of two ranks


def stored_in(tier):
    entries = {}
    with tarfile.open(Path(scenario.__file__).with_name("entries.tar.xz")) as archive:
        for member in archive:
            folder, _, name = member.name.partition("/")
            if folder == tier:
                entries[name] = archive.extractfile(member).read()
    assert len(entries) == ENTRIES
    return entries


def write_files(folder, entries):
    for name, content in entries.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def check_every_length_hits(lab, server, source, large_weights=False):
    """Each length needs another chunk of the window group. The rig checks the bytes."""
    with scenario.engine(server, lab.folder, large_weights) as rig:
        for chunks in range(scenario.CHUNKS, 0, -1):
            hit = chunks * scenario.CHUNK_TOKENS
            assert rig.ask(scenario.PROMPT[: hit + 1]).sources == {source: hit, "computed": 1}
            server.clear("ram")


def test_format_1_hits_from_disk(lab):
    write_files(lab.disk, stored_in("disk"))
    server = lab.server("--disk", lab.disk, *scenario.SERVER_FLAGS)
    until(lambda: disk_of(server)["chunks"] == ENTRIES)
    check_every_length_hits(lab, server, "disk")


def test_format_1_hits_from_valkey(lab):
    with Valkey(lab.folder / "valkey") as remote:
        for name, value in stored_in("valkey").items():
            remote.put(name, value)
        server = lab.server("--remote", remote.url, *scenario.SERVER_FLAGS)
        check_every_length_hits(lab, server, "remote", large_weights=True)


def test_format_1_hits_from_s3(lab):
    """To a reader, a bucket is a folder behind HTTP. SeaweedFS would take 16 s to start."""
    write_files(lab.folder / "bucket", stored_in("s3"))
    (lab.folder / "bucket/index.html").write_text("<ListBucketResult/>")  # shows that it is up
    handler = functools.partial(SimpleHTTPRequestHandler, directory=lab.folder)

    class Bucket(ThreadingHTTPServer):
        request_queue_size = 64

    with protocol_1.in_thread(Bucket(("127.0.0.1", 0), handler)) as remote:
        url = f"s3://bucket/cache?endpoint=http://127.0.0.1:{remote.server_port}"
        env = {
            "AWS_ACCESS_KEY_ID": "key",
            "AWS_SECRET_ACCESS_KEY": "secret",
            "NO_PROXY": "127.0.0.1",
        }
        server = lab.server("--remote", url, *scenario.SERVER_FLAGS, env=env)
        check_every_length_hits(lab, server, "remote")


def test_beside_an_older_server_an_engine_says_so_once_and_recomputes(lab, model, monkeypatch):
    monkeypatch.setattr("kvtier.protocol.client._RETRY_AFTER_REFUSAL_SECONDS", 0.2)
    connector = {
        "kv_connector": "KVTierConnector",
        "kv_role": "kv_both",
        "kv_connector_module_path": "kvtier.vllm",
        "kv_connector_extra_config": {"socket": str(lab.socket)},
    }
    tokens = prompt(600)
    with (
        protocol_1.lines_about(lab.socket) as lines,
        protocol_1.serving(lab.socket) as older,
        running(model, connector, tensor_parallel_size=2) as rig,
    ):
        for _ in range(2):
            answer = rig.ask(tokens)
            assert answer.sources == {"computed": 600}
            assert answer.tokens == [next_token(rig.weights, tokens)]
        until(lambda: older.refused >= 15)  # it has five connections
    (line,) = lines
    assert f"version 1 against version {protocol.VERSION}" in line and "same release" in line


def test_an_older_server_on_one_machine_is_not_asked_at_every_step(
    lab, engine, server, monkeypatch
):
    monkeypatch.setattr("kvtier.protocol.client._RETRY_AFTER_REFUSAL_SECONDS", 1000)
    with protocol_1.serving(lab.socket) as older:
        rig = engine(sockets=[server.socket, lab.socket], tensor_parallel_size=2)
        assert rig.ask(prompt(600), 200).sources == {"computed": 600}
        assert older.refused <= 3  # a worker's two lanes, and the scheduler's delegate
