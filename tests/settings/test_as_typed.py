"""Values as people type them."""

import os
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvtier.errors import UserError
from kvtier.settings import Settings, change_settings, load_settings, shares
from kvtier.settings.cgroups import Limit
from kvtier.settings.sizes import exact_size, parse_size

GB, GIB = 10**9, 2**30


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("disk", "file:///mnt/cache", ("/mnt/cache",)),
        ("disk", "FILE://localhost/mnt/my%20cache/", ("/mnt/my cache",)),
        ("disk", '"/mnt/cache"\r', ("/mnt/cache",)),
        ("socket", "unix:///run/kv.sock", "/run/kv.sock"),
        ("record", "file:/tmp/trace", "/tmp/trace"),
        ("timeout", "5s", 5),
        ("timeout", "250 ms", 0.25),
        ("timeout", "1e1", 10),
        ("remote_ttl", "24h", 86_400),
        ("start_timeout", "10min", 600),
        ("disk_write_budget", "2TB/day", 2000 * GB),
        ("disk_write_budget", "1 GB per hour", 24 * GB),
        ("disk_write_budget", "14GB/7d", 2 * GB),
        ("disk_bandwidth", "2GB/s", 2 * GB),
        ("disk_bandwidth", "2000MBps", 2 * GB),
        ("disk_bandwidth", "120GB/min", 2 * GB),
        ("disk_direct", "No", False),
        ("write_back", " OFF", False),
        ("http_port", "7000\r", 7000),
    ],
)
def test_a_value_is_read_as_a_key_and_as_a_variable(name, text, value):
    disk = {"KVTIER_DISK": "/a"}
    assert getattr(load_settings({name: text}, disk), name) == value
    assert getattr(load_settings({}, disk | {f"KVTIER_{name.upper()}": text}), name) == value


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("disk", "/mnt/a,/mnt/b", "several directories. Repeat --disk"),
        ("disk", "/mnt/a:/mnt/b", "several directories"),
        ("disk", "/mnt/a /mnt/b", "several directories"),
        ("disk", "file://mnt/cache", "three slashes"),
        ("disk", "s3://bucket", "A shared store is --remote"),
        ("disk", "$SCRATCH/kv", "nothing has expanded"),
        ("socket", "tcp://localhost:5555", "not a URL"),
        ("disk_bandwidth", "10Gbps", "b may mean bits"),
        ("disk_bandwidth", "10gbps", "b may mean bits"),
        ("disk", "/mnt/$USER/kv", "nothing has expanded"),
        ("disk_bandwidth", "2GB/", "not a time"),
        ("disk_bandwidth", "2GB/0s", "not a rate"),
        ("disk_write_budget", "2TB/month", "not a time"),
        ("ram", "2GB/s", "not a size"),
        ("ram", "0%", "above 0"),
        ("ram", "140%", "up to 100"),
        ("remote_size", "50%", "a percentage is for"),
        ("disk_direct", "maybe", "neither true nor false"),
    ],
)
def test_an_unclear_value_is_named(name, text, message):
    with pytest.raises(UserError, match=rf"Bad {name} \(the key {name}\): .*{message}"):
        load_settings({name: text}, {})


def test_a_directory_with_a_comma_is_taken_if_it_exists(tmp_path):
    (folder := tmp_path / "a,b").mkdir()
    assert load_settings({"disk": str(folder)}, {}).disk == (str(folder),)


def test_a_url_is_read_even_beside_a_folder_named_like_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.makedirs("file:/mnt/cache")
    variables = {"KVTIER_DISK": "file:///mnt/cache:file:///mnt/b"}
    assert load_settings({}, variables).disk == ("/mnt/cache", "/mnt/b")


def test_a_percentage_of_ram_is_of_the_containers_limit(monkeypatch):
    monkeypatch.setattr(shares, "cgroup_limits", lambda: [Limit(1 << 60, 0), Limit(GIB, GIB)])
    assert load_settings({"ram": "25 %"}, {}).ram == GIB // 4


def test_a_percentage_of_disk_counts_each_file_system_once(tmp_path):
    half = pytest.approx(shutil.disk_usage(tmp_path).total / 2, abs=1 << 20)
    disks = {"disk": [str(tmp_path / "a"), str(tmp_path / "b/c")]}
    assert load_settings(disks, {"KVTIER_DISK_SIZE": "50%"}).disk_size == half
    assert change_settings(load_settings(disks, {}), {"disk_size": "50%"}).disk_size == half


@pytest.mark.parametrize("service", ["KVTIER", "KVTIER_HTTP", "LMCACHE_MP", "DYN_KVBM_METRICS"])
def test_the_variables_of_a_kubernetes_service_are_passed_over(service, caplog):
    links = {"PORT": "tcp://10.0.0.1:80", "PORT_80_TCP_PROTO": "tcp", "SERVICE_HOST": "10.0.0.1"}
    assert load_settings({}, {f"{service}_{k}": v for k, v in links.items()}) == Settings()
    assert not caplog.text


def test_a_setting_that_a_file_has_in_two_spellings_is_refused(tmp_path):
    (path := tmp_path / "kvtier.toml").write_text("chunk-size = 32\nchunk_size = 64")
    with pytest.raises(UserError, match=r"chunk-size in .* is given again as chunk_size"):
        load_settings({"config": path}, {})


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.integers(1, 10**6), st.sampled_from([1, 1000, 1024, GB, GIB]))
def test_an_exact_size_reads_back(number, unit):
    assert parse_size(exact_size(number * unit)) == number * unit
