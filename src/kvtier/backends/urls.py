"""The options in a remote URL."""

from collections.abc import Collection
from urllib.parse import parse_qsl, urlsplit

from kvtier.errors import UserError
from kvtier.settings import suggest


def url_options(url: str, known: Collection[str]) -> dict[str, str]:
    query = urlsplit(url).query
    for option, _ in parse_qsl(query, keep_blank_values=True):
        if option not in known:
            nearest = suggest(option, known)
            raise UserError(f"Unknown option {option!r} in the remote URL: is it {nearest!r}?")
    return dict(parse_qsl(query))
