import errno
import mmap
import os
import shutil
import time
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvtier.backends.base import UndeletedError
from kvtier.backends.disk import Disk
from kvtier.backends.record import HEADER_BYTES, header_for, verify
from kvtier.core.tiers.ops import ChunkRef, Outcome
from kvtier.errors import UserError
from kvtier.protocol import keys

# Users' disks hold this format. Never regenerate the folder or change these values.
FORMAT_1 = Path(__file__).with_name("format_1")
FIRST = ChunkRef(bytes.fromhex("9c22b492293807c47b9102ce4c24ff996e6c39ef7e9e5b67"), b"", 100)
SECOND = ChunkRef(bytes.fromhex("59937168d2e201725fd8fb30969c3cad6e6c39ef7e9e5b67"), FIRST.key, 200)


@pytest.fixture
def pool():
    return memoryview(mmap.mmap(-1, 4096))


@pytest.fixture
def disk(tmp_path):
    with closing(Disk(str(shutil.copytree(FORMAT_1, tmp_path / "disk")))) as disk:
        yield disk


def scanned(disk):
    files, cursor = disk.scan(0)
    assert cursor is None
    return {ChunkRef(file.key, file.parent, file.size) for file in files}


def test_keys_of_format_1_never_change():
    salt, part = keys.digest({"model": "m", "dtype": "f"}), keys.shard_id({"shard": 0, "group": 1})
    assert [keys.prefix_hash(salt, block) + part for block in (b"1", b"2")] == [
        FIRST.key,
        SECOND.key,
    ]


def test_files_of_format_1_stay_readable(disk, pool):
    assert scanned(disk) == {FIRST, SECOND}
    for ref in (FIRST, SECOND):
        assert disk.read(ref, pool) is Outcome.OK
        assert pool[: ref.size] == bytes(range(ref.size))


def test_files_with_a_tenant_stay_readable(tmp_path, pool):
    folder = shutil.copytree(FORMAT_1.with_name("format_1_tenant"), tmp_path / "disk")
    with closing(Disk(str(folder))) as disk:
        (file,), _ = disk.scan(0)
        assert file.tenant == keys.tenant_id("salt") == bytes.fromhex("63479ad69a090b25")
        assert disk.read(FIRST._replace(tenant=file.tenant), pool) is Outcome.OK
    assert pool[:100] == bytes(range(100))


def test_under_an_age_limit_each_shard_of_a_position_has_its_own_age(tmp_path, pool):
    refs = [FIRST, FIRST._replace(key=FIRST.key[:-1] + b"x")]
    with closing(Disk(str(tmp_path), exact_ages=True)) as disk:
        disk.write(refs, pool, [time.time() - 1000, time.time() - 9000])
        files, _ = disk.scan(0)
    assert {file.key: file.age // 999 for file in files} == {refs[0].key: 1, refs[1].key: 9}


def test_a_scan_leaves_files_alone_that_are_not_chunks(disk):
    (stranger := Path(disk.path(FIRST)).with_name("notes.txt")).touch()
    (disk.root / "README").touch()
    assert len(scanned(disk)) == 2 and stranger.exists()


@pytest.mark.fault(2)
def test_a_swapped_cut_or_missing_file_is_never_a_hit(disk, pool):
    shutil.copy(disk.path(FIRST), disk.path(other := FIRST._replace(key=FIRST.key[:-1] + b"x")))
    os.truncate(disk.path(SECOND), 4100)
    os.unlink(disk.path(FIRST))
    outcomes = [disk.read(ref, pool) for ref in (other, SECOND, FIRST)]
    assert outcomes == [Outcome.CORRUPT, Outcome.CORRUPT, Outcome.MISSING]


def test_a_file_system_that_refuses_o_direct_is_used_buffered(disk, pool, monkeypatch):
    def refusing(path, flags, mode, real=os.open):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "")
        return real(path, flags, mode)

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", refusing)
        disk.write([ref := ChunkRef(bytes(24), b"", 4096)], pool)
        assert (disk.read(ref, pool), disk.direct) == (Outcome.OK, False)


@pytest.mark.fault(9)
def test_a_short_write_counts_as_a_full_disk_and_leaves_no_file(disk, pool, monkeypatch):
    monkeypatch.setattr(os, "pwritev", lambda *_: 4096)
    with pytest.raises(OSError, match="No space"):
        disk.write([ChunkRef(bytes(24), b"", 4096)], pool)
    assert not list((disk.root / "00").iterdir())


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.binary(min_size=1, max_size=64), st.integers(0, 10**6), st.integers(1, 255))
def test_any_changed_byte_of_header_or_payload_is_noticed(payload, place, change):
    stored = bytearray(header_for(FIRST.key, memoryview(payload)) + payload)

    def intact():
        header, payload = stored[:HEADER_BYTES], memoryview(stored)[HEADER_BYTES:]
        return verify(header, FIRST.key, payload) is Outcome.OK

    assert intact()
    stored[place % len(stored)] ^= change
    assert not intact()


def test_a_folder_that_a_stranger_made_in_a_shared_directory_is_refused(tmp_path, monkeypatch):
    tmp_path.chmod(0o1777)
    (tmp_path / "kvtier").mkdir()
    if os.geteuid() == 0:
        os.chown(tmp_path / "kvtier", 4242, 4242)
    monkeypatch.setattr(os, "geteuid", lambda: 4243)
    with pytest.raises(UserError, match="another user"):
        Disk(str(tmp_path))


@pytest.mark.parametrize("call", ["stat", "listdir"])
def test_a_scan_passes_over_a_bad_inode_but_not_over_a_shortage(disk, monkeypatch, call):
    real = getattr(os, call)

    def failing(path, **options):
        if "/v1/59" in str(path):
            raise OSError(code, os.strerror(code))
        return real(path, **options)

    monkeypatch.setattr(os, call, failing)
    code = errno.EIO
    assert scanned(disk) == {FIRST}
    if call == "listdir":
        code = errno.EMFILE
        with pytest.raises(OSError, match="Too many open files"):
            disk.scan(0)


def test_a_delete_names_only_the_files_that_are_left(disk):
    os.unlink(disk.path(FIRST))
    os.mkdir(disk.path(FIRST))
    with pytest.raises(UndeletedError) as failure:
        disk.delete([FIRST, SECOND])
    assert failure.value.refs == [FIRST] and not os.path.exists(disk.path(SECOND))
