import os
import signal
import subprocess
import sys
from functools import partial
from importlib import metadata

import pytest

from kvtier.backends.disk import Disk
from kvtier.backends.memory import Memory
from kvtier.errors import UserError
from kvtier.settings import Settings
from kvtier.tools.doctor import gpus, host, round_trip, tiers
from kvtier.tools.harness.server import scratch_server
from kvtier.tools.harness.stand_in import StandIn, hashes_of
from tests.support.stores import Valkey

BARE = """
import sys
sys.modules.update(torch=None, vllm=None, numba=None)
from kvtier.cli import main
main()
"""


def doctor(*flags, env=None):
    """Without vLLM and what comes with it."""
    command = [sys.executable, "-c", BARE, "doctor", *map(str, flags)]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}))
    assert not result.stderr
    return result.returncode, result.stdout


def levels(findings):
    findings = list(findings)
    assert all(finding.advice for finding in findings if finding.level != "ok")
    return [finding.level for finding in findings]


@pytest.fixture(autouse=True)
def little_and_never_slow(monkeypatch):
    monkeypatch.setattr(tiers, "_DISK_CHUNKS", 2)
    monkeypatch.setattr(tiers, "_SLOW", 0)


def test_it_passes_beside_a_running_server_and_leaves_its_data_alone(tmp_path):
    def state():
        files = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
        return files, server.status()["tiers"]

    with scratch_server(1 << 20, "--disk", str(tmp_path)) as server:
        with StandIn(server.socket) as engine:
            assert engine.store(hashes_of("kept", 4)) == 4
        server.clear("ram")
        before = state()
        code, output = doctor("--socket", server.socket, env={"KVTIER_DISK": str(tmp_path)})
        assert state() == before
    assert code == 0, output
    for text in (
        "answers at",
        "O_DIRECT",
        "exact between RAM",
        "exact between disk",
        "the CPU, plain: exact",
    ):
        assert text in output


def test_every_failure_is_reported_with_advice(tmp_path):
    (file := tmp_path / "file").touch()
    with Valkey(tmp_path, "right") as store:
        flags = ["--ram", "900TB", "--socket", file, "--disk", file / "disk", "--group", "no such"]
        code, output = doctor(*flags, "--remote", store.url.replace("right", "s3cr3t"))
    failed = [line.split()[1] for line in output.splitlines() if line.startswith("FAIL")]
    assert (code, failed) == (1, ["memory", "socket", "socket", "disk", "remote", "round"])
    for advice in ("Lower --ram", "Give --socket", "--group", "Give --disk", "credentials"):
        assert advice in output
    assert "s3cr3t" not in output


def test_the_round_trip_notices_a_wrong_byte(monkeypatch):
    def spoiled(self, read=round_trip.HostKv.read):
        read(self)[3, 5, 7] ^= 1
        return read(self)

    monkeypatch.setattr(round_trip.HostKv, "read", spoiled)
    monkeypatch.setattr(gpus, "count", lambda: 0)
    findings = list(round_trip.check(Settings()))
    assert levels(findings) == ["FAIL", "FAIL"]
    assert all("wrong bytes" in finding.text for finding in findings)


def test_the_round_trip_takes_the_path_that_is_set(monkeypatch):
    monkeypatch.setattr(gpus, "count", lambda: 0)
    (finding,) = round_trip.check(Settings(copy_path="kernel"))
    assert finding.level == "FAIL" and "the CPU has no kernel path" in finding.text


@pytest.mark.parametrize(
    ("file", "visible", "level"),
    [
        ("nvidia3", None, "FAIL"),
        ("kfd", None, "FAIL"),
        ("nvidia0", "0", "FAIL"),
        ("nvidia0", "", "warn"),
        ("null", None, "ok"),
    ],
)
def test_the_cpu_never_passes_for_a_gpu(monkeypatch, tmp_path, file, visible, level):
    (tmp_path / file).touch()
    monkeypatch.setattr(gpus, "_DEVICES", tmp_path)
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    findings = list(gpus.check(Settings()))
    assert levels(findings) == [level] and "none" in findings[0].text


def test_a_frozen_server_and_a_failing_tier_are_failures(monkeypatch, tmp_path):
    with scratch_server(1 << 20, "--remote", Valkey(tmp_path).url) as server:  # never started
        settings = Settings(socket=str(server.socket))
        with StandIn(server.socket) as engine:
            engine.look_up(hashes_of("any", 1))
        assert levels(host.socket(settings)) == ["ok", "FAIL"]
        monkeypatch.setattr(host, "_STATUS_SECONDS", 1)
        os.kill(server.pid, signal.SIGSTOP)
        with pytest.raises(UserError, match="restart it"):
            list(host.socket(settings))


@pytest.mark.parametrize(("ram", "level"), [(5e9, "ok"), (9.5e9, "warn")])
def test_memory_is_judged_by_the_cgroup(monkeypatch, tmp_path, ram, level):
    monkeypatch.setattr(host.machine, "measure", lambda: Memory(10**10, 10**10, "its cgroup"))
    (finding,) = host.memory(Settings(ram=int(ram), socket=str(tmp_path / "s")))
    assert finding.level == level and "its cgroup has 10 GB" in finding.text


@pytest.mark.parametrize(("mode", "level"), [("advise [never]", "warn"), ("[advise] never", "ok")])
def test_huge_pages(monkeypatch, tmp_path, mode, level):
    (tmp_path / "mode").write_text(mode)
    monkeypatch.setattr(host, "_HUGE_PAGES", tmp_path / "mode")
    assert levels(host.huge_pages(Settings())) == [level]


@pytest.mark.parametrize(
    ("installed", "expected"),
    [
        ({"vllm": "0.9.2"}, {"vLLM": "FAIL"}),
        ({"vllm": "0.32.0+cpu"}, {"vLLM": "ok"}),
        ({"vllm": "1.0", "sglang": "1.0.1"}, {"vLLM": "warn", "SGLang": "ok"}),
        ({"sglang": "0.5.23"}, {"SGLang": "FAIL"}),
        ({}, {"engine": "warn"}),
    ],
)
def test_engines_versions(monkeypatch, tmp_path, installed, expected):
    for name, version in installed.items():
        (folder := tmp_path / f"{name}-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    monkeypatch.setattr(metadata, "distributions", partial(metadata.distributions, path=[tmp_path]))
    assert {name: levels(check(Settings()))[0] for name, check in host.engines()} == expected


def test_disk_warnings_and_nothing_left_behind(monkeypatch, tmp_path):
    def advice(**changes):
        directory = str(tmp_path / "not/yet")
        findings = tiers.disk(directory, Settings(disk=(directory,), **changes))
        return " ".join(finding.advice for finding in findings)

    assert "--disk-direct" in advice(disk_direct=False)
    assert "--disk-size" in advice(disk_size=10**18)
    assert "--disk-size" not in advice(disk_size=10**6)
    monkeypatch.setattr(Disk, "write", lambda *_: None)
    with pytest.raises(UserError, match="did not return what was written"):
        advice()
    assert not list(tmp_path.iterdir())


def test_valkey_should_evict_and_be_fast(monkeypatch, tmp_path):
    with Valkey(tmp_path) as store:
        settings = Settings(remote=store.url)
        assert levels(tiers.remote(settings)) == ["ok", "warn"]
        store.clients[0].config_set("maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
        assert levels(tiers.remote(settings)) == ["ok"]
        monkeypatch.setattr(tiers, "_SLOW", 1e15)
        assert levels(tiers.remote(settings)) == ["warn"]
        assert not store.names()


def test_it_opens_with_the_set_up_that_it_understood(tmp_path):
    theirs = ["--l1-size-gb", "0.0625", "--max-workers", "4", "--socket", tmp_path / "s"]
    code, output = doctor(*theirs, env={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
    understood, findings = (part.splitlines() for part in output.split("\n\n"))
    assert (code, understood[0]) == (0, "set   ram = 64MiB, from --l1-size-gb")
    assert understood[-2].startswith("note  '--max-workers' has no effect")
    assert understood[-1] == f"same  kvtier server --ram 64MiB --socket {tmp_path}/s"
    assert any(line.startswith("warn  allocator   vLLM takes no connector") for line in findings)


@pytest.mark.parametrize(
    ("command", "expected"),
    [("vllm serve m", ["FAIL"]), ("vllm serve m --enable-sleep-mode", []), ("sglang serve m", [])],
)
def test_an_allocator_with_which_vllm_takes_no_connector(monkeypatch, command, expected):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:8,expandable_segments:True")
    assert levels(host.allocator(command.split(), Settings())) == expected
