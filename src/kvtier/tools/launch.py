"""What `kvtier run` makes of its flags and an engine's command."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kvtier.engine.autostart import with_default_server
from kvtier.errors import UserError
from kvtier.settings import SetUp, set_up
from kvtier.settings.foreign import places
from kvtier.tools import sglang_command, vllm_command


class Launch(NamedTuple):
    """What was translated is left out of the engine's command and variables, and so said once."""

    set_up: SetUp
    arguments: list[str]
    environ: dict[str, str]
    native: list[str]  # the command for a `kvtier run` that has every setting as a flag


def plan_launch(flags: Mapping[str, Any], command: Sequence[str]) -> Launch:
    """The connector will go by its keys, so the server that is started for it must too."""
    if [os.path.basename(word) for word in command[:2]] == ["lmcache", "server"]:
        raise UserError(
            "kvtier takes the place of `lmcache server`: put its flags straight after "
            "`kvtier server`, or after `kvtier doctor` to check them"
        )
    if sglang_command.starts_sglang(command):
        arguments = sglang_command.wired(command)
        keys, topology = sglang_command.settings_in(arguments), sglang_command.topology_of(command)
        found = _joining(set_up(flags, keys, topology=topology))
        found.notes.extend(_unseen_variables(command))
        return Launch(found, arguments, places.without_foreign(os.environ), list(command))
    arguments = vllm_command.wired(command)
    keys, topology = vllm_command.settings_in(arguments), vllm_command.topology_of(command)
    others = list(filter(places.is_another_cache, vllm_command.connectors_in(arguments)))
    found = _joining(set_up(flags, keys, places.environ_beside(others, os.environ), topology))
    for name in others:
        found.notes.append(
            f"{name} runs beside kvtier, with tiers of its own. To have kvtier take its place and "
            "its settings, name KVTierConnector instead"
        )
    found.notes.extend(_unseen_variables(command, others))
    ours = {key: value for key, value in keys.items() if not places.is_foreign_key(key, value)}
    environ = dict(os.environ) if others else places.without_foreign(os.environ)
    native = vllm_command.unwired(arguments)
    return Launch(found, vllm_command.with_settings(arguments, ours), environ, native)


def _unseen_variables(command: Sequence[str], others: Sequence[str] = ()) -> Iterator[str]:
    """Those that the command sets for itself, as with `env`."""
    inside = {word.partition("=")[0]: "" for word in command if re.match(r"\w+=", word)}
    for name in places.environ_beside(others, inside):
        if name.startswith("KVTIER_") or name not in places.without_foreign(inside):
            yield f"{name} is set inside the command, so no server sees it: set it before `kvtier`"


def _joining(found: SetUp) -> SetUp:
    settings = with_default_server(found.settings)
    if settings != found.settings:
        found.origins["socket"] = "the `kvtier server` that is running"
    return found._replace(settings=settings)
