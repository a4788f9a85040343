"""What the hardware does without kvtier."""

import ctypes
import json
import math
import mmap
import os
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from kvtier.bench.stand_in import aligned_bytes
from kvtier.mapping import map_pool, populate

Sample = Callable[[], float]

_MEMCPY_BYTES = 600_000_000  # far more than a CPU's caches hold
_FIO_BYTES = 1 << 30
_FIO_BLOCK_BYTES = 4 << 20
_FIO_THREADS = 8


def memcpy_speed() -> float:
    sample = memcpy(_MEMCPY_BYTES)
    return statistics.median(sample() for _ in range(7))


def fio_speed(directory: Path, file_bytes: int) -> float | None:
    """None without fio, or where the file system refuses O_DIRECT."""
    with fio(directory, file_bytes, _FIO_BYTES) as sample:
        return statistics.median(sample() for _ in range(3)) if sample else None


def memcpy(size: int) -> Sample:
    """Bytes per second of one call of memcpy, between aligned and resident buffers."""
    source, target = aligned_bytes(2, size // mmap.PAGESIZE * mmap.PAGESIZE)

    def sample() -> float:
        began = time.perf_counter()
        ctypes.memmove(target.ctypes.data, source.ctypes.data, source.size)
        return float(source.size / (time.perf_counter() - began))

    return sample


@contextmanager
def fio(directory: Path, file_bytes: int, total_bytes: int) -> Iterator[Sample | None]:
    """Bytes per second of direct reads, from files that fio has written."""
    file_bytes = math.ceil(file_bytes / _FIO_BLOCK_BYTES) * _FIO_BLOCK_BYTES
    files = math.ceil(total_bytes / file_bytes / _FIO_THREADS)
    command = ["fio", "--name=limit", "--direct=1", "--thread", f"--numjobs={_FIO_THREADS}"]
    command += [f"--bs={_FIO_BLOCK_BYTES}", f"--nrfiles={files}", f"--size={files * file_bytes}"]
    command += ["--file_service_type=sequential", "--group_reporting", "--output-format=json"]
    with TemporaryDirectory(dir=directory) as folder:

        def sample() -> float:
            report = subprocess.check_output([*command, "--rw=read"], cwd=folder, text=True)
            return float(json.loads(report[report.index("{") :])["jobs"][0]["read"]["bw_bytes"])

        write = [*command, "--rw=write", "--end_fsync=1"]
        if (
            shutil.which("fio")
            and not subprocess.run(write, cwd=folder, capture_output=True).returncode
        ):
            yield sample
        else:
            yield None


def touch_seconds(size: int) -> float:
    """The time that all cores take to fault this much shared memory in."""
    cores = len(os.sched_getaffinity(0))
    share = size // cores // mmap.PAGESIZE * mmap.PAGESIZE
    with open(os.memfd_create("kvtier-touch"), "wb") as file:
        file.truncate(size)
        mapping, address = map_pool(file.fileno(), size)
    with mapping, ThreadPoolExecutor(cores) as threads:
        began = time.perf_counter()
        list(threads.map(lambda core: populate(address + core * share, share), range(cores)))
        return time.perf_counter() - began
