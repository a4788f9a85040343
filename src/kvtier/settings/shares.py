"""Sizes that are given as a percentage. It is of the whole, so that a restart gives the same."""

import os
import re
import shutil
from collections.abc import Sequence

from kvtier.errors import UserError
from kvtier.settings.cgroups import cgroup_limits
from kvtier.settings.paths import nearest_existing

_PERCENTAGE = re.compile(r"\s*([0-9]{1,3}(?:\.[0-9]{0,6})?)\s*%\s*")
_MEBIBYTE = 1 << 20


def parse_share(name: str, text: str, disks: Sequence[str]) -> int:
    """Bytes of the setting, in whole MiB."""
    match = _PERCENTAGE.fullmatch(text)
    if match is None or not 0 < float(match[1]) <= 100:
        raise UserError(f"{text[:40]!r} is not a percentage above 0 and up to 100, like 40%")
    if name in ("ram", "remote_lend"):
        whole = _memory()
    elif name == "disk_size" and disks:
        whole = _file_systems(disks)
    else:
        raise UserError("a percentage is for ram, remote_lend, or the disk_size of a disk")
    return int(whole * float(match[1]) / 100) // _MEBIBYTE * _MEBIBYTE


def _memory() -> int:
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([machine, *(limit.size for limit in cgroup_limits())])


def _file_systems(directories: Sequence[str]) -> int:
    try:
        by_device = {path.stat().st_dev: path for path in map(nearest_existing, directories)}
        return sum(shutil.disk_usage(path).total for path in by_device.values())
    except OSError as error:
        raise UserError(f"cannot measure {error.filename}: {error.strerror}") from None
