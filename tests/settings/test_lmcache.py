"""LMCache's set-ups, with nothing changed."""

import json
import os
import shlex

import pytest
import typer.main
from msgspec.structs import replace

from kvtier.cli import app, serve
from kvtier.engine import autostart
from kvtier.errors import UserError
from kvtier.settings import Settings, Topology, paths, read_settings, set_up
from kvtier.settings.foreign import default_server

GIB = 2**30
MOONCAKE = "remote_url: mooncakestore://h:1\nextra_config: "
YAML = """# café
chunk_size: 256
local_cpu: true
max_local_cpu_size: 40
local_disk: "file:///mnt/cache/"
max_local_disk_size: 800.0
remote_url: "redis://cache:6379"
extra_config: {use_odirect: true}
enable_async_loading: true
"""
MEANT = Settings(ram=320 * GIB, disk=("/mnt/cache",), disk_size=6400 * GIB)
MEANT = replace(MEANT, remote="redis://cache:6379")
EIGHT = Topology(ranks=4, engines=2)
FS = {"type": "fs", "base_path": "/mnt/cache"}


@pytest.fixture
def from_file(tmp_path):
    def read(text, flags=None, encoding="utf-8", newline="\n", **variables):
        (path := tmp_path / "lm.yaml").write_text(text, encoding, newline=newline)
        return set_up(flags or {}, {}, {"LMCACHE_CONFIG_FILE": str(path)} | variables, EIGHT)

    return read


@pytest.fixture
def server(monkeypatch, tmp_path):
    """Gives the settings that a command line would serve with."""

    def run(line, name="server"):
        served = []
        monkeypatch.setattr(serve, "_serve", served.append)
        typer.main.get_command(app).main([name, *shlex.split(line)], standalone_mode=False)
        return served[0]

    for module in (paths, default_server):
        monkeypatch.setattr(module, "runtime_directory", lambda: tmp_path)
    return run


def adapters(*specs, flag="--l2-adapter"):
    return " ".join(f"{flag} {shlex.quote(json.dumps(spec))}" for spec in specs)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-16", "\r\n")])
def test_the_commonest_file_gives_its_tiers_for_the_node(from_file, encoding, newline):
    found = from_file(YAML, encoding=encoding, newline=newline)
    assert found.settings == MEANT
    assert found.origins["disk"].startswith("local_disk in '/")
    said = [note.partition(".yaml' ")[2] for note in found.notes]
    assert said[1] == "is 40GiB for each rank: with 8 on this node, that makes 320GiB"
    assert [line.startswith("has no effect") for line in said] == [True, False, False, True]


def test_every_key_is_a_variable_and_a_connectors_key_too():
    given = {"max_local_cpu_size": "40", "local_disk": "'file:///mnt/cache/'"}
    given |= {"max_local_disk_size": "800.0", "remote_url": "redis://cache:6379"}
    given |= {"extra_config": '{"use_odirect": true}', "local_cpu": "True"}
    variables = {f"LMCACHE_{name.upper()}": value for name, value in given.items()}
    keys = {f"lmcache.{name}": value for name, value in given.items()}
    assert set_up(environ=variables, topology=EIGHT).settings == MEANT
    assert set_up(keys=keys, environ={}, topology=EIGHT).settings == MEANT


def test_a_variable_replaces_the_files_key(from_file):
    text = "enable_pd: true\nchunk_size: 64\nlocal_disk: /a"
    found = from_file(text, LMCACHE_ENABLE_PD="False", LMCACHE_LOCAL_DISK="")
    assert found.settings == Settings(chunk_size=64)


@pytest.mark.parametrize(
    ("text", "expected", "note"),
    [
        ("", {}, "is empty"),
        ("local_disk: null\nremote_url:\nextra_config: null", {}, ""),
        ("local_disk: /a, file:///b", {"disk": ("/a", "/b")}, "has no size"),
        ("local_disk: file://a", {"disk": (os.path.abspath("a"),)}, "half of the free space"),
        ("extra_config: {password:sesame}", {}, "password:... of"),
        ("local_disk: /a\nmax_local_disk_size: 0", {}, "is 0"),
        ("max_local_disk_size: 5", {}, "no directory is named"),
        ("max_local_cpu_size: 0", {}, "at its default"),
        ("max_local_cpu_size: .5", {"ram": 4 * GIB}, "512MiB for each rank"),
        ("Max-Local-CPU-Size: 1GB", {"ram": 8 * 10**9}, "that makes 8GB"),
        ("max_local_cpu_sise: 5", {}, "Did you mean max_local_cpu_size?"),
        (
            "cache_policy: LRU\nlmcache_instance_id: 7",
            {"eviction_policy": "lru", "instance_id": "7"},
            "",
        ),
        ("cache_policy: LFU", {}, "own policy"),
        ("extra_config: {use_odirect: false}", {"disk_direct": False}, ""),
        ("extra_config: {s3_region: x}", {}, "no remote store needs it"),
        ('"a\\nb": 1', {}, "a\\nb in "),
    ],
)
def test_a_file_gives_what_lmcache_would_do(from_file, text, expected, note):
    found = from_file(text)
    assert found.settings == Settings(**expected)
    assert note in found.notes[-1] if note else not found.notes


@pytest.mark.parametrize(
    ("url", "extra", "expected"),
    [
        ("rediss://u:p@h:1/2", {}, "rediss://u:p@h:1/2"),
        ("redis-cluster://a:1,redis-cluster://b:1", {}, "redis://a:1"),
        ("valkey://h:1/0", {"valkey_database": 2}, "valkey://h:1/2"),
        ("resp://h:1", {"username": "u", "password": "p@/"}, "redis://u:p%40%2F@h:1"),
        ("valkey://h:1", {"tls_enable": True, "valkey_database": 3}, "valkeys://h:1/3"),
        ("s3://my.kv.s3.us-east-1.amazonaws.com", {"s3_region": "r"}, "s3://my.kv?region=r"),
        ("s3://kv.minio:9000", {"disable_tls": True}, "s3://kv?endpoint=http://minio:9000"),
        ("mooncakestore://h:1/", {"device_name": ""}, "mooncake://h:1"),
        ("mooncakestore://h:1", {"local_hostname": "10.0.0.2"}, "mooncake://h:1?address=10.0.0.2"),
        ("mooncakestore://h:1", {"mooncake_local_hostname": "n"}, "mooncake://h:1?address=n"),
        (
            "mooncakestore://h:1/",
            {"master_server_address": "m:2", "protocol": "rdma", "device_name": "a,b"},
            "mooncake://m:2?protocol=rdma&device=a,b",
        ),
    ],
)
def test_a_store_is_reached_as_lmcache_reached_it(from_file, url, extra, expected):
    found = from_file(json.dumps({"remote_url": url, "extra_config": extra}))
    assert (found.settings.remote, found.notes) == (expected, [])


def test_what_each_rank_lent_to_mooncake_the_node_lends(from_file):
    text = f"remote_url: mooncakestore://h:1\nextra_config: {{global_segment_size: {GIB}}}"
    assert from_file(text).settings.remote_lend == 8 * GIB


def test_a_shared_directory_needs_only_a_size(from_file):
    text = "remote_url: fs://host:0/mnt/kv"
    with pytest.raises(UserError, match=r"KVTIER_REMOTE_SIZE \(see remote_url in"):
        from_file(text)
    assert from_file(text, {"remote_size": "1TB"}).settings.remote == "file:///mnt/kv"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("remote_url: lm://u:sesame@h:65432", "lm:// as remote_url in .* use Mooncake, Valkey"),
        ("remote_url: u:sesame@h", "^remote_url in .* is not supported"),
        ("enable_blending: true\ngds_path: /a", "(?s)enable_blending .* prefixes.*\ngds_path"),
        ("remote_url: s3://127.0.0.1:9000/kv", "needs s3://BUCKET.HOST"),
        (f"{MOONCAKE}{{master_server_address: 'etcd://u:sesame@e:2379'}}", "etcd .* HOST:PORT"),
        (f"{MOONCAKE}{{local_hostname: 'n:12345'}}", "own ports: drop local_hostname's"),
        ("enable_pd: True", "docs/prefill-decode.md"),
        ("extra_config: {aws_secret_access_key: sesame}", "AWS_SECRET_ACCESS_KEY"),
        ("max_local_cpu_size: 1,5", "max_local_cpu_size in .* without a comma"),
        ("max_local_cpu_size: -1", "is not a size"),
        ("chunk_size: 7", r"Bad chunk_size \(chunk_size in"),
        ("chunk_size:256", "LMCACHE_CONFIG_FILE: .* a space after the colon"),
        ("a: 1\nb:\xa02\nc: 3", "no-break spaces"),
        ("a:\n\tb: sesame", "not valid YAML: .* line 2"),
    ],
)
def test_what_kvtier_lacks_is_refused_with_the_alternative(from_file, text, message):
    with pytest.raises(UserError, match=message) as refusal:
        from_file(text)
    assert "sesame" not in str(refusal.value)


def test_our_own_setting_wins_and_both_are_named(from_file):
    text = "max_local_cpu_size: 1\nremote_url: lm://h:1\nchunk_size: 64"
    found = from_file(text, {"remote": "valkey://h", "chunk_size": "64"}, KVTIER_RAM="1GB")
    assert found.settings == Settings(ram=10**9, remote="valkey://h", chunk_size=64)
    assert [note.partition(" in '")[0] for note in found.notes[1:]] == [
        "remote is set twice: --remote wins over remote_url",
        "ram is set twice: KVTIER_RAM wins over max_local_cpu_size",
    ]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"socket": "/s"}, {"lmcache.mp.host": "tcp://elsewhere"}),
        ({"socket": "/s"}, {"lmcache.mp.server_urls": "tcp://a:1,tcp://b:1"}),
        ({"disk": ("/d",), "disk_size": GIB}, {"lmcache.local_disk": "s3://a"}),
        ({"remote": "redis://h"}, {"lmcache.remote_url": "fs://h:0/a,/b"}),
        ({"remote": "redis://h"}, {"lmcache.extra_config": {"global_segment_size": GIB}}),
    ],
)
def test_what_ours_replaces_need_not_make_sense(ours, theirs):
    found = set_up(keys=ours | theirs, environ={})
    assert found.settings == Settings(**ours) and "is set twice" in found.notes[-1]


def test_mooncakes_own_file_counts(from_file, tmp_path):
    (path := tmp_path / "mooncake.json").write_text('{"master_server_address": "m:2"}')
    found = from_file("remote_url: mooncakestore://h:1", MOONCAKE_CONFIG_PATH=str(path))
    assert found.settings.remote == "mooncake://m:2"


def test_a_command_that_only_asks_is_not_stopped_by_lmcaches_file():
    assert read_settings({}, {"LMCACHE_CONFIG_FILE": "/gone"}) == Settings()


def test_a_real_server_command_line(server, tmp_path, caplog):
    (tmp_path / "key").write_text("sesame\n")
    idle = "--max-workers 4 --hash-algorithm=blake3 --l1-use-lazy --no-l1-use-hugepages"
    idle += " --l1-write-ttl-seconds 600 --eviction-trigger-watermark 0.9 --eviction-policy ARC"
    idle += " --script-allowed-imports numpy pandas --engine-type default --disable-metrics"
    line = f"{idle} --host 0.0.0.0 --port 6555 --l1-size-gb 100 --prometheus-port 9090"
    line += f" --chunk-size 512 --api-key-file {tmp_path}/key {adapters(FS)}"
    assert server(line) == Settings(
        ram=100 * GIB,
        disk=("/mnt/cache",),
        socket=str(tmp_path / "port-6555.sock"),
        http_port=9090,
        http_token="sesame",
        chunk_size=512,
    )
    assert caplog.text.count("has no effect") == idle.count("--")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--eviction-policy noop", {}),
        ("--eviction-policy IsolatedLRU", {"eviction_policy": "lru"}),
        ("--prometheus-port 1 --http-port 2", {"http_port": 2}),
        (adapters(*[{"type": "DRAM", "size_gb": 2}] * 2, flag="--l1-manager"), {"ram": 4 * GIB}),
        (
            adapters(
                {"type": "fs_native", "base_path": "/a", "max_capacity_gb": 1, "num_workers": 8},
                {"type": "fs_native", "base_path": "/b", "max_capacity_gb": 2},
                {"type": "resp", "host": "h", "port": 1, "password": "p", "max_capacity_gb": 9},
            ),
            {"disk": ("/a", "/b"), "disk_size": 3 * GIB, "remote": "redis://:p@h:1"},
        ),
        (
            adapters(FS | {"shared": True, "max_capacity_gb": 1}),
            {"remote": "file:///mnt/cache", "remote_size": GIB},
        ),
        (
            adapters({"type": "fs", "base_path": "a/b", "shared": True}) + " --remote-size 1GiB",
            {"remote": f"file://{os.path.abspath('a/b')}", "remote_size": GIB},
        ),
        (
            adapters({"type": "valkey", "startup_nodes": "a:1,b:1", "ttl_seconds": 60}),
            {"remote": "redis://a:1", "remote_ttl": 60},
        ),
        (
            adapters({"type": "s3", "s3_endpoint": "s3://kv.h", "s3_region": "r"}),
            {"remote": "s3://kv?endpoint=https://h&region=r"},
        ),
    ],
)
def test_a_servers_tiers(server, line, expected):
    assert server(line) == Settings(**expected)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (adapters({"type": "nixl_store"}), "'nixl_store' tier of --l2-adapter .* `disk`"),
        (adapters({"type": "floppy"}), "is not supported: use Mooncake"),
        (adapters({"type": "fs"}), "lacks its directory"),
        (adapters({"base_path": "/a"}), "needs a type"),
        (adapters(FS | {"serde": {"type": "aesgcm"}}), "neither compresses nor encrypts"),
        (adapters(*[{"type": "resp", "host": "h"}] * 2), "one remote tier"),
        ("--l2-adapter {type:fs}", "not JSON .* single quotes"),
        ("--l2-adapter", "needs a value"),
        ("--engine-type blend", "only prefixes"),
        ("--p2p-advertise-url h:1", "share through a store"),
    ],
)
def test_a_server_that_cannot_be_had_is_refused(server, line, message):
    with pytest.raises(UserError, match=message):
        server(line)


def test_the_server_that_a_connector_would_start_is_started():
    keys = {"lmcache.mp.server_urls": "tcp://localhost:7", "lmcache.mp.autostart": "true"}
    keys["lmcache.mp.autostart.server_args"] = f"--l1-size-gb 2 --chunk-size 64 {adapters(FS)}"
    assert set_up(keys=keys, environ={}).settings == Settings(
        ram=2 * GIB,
        disk=("/mnt/cache",),
        chunk_size=64,
        autostart=True,
        socket=paths.runtime_socket("port-7"),
    )


@pytest.mark.parametrize("port", ["", "--port 5555"])
@pytest.mark.parametrize("keys", [{}, {"lmcache.mp.port": 5555}])
def test_server_and_engine_meet_at_the_default_port(server, monkeypatch, port, keys):
    def socket_of(keys):
        return autostart.with_socket(set_up(keys=keys, environ={}).settings, "launch").socket

    listening = server(f"--l1-size-gb 1 {port}").socket or paths.runtime_socket()
    monkeypatch.setattr(autostart, "is_served", listening.__eq__)
    assert socket_of(keys) == listening
    assert os.path.basename(socket_of({"ram": "1GB"})).startswith("private-")
    server(port, "serve")  # kvtier's own command is joined only by those that name it
    assert os.path.basename(socket_of({})).startswith("private-")
