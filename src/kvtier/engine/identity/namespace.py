"""The values of a namespace's fields."""

import hashlib
import json
import os

_LONGEST_READABLE = 120
_NOT_THE_MODEL = ("_name_or_path", "transformers_version", "_commit_hash")


def new_epoch() -> str:
    """A value that no other engine has, for KV that must not be shared."""
    return os.urandom(16).hex()


def without_paths(config: object) -> object:
    """A model's config, less what says only where and how it was saved."""
    if not isinstance(config, dict):
        return config
    return {str(k): without_paths(v) for k, v in config.items() if k not in _NOT_THE_MODEL}


def depends_on_max_length(config: object) -> bool:
    """Whether the engine's longest length changes this model's KV: it picks the rotary factors."""
    return "longrope" in json.dumps(config, default=str)


def name_in_memory(checksum: str) -> str:
    """For weights that no files name."""
    return f"in memory, {checksum}"


def readable(value: object) -> str:
    if isinstance(value, dict | list | tuple):
        text = json.dumps(value, sort_keys=True, default=str)
    else:
        text = str(value)
    if len(text) <= _LONGEST_READABLE and text.isprintable():
        return text
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]
