"""Each measurement at a tiny size. Speeds are not asserted."""

import subprocess
import sys
from pathlib import Path

import pytest

from kvtier.errors import UserError
from kvtier.tools.bench.hardware import directory, limits, remote, rig, server, speeds
from tests.support.needs import program
from tests.support.stores import Cluster, Mooncake, Valkey


def assert_measured(figures, count):
    assert len({figure.name for figure in figures}) == count
    assert all(figure.value > 0 and figure.limit > 0 for figure in figures)


def test_copies():
    assert_measured(speeds.copies(16, chunks=2, repeats=2), 2)


def test_disk(tmp_path):
    speed, memory = speeds.disk(tmp_path, chunks=3, repeats=1)
    assert speed.value > 0 and 10e6 < memory.value < memory.limit
    assert not list(tmp_path.iterdir())


def test_fio_is_optional(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "_FIO_BYTES", 1 << 23)
    monkeypatch.setenv("PATH", str(Path(program("fio")).parent))
    assert limits.fio_speed(tmp_path, 1000) > 0
    monkeypatch.setenv("PATH", str(tmp_path))
    assert limits.fio_speed(tmp_path, 1000) is None


def test_the_server(tmp_path):
    figures = server.start(1 << 24, 1) + server.recovery(tmp_path, 500, 1) + server.index(5000, 3)
    assert_measured(figures, 4)


@pytest.mark.parametrize("kind", [Valkey, Cluster])
def test_the_remote_keeps_what_it_had_and_no_more(tmp_path, monkeypatch, kind):
    with kind(tmp_path) as store:
        store.put(theirs := "kvtier:v1:" + "0" * 48, b"x")
        monkeypatch.setenv("PATH", str(tmp_path))  # without valkey-benchmark
        assert_measured(remote.reads(store.url, chunks=2, repeats=1), 1)
        assert store.names() == [theirs]
    with pytest.raises(UserError, match="Cannot reach"):
        remote.reads(store.url)


def test_mooncake(tmp_path):
    """In a process of its own, as its client never stops."""
    script = "import os, sys; from kvtier.tools.bench.hardware import remote as r; "
    script += "f, _ = r.reads(sys.argv[1], 2, 1); os._exit(not f.value > 0 < f.limit)"
    with Mooncake(tmp_path) as store, store.network.entered():
        subprocess.run([sys.executable, "-c", script, store.url], check=True, timeout=120)
        assert not store.names()


def test_a_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(directory, "_PROMPT_CHUNKS", 2)
    (speed,) = directory.reads(str(tmp_path), chunks=3, repeats=1)
    (largest,) = directory.size(str(tmp_path), chunks=8, fills=2)
    assert speed.value > 0 and largest.value > 50 and not list(tmp_path.iterdir())


def test_an_outage():
    assert_measured(remote.outage("s3://bucket", repeats=3), 1)


def test_a_transfer_that_falls_short_gives_no_figure():
    with pytest.raises(UserError, match="3 chunks and not 4"):
        rig.timed(lambda: 3, 4)
