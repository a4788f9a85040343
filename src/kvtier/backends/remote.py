"""Picks the backend for a remote URL. Its client is an optional dependency."""

from collections.abc import Collection
from urllib.parse import parse_qsl, urlsplit

from kvtier.backends.base import RemoteBackend
from kvtier.errors import UserError
from kvtier.settings import suggest

_PACKAGES = {"s3": "obstore botocore", "valkey": "valkey"}


def open_remote(
    url: str, ttl: float, timeout: float, max_age: float | None = None
) -> RemoteBackend:
    """Does not connect, so a remote that is down at start is only an outage."""
    extra = "s3" if url.lower().startswith("s3:") else "valkey"
    try:
        if extra == "s3":
            from kvtier.backends.s3 import S3

            return S3(url, timeout, max_age)
        from kvtier.backends.valkey import Valkey

        return Valkey(url, ttl, timeout, max_age)
    except ModuleNotFoundError:
        raise UserError(
            f"This remote needs the extra kvtier[{extra}]. Run `pip install '.[{extra}]'` in "
            f"kvtier's source folder, or `pip install {_PACKAGES[extra]}`."
        ) from None


def url_options(url: str, known: Collection[str]) -> dict[str, str]:
    options = dict(parse_qsl(urlsplit(url).query))
    for option in options.keys() - known:
        nearest = suggest(option, known)
        raise UserError(f"Unknown option {option!r} in the remote URL: is it {nearest!r}?")
    return options
