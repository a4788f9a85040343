"""Where sockets go when the user names none."""

import os
import stat
from pathlib import Path

from kvtier.errors import UserError


def runtime_directory() -> Path:
    """A directory of this user's alone. It ignores TMPDIR so that all processes agree on it."""
    path = Path(f"/tmp/kvtier-{os.geteuid()}")
    try:
        path.mkdir(mode=0o700, exist_ok=True)
        info = path.lstat()
    except OSError as error:
        raise UserError(f"Cannot create {path}: {error.strerror}. Give --socket PATH.") from None
    if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.geteuid() or info.st_mode & 0o077:
        raise UserError(f"{path} is not private to this user: remove it, or give --socket PATH")
    return path


def runtime_socket(name: str = "default") -> str:
    return str(runtime_directory() / f"{name}.sock")
