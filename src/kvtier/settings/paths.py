"""Paths as people type them, and where sockets go when the user names none."""

import os
import re
import stat
from pathlib import Path
from urllib.parse import unquote

from kvtier.errors import UserError

_URL = re.compile(r"(?P<scheme>[A-Za-z][\w+-]*)://(?P<rest>.*)", re.DOTALL)
_LOCAL_URL = re.compile(r"(?i)(file|unix):(//(localhost)?)?(?=/(?!/))")


def parse_path(text: str) -> str:
    """An absolute path. What looks like a mistake is taken as it stands only if it exists."""
    path = unquoted(text)
    if local := _LOCAL_URL.match(path):
        return parse_path(unquote(path[local.end() :]))
    if url := _URL.match(path):
        if url["scheme"].lower() in ("file", "unix"):
            raise UserError("such a URL needs three slashes, like file:///mnt/kv")
        raise UserError("it must be a path on this machine, not a URL. A shared store is --remote")
    if "\0" in path:
        raise UserError(f"{path!r} is not a path: remove the NUL character")
    try:
        os.fsencode(path)
    except UnicodeError:
        raise UserError(f"this locale cannot spell {path!a}: set LC_ALL=C.UTF-8") from None
    if not path or os.path.lexists(text):
        path = text
    elif re.search(r"(^|/)\$\w|\$\{", path):
        raise UserError(f"{path!r} has a variable that nothing has expanded: write the path out")
    return os.path.abspath(os.path.expanduser(path))


def parse_directory(text: str) -> str:
    path = parse_path(text)
    if re.search(r",|[;:\s]/", path) and not os.path.isdir(path):
        raise UserError(
            f"{text!r} looks like several directories. Repeat --disk, give a list in a file, or "
            "put : between them in KVTIER_DISK. If it is one directory, create it first"
        )
    return path


def unquoted(text: str) -> str:
    """A file of variables may keep its quotes, and its line ends."""
    return re.sub(r"""^(["'])(.*)\1$""", r"\2", text.strip())


def nearest_existing(path: str) -> Path:
    """The server creates the folders that are missing, so this is where it would write."""
    return next(level for level in (Path(path), *Path(path).parents) if os.path.lexists(level))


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
