"""The values of a namespace's fields."""

import hashlib
import json
import os

_LONGEST_READABLE = 120


def new_epoch() -> str:
    """A value that no other engine has, for KV that must not be shared."""
    return os.urandom(16).hex()


def readable(value: object) -> str:
    if isinstance(value, dict | list | tuple):
        text = json.dumps(value, sort_keys=True, default=str)
    else:
        text = str(value)
    if len(text) <= _LONGEST_READABLE and text.isprintable():
        return text
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]
