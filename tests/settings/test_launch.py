"""An engine's command as it was for another cache, behind `kvtier run`."""

import json
import shlex

import pytest
import typer.main

from kvtier.cli import app, run
from kvtier.errors import UserError
from kvtier.settings import Settings
from kvtier.settings.paths import runtime_socket
from kvtier.tools.doctor import understood
from kvtier.tools.launch import plan_launch
from kvtier.tools.vllm_command import connectors_in, settings_in

GIB = 2**30
NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}


def config(name, **keys):
    whole = {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": keys}
    return f"--kv-transfer-config {shlex.quote(json.dumps(whole))}"


def launch(line, flags=None, start="vllm serve m"):
    return plan_launch(flags or {}, shlex.split(f"{start} {line}"))


@pytest.mark.parametrize(
    ("line", "connectors"),
    [
        ("--kv-offloading-size 32 -tp 4", []),
        ("--kv_offloading_size=16.0 --kv-offloading-backend native -dp 2", []),
        (f"--kv-offloading-size 32 {config('OffloadingConnector', block_size=64)}", []),
        (f"--kv-offloading-size 32 {config('NixlConnector')}", ["NixlConnector"]),
        (
            f"--kv-offloading-size 32 {config('MultiConnector', connectors=[NIXL])}",
            ["NixlConnector"],
        ),
        (config("KVTierConnector", cpu_bytes_to_use=32.0 * GIB), []),
        (config("KVTierConnector", cpu_bytes_to_use_per_rank=4 * GIB) + " -tp 8", []),
        ("""--kv-transfer-config '{"kv_connector_extra_config": {"cpu_bytes_to_use": 32G}}'""", []),
        (config("KVTierConnector", cpu_bytes_to_use_per_rank=32 * GIB, cpu_bytes_to_use=GIB), []),
        ("--kv-transfer-config.kv_connector_extra_config.cpu_bytes_to_use 32G", []),
    ],
)
def test_vllms_offloading_becomes_the_pool_and_other_connectors_stay(line, connectors):
    planned = launch(line)
    assert planned.set_up.settings == Settings(ram=32 * GIB)
    assert connectors_in(planned.arguments) == [*connectors, "KVTierConnector"]
    assert "offloading" not in str(planned.arguments).lower()
    assert settings_in(planned.arguments) == {}


def test_a_size_in_vllms_file_is_taken_and_switched_off(tmp_path):
    (path := tmp_path / "vllm.yaml").write_text("kv_offloading_size: 4\ndata-parallel-size: 2")
    planned = launch(f"--config {path}")
    assert planned.set_up.settings.ram == 8 * GIB
    assert planned.arguments[-4:-2] == ["--kv-offloading-size", "None"]


def test_lmcache_as_vllms_back_end_means_its_server():
    planned = launch("--kv-offloading-size 4 --kv-offloading-backend lmcache")
    assert planned.set_up.settings == Settings(ram=4 * GIB, socket=runtime_socket("port-5555"))


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (
            {
                "spec_name": "TieringOffloadingSpec",
                "eviction_policy": "arc",
                "secondary_tiers": [
                    {"type": "fs", "root_dir": "/a", "n_read_threads": 32},
                    {
                        "type": "obj",
                        "prefix": "kv",
                        "store_config": {"bucket": "b", "endpoint_override": "h:9000"},
                    },
                ],
            },
            {"disk": ("/a",), "remote": "s3://b/kv?endpoint=http://h:9000"},
        ),
        ({"kv_offload_backend": "cpu", "disk_path": "/a", "disk_capacity_bytes": GIB}, {}),
        ({"spec_name": "FSOffloadingSpec", "root_dir": "/a"}, {"disk": ("/a",)}),
        (
            {"disk_path": "/a", "disk_capacity_bytes": GIB, "use_page_cache": True},
            {"disk": ("/a",), "disk_size": 2 * GIB, "disk_direct": False},
        ),
    ],
)
def test_vllms_lower_tiers(keys, expected):
    planned = launch(config("KVTierConnector", **keys) + " -tp 2")
    assert planned.set_up.settings == Settings(**expected)


def test_a_tier_that_kvtier_lacks_is_refused():
    with pytest.raises(UserError, match=r"'p2p' tier of the key secondary_tiers .* a store"):
        launch(config("KVTierConnector", secondary_tiers=[{"type": "p2p"}]))


def test_our_flag_wins_over_vllms_and_both_are_named():
    found = launch("--kv-offloading-size 32", {"ram": "1GB"}).set_up
    assert found.settings.ram == 10**9
    assert found.notes[-1] == "ram is set twice: --ram wins over --kv-offloading-size"


@pytest.mark.parametrize(
    ("line", "ranks"),
    [
        ("vllm serve m", 1),
        ("vllm serve m --tensor-parallel-size 4 -pp=2", 8),
        ("vllm serve m -tp 2 -dp 4", 8),
        ("vllm serve m -tp 2 -dp 4 --data-parallel-size-local 2", 4),
        ("vllm serve m -tp 2 -dp 4 --data-parallel-rank 0", 2),
        ("vllm serve m -tp 8 -pp 2 --nnodes 2", 8),
        ("srun -n 4 vllm serve m -tp 2", 2),
        ("sglang serve m --tp 4 --dp-size 2", 8),
    ],
)
def test_a_size_for_each_rank_counts_those_on_this_node(monkeypatch, line, ranks):
    monkeypatch.setenv("LMCACHE_MAX_LOCAL_CPU_SIZE", "1")
    planned = launch(line, start="")
    assert planned.set_up.settings.ram == ranks * GIB
    assert "LMCACHE_MAX_LOCAL_CPU_SIZE" not in planned.environ


@pytest.mark.parametrize(
    ("name", "variable"),
    [
        ("LMCacheConnectorV1Dynamic", "LMCACHE_MAX_LOCAL_CPU_SIZE"),
        ("DynamoConnector", "DYN_KVBM_CPU_CACHE_GB"),
    ],
)
def test_a_cache_that_stays_beside_kvtier_keeps_its_variables(monkeypatch, name, variable):
    monkeypatch.setenv(variable, "1")
    planned = launch(config(name))
    assert connectors_in(planned.arguments) == [name, "KVTierConnector"]
    assert planned.set_up.settings == Settings() and variable in planned.environ
    assert "name KVTierConnector instead" in planned.set_up.notes[0]


@pytest.mark.parametrize(
    "line",
    [
        "-tp 2 --kv-offloading-size 0.3",
        config("MultiConnector", connectors=[NIXL]) + " --kv-offloading-size 3",
        config("KVTierConnector", root_dir="/my kv", use_page_cache=True, weights_id="w"),
    ],
)
def test_the_native_command_gives_the_same(monkeypatch, line):
    monkeypatch.setenv("LMCACHE_REMOTE_URL", "s3://kv.h:1")
    monkeypatch.setenv("KVTIER_RAM_QUOTA", "1GB:unsalted=2GB")
    before = launch(line, {"timeout": "1500ms"})
    native = list(understood.lines(before.set_up, before))[-1].removeprefix("same  ")
    monkeypatch.delenv("LMCACHE_REMOTE_URL")
    monkeypatch.delenv("KVTIER_RAM_QUOTA")
    planned = []

    def plan(*arguments):
        planned.append(plan_launch(*arguments))
        raise UserError("far enough")

    monkeypatch.setattr(run, "locate", str)
    monkeypatch.setattr(run, "plan_launch", plan)
    with pytest.raises(UserError, match="far enough"):
        typer.main.get_command(app).main(shlex.split(native)[1:], standalone_mode=False)
    assert (planned[0].set_up.settings, planned[0].set_up.notes) == (before.set_up.settings, [])
    assert connectors_in(planned[0].arguments) == connectors_in(before.arguments)


def test_what_was_understood_has_each_source_and_no_secret(monkeypatch):
    monkeypatch.setenv("LMCACHE_REMOTE_URL", "redis://u:sesame@h:1?password=sesame")
    monkeypatch.setenv("LMCACHE_API_KEY", "sesame")
    planned = launch("--kv-offloading-size 2 --api-key sesame")
    assert list(understood.lines(planned.set_up, planned)) == [
        "set   ram = 2GiB, from --kv-offloading-size",
        "set   disk = none, by default",
        "set   remote = 'redis://USER:PASSWORD@h:1?password=SECRET', from LMCACHE_REMOTE_URL",
        "set   http_token = TOKEN, from LMCACHE_API_KEY",
        "note  --kv-offloading-size is 2GiB for each engine: with 1 on this node, that makes 2GiB",
        "same  kvtier run --ram 2GiB --remote 'redis://USER:PASSWORD@h:1?password=SECRET' "
        "--http-token TOKEN -- vllm serve m --api-key '(set)'",
    ]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("name", ["LMCACHE_CONFIG_FILE", "DYN_KVBM_CPU_CACHE_GB", "KVTIER_DISK"])
def test_a_setting_inside_the_command_is_not_passed_over_in_silence(engine, name):
    (note,) = launch("", start=f"env CUDA_VISIBLE_DEVICES=0 {name}=1 {engine} serve m").set_up.notes
    assert note == f"{name} is set inside the command, so no server sees it: set it before `kvtier`"


def test_a_cache_beside_ours_may_have_its_variables_inside_the_command():
    planned = launch(config("LMCacheConnectorV1"), start="env LMCACHE_CHUNK_SIZE=1 vllm serve m")
    (note,) = planned.set_up.notes
    assert "runs beside kvtier" in note


def test_lmcaches_server_is_not_taken_for_an_engine():
    with pytest.raises(UserError, match="straight after `kvtier server`"):
        launch("--l1-size-gb 2", start="/venv/bin/lmcache server")
