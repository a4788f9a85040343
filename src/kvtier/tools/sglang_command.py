"""A user's SGLang command line, with our linker in it."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from kvtier.errors import UserError
from kvtier.settings import Topology
from kvtier.sglang import flags
from kvtier.tools.engine_flags import (
    config_file_with,
    count_of,
    flag_of,
    in_config_file,
    place_of,
    values,
)

_LAUNCHERS = (("sglang", "serve"), ("-m", "sglang.launch_server"))


def flags_begin(words: Sequence[str]) -> int | None:
    """Where the engine's own arguments begin, if the command starts SGLang."""
    for at in range(1, len(words)):
        first, second = words[at - 1], words[at]
        if (os.path.basename(first), second) in _LAUNCHERS:
            return at + 1
    return None


def starts_sglang(words: Sequence[str]) -> bool:
    return flags_begin(words) is not None


def launcher_flags(words: Sequence[str]) -> list[str]:
    """As `sglang.launch_server` takes them. `sglang serve` also takes a bare model first."""
    rest = list(words[flags_begin(words) :])
    return ["--model-path", *rest] if rest and not rest[0].startswith("-") else rest


def check(words: Sequence[str]) -> None:
    used = sorted({*map(flag_of, [*words, *in_config_file(words)])})
    refused = flags.REFUSED | flags.of_other_caches(used)
    places = {flag: place for flag in refused if (place := place_of(flag, words))}
    if places:
        first = next(iter(places))
        alike = [f for f in places if (places[f], refused[f]) == (places[first], refused[first])]
        raise flags.refuse(", ".join(alike), refused[first], f" from {places[first]}")
    for flag in (flags.BACKEND_FLAG, flags.CONFIG_FLAG):
        if path := config_file_with(words, flag):  # our flags would override it in silence
            raise UserError(f"Move {flag.removeprefix('--')} from {path!r} to the command line")
    if (backend := values(words, flags.BACKEND_FLAG)) not in (None, ["dynamic"]):
        named = " ".join([flags.BACKEND_FLAG, *(backend or ())])
        raise flags.refuse(named, "SGLang takes one linker, and kvtier is it")


def wired(words: Sequence[str], settings: Mapping[str, Any] | None = None) -> list[str]:
    """Our flags come last, so they count. The last word is the linker's config."""
    check(words)
    config = _config_in(words)
    flags.check_config(config)
    if settings:
        config["linker_extra_config"] = config.get("linker_extra_config", {}) | dict(settings)
    ours = [flags.ENABLE_FLAG, flags.BACKEND_FLAG, "dynamic"]
    return [*with_pages(words), *ours, flags.CONFIG_FLAG, json.dumps(config | flags.CONFIG)]


def with_pages(words: Sequence[str]) -> list[str]:
    """SGLang's default is a page of one token."""
    if place_of(flags.PAGE_FLAG, words):
        return list(words)
    return [*words, flags.PAGE_FLAG, str(flags.PAGE_TOKENS)]


def settings_in(words: Sequence[str]) -> dict[str, Any]:
    return dict(_config_in(words).get("linker_extra_config", {}))


def topology_of(words: Sequence[str]) -> Topology:
    ranks = count_of(words, "--tp-size", "--tensor-parallel-size", "--tp") or 1
    replicas = count_of(words, "--dp-size", "--data-parallel-size", "--dp") or 1
    return Topology(ranks, replicas / (count_of(words, "--nnodes") or 1))


def _config_in(words: Sequence[str]) -> dict[str, Any]:
    given = values(words, flags.CONFIG_FLAG)
    if given is None:
        return {}
    text = given[0] if given else ""
    try:
        config = json.loads(text)
    except ValueError:
        config = None
    if not isinstance(config, dict):
        raise UserError(f"{flags.CONFIG_FLAG} must be a JSON object in quotes, not {text[:80]!r}")
    return config
