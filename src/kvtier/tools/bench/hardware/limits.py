"""What the hardware does without kvtier."""

import ctypes
import json
import math
import mmap
import os
import statistics
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from kvtier.protocol.mapping import create_memfd, map_pool, populate
from kvtier.tools.harness.stand_in import aligned_bytes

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
    data = os.urandom(max(file_bytes, _FIO_BLOCK_BYTES))
    with TemporaryDirectory(dir=directory) as folder:
        for number in range(math.ceil(_FIO_BYTES / len(data))):
            Path(folder, str(number)).write_bytes(data)
        sample = fio(Path(folder))
        return statistics.median(sample() for _ in range(3)) if sample else None


def memcpy(size: int) -> Sample:
    """Bytes per second of one call of memcpy, between aligned and resident buffers."""
    source, target = aligned_bytes(2, size // mmap.PAGESIZE * mmap.PAGESIZE)

    def sample() -> float:
        began = time.perf_counter()
        ctypes.memmove(target.ctypes.data, source.ctypes.data, source.size)
        return float(source.size / (time.perf_counter() - began))

    return sample


def fio(folder: Path) -> Sample | None:
    """Bytes per second of direct reads of the files under a folder, each read once."""
    files = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
    for file in files:
        with open(folder / file, "rb") as written:
            os.fsync(written)
    command = ["fio", "--readonly", "--rw=read", "--direct=1", f"--bs={_FIO_BLOCK_BYTES}"]
    command += ["--thread", "--file_service_type=sequential", "--group_reporting"]
    for job in range(min(_FIO_THREADS, len(files))):
        command += [f"--name={job}", "--filename=" + ":".join(map(str, files[job::_FIO_THREADS]))]

    def sample() -> float:
        run = [*command, "--output-format=json"]
        report = subprocess.run(run, cwd=folder, capture_output=True, text=True, check=True).stdout
        return float(json.loads(report[report.index("{") :])["jobs"][0]["read"]["bw_bytes"])

    try:
        sample()
    except (FileNotFoundError, subprocess.CalledProcessError):
        return None
    return sample


def touch_seconds(size: int) -> float:
    """The time that all cores take to fault this much shared memory in."""
    cores = len(os.sched_getaffinity(0))
    share = size // cores // mmap.PAGESIZE * mmap.PAGESIZE
    with open(create_memfd("kvtier-touch", size), "wb") as file:
        mapping, address = map_pool(file.fileno(), size)
    with mapping, ThreadPoolExecutor(cores) as threads:
        began = time.perf_counter()
        list(threads.map(lambda core: populate(address + core * share, share), range(cores)))
        return time.perf_counter() - began
