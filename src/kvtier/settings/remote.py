"""The remote URL, and the settings that go with some of its schemes."""

import os
from urllib.parse import unquote, urlsplit

from kvtier.errors import UserError
from kvtier.settings.fields import Settings

_SERVERS = ("mooncake", "valkey", "valkeys", "redis", "rediss", "s3")
_LEAST_LENT_BYTES = 16 << 20


def remote_scheme(url: str | None) -> str:
    return (url or "").partition(":")[0].strip().lower()


def remote_directory(url: str) -> str:
    """The directory that a file:// URL names. Nothing here may touch it: it could hang."""
    path = url.strip().partition(":")[2]
    for start in ("//localhost/", "///"):
        if path.lower().startswith(start):
            path = path[len(start) - 1 :]
            break
    if path.startswith("//") or not path.startswith("/"):
        raise UserError(
            "A file:// remote needs an absolute path, and so three slashes: file:///mnt/kv. "
            "Mount the file system first"
        )
    if "?" in path or "#" in path or "\0" in unquote(path):
        raise UserError(
            "A file:// remote has no options: give its size with --remote-size. "
            "In a path, write ? as %3F and # as %23"
        )
    return os.path.normpath(unquote(path))


def check_remote(settings: Settings) -> None:
    url, scheme = settings.remote or "", remote_scheme(settings.remote)
    if scheme == "file":
        remote_directory(url)
        if not settings.remote_size:
            raise UserError(
                "A file:// remote would grow for ever: set --remote-size or KVTIER_REMOTE_SIZE"
            )
    elif url.startswith("/"):
        raise UserError("For a shared directory, write the remote as a URL, like file:///mnt/kv")
    elif url and not _names_a_server(url):
        raise UserError(
            "remote must look like mooncake://HOST:PORT, file:///DIRECTORY, valkey://HOST:PORT, "
            "valkeys://HOST:PORT (TLS), redis://HOST:PORT or s3://BUCKET/PREFIX, with special "
            "characters in a password percent-encoded"
        )
    if settings.remote_size and scheme != "file":
        raise UserError(
            "remote_size is for a file:// remote: name one with --remote, or leave it out. "
            "To lend RAM to Mooncake, use --remote-lend"
        )
    if settings.remote_lend and scheme != "mooncake":
        raise UserError(
            "remote_lend is for a mooncake:// remote: name one with --remote, or leave it out"
        )
    if settings.remote_lend and settings.remote_lend < _LEAST_LENT_BYTES:
        raise UserError("remote_lend is too small to be of use: lend at least 16MiB")


def _names_a_server(url: str) -> bool:
    try:
        parts = urlsplit(url)
        stray_password = "@" in parts.path + parts.query + parts.fragment
        located = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return parts.scheme in _SERVERS and located and not stray_password
