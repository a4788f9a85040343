"""A user's vLLM command line, with our connector in it."""

import json
import os
import re
from collections.abc import Sequence
from typing import Any

from kvtier.errors import UserError
from kvtier.settings import Topology
from kvtier.settings.foreign.places import is_another_cache
from kvtier.settings.given import canonical
from kvtier.settings.sizes import parse_size
from kvtier.tools.engine_flags import (
    CONNECTOR_FLAG,
    config_file_with,
    count_of,
    flag_of,
    in_config_file,
    place_of,
    value_of,
)
from kvtier.vllm import CONNECTOR

Config = dict[str, Any]

_OURS = {"kv_connector": CONNECTOR, "kv_connector_module_path": "kvtier.vllm"}
_KEYS = "kv_connector_extra_config"
_SIZE_FLAG, _BACKEND_FLAG = "--kv-offloading-size", "--kv-offloading-backend"
# vLLM lets JSON have 80g, in powers of 1,000, and 80G, of 1,024. Strings are passed over.
_SUFFIXED = re.compile(r'"(?:\\.|[^"\\])*"|\b(?P<number>[0-9]+(?:\.[0-9]+)?)[kmgtKMGT]\b')


def wired(command: Sequence[str]) -> list[str]:
    """The command with our connector in it, beside any that it had. The last word is the config."""
    offloading = _offloading(command)
    rest, config = _take_config(command)
    named = config.get("kv_connector")
    # With that flag, vLLM would not use the connector that is named either.
    if named in (None, CONNECTOR) or (offloading and is_another_cache(named)):
        config = {"kv_role": "kv_both"} | config | _OURS
    else:
        config = _with_ours(config)
    ours = _ours_in(config)
    if "kv_connector_module_path" in ours:  # it may still be another cache's
        ours |= _OURS
    if offloading:
        ours[_KEYS] = _keys_of(ours) | offloading
    if config_file_with(rest, _SIZE_FLAG):
        rest += [_SIZE_FLAG, "None"]  # or vLLM would offload in our place
    return [*rest, CONNECTOR_FLAG, json.dumps(config | {"kv_load_failure_policy": "recompute"})]


def settings_in(arguments: Sequence[str]) -> dict[str, Any]:
    """Our connector's keys, in a command from `wired`."""
    return _keys_of(_ours_in(json.loads(arguments[-1])))


def with_settings(arguments: Sequence[str], keys: dict[str, Any]) -> list[str]:
    """A command from `wired`, with these as all of our connector's keys."""
    config = json.loads(arguments[-1])
    ours = _ours_in(config)
    ours[_KEYS] = keys
    if not keys:
        del ours[_KEYS]
    return [*arguments[:-1], json.dumps(config)]


def unwired(arguments: Sequence[str]) -> list[str]:
    """The shortest command that `wired` makes the same of, with none of our keys."""
    whole = with_settings(arguments, {})
    is_implied = json.loads(wired(whole[:-2])[-1]) == json.loads(whole[-1])
    return whole[:-2] if is_implied else whole


def connectors_in(arguments: Sequence[str]) -> list[str]:
    return [str(each["kv_connector"]) for each in _connectors(json.loads(arguments[-1]))]


def topology_of(command: Sequence[str]) -> Topology:
    """Ray places ranks by itself, so they all count as this node's."""
    words = command[command.index("serve") :] if "serve" in command else command
    tensor = count_of(words, "--tensor-parallel-size", "--tensor-parallel", "-tp") or 1
    pipeline = count_of(words, "--pipeline-parallel-size", "--pipeline-parallel", "-pp") or 1
    replicas = count_of(words, "--data-parallel-size", "-dp") or 1
    nodes = count_of(words, "--nnodes", "-n") or 1
    if nodes == 1 and value_of(words, "--data-parallel-rank", "-dpn") is not None:
        replicas = 1
    elif nodes == 1:
        replicas = count_of(words, "--data-parallel-size-local", "-dpl") or replicas
    return Topology(tensor * pipeline, replicas / nodes)


def allocator_conflict(command: Sequence[str]) -> str | None:
    """Why vLLM would refuse every connector, if it would."""
    setting = " ".join([os.environ.get("PYTORCH_CUDA_ALLOC_CONF", ""), *command])
    exempting = ("--enable-cumem-allocator", "--enable-sleep-mode")
    if "expandable_segments:True" in setting and not any(place_of(f, command) for f in exempting):
        return "vLLM takes no connector with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
    return None


def _offloading(command: Sequence[str]) -> dict[str, Any]:
    """vLLM's flags for its own cache, as keys for our connector."""
    found = {canonical(flag[2:]): value_of(command, flag) for flag in (_SIZE_FLAG, _BACKEND_FLAG)}
    if found["kv_offloading_size"] in (None, "None"):  # the back end does nothing without it
        return {}
    return {name: value for name, value in found.items() if value is not None}


def _with_ours(config: Config) -> Config:
    if config["kv_connector"] != "MultiConnector":
        shared = {key: config.pop(key) for key in ("engine_id",) if key in config}
        config = shared | {
            "kv_connector": "MultiConnector",
            "kv_role": config.get("kv_role", "kv_both"),
            _KEYS: {"connectors": [config]},
        }
    try:
        if all(child["kv_connector"] != CONNECTOR for child in _connectors(config)):
            _connectors(config).append(_OURS | {"kv_role": "kv_both"})
    except (KeyError, TypeError, AttributeError):
        raise UserError(
            f"MultiConnector needs a list of connectors in {_KEYS}.connectors"
        ) from None
    return config


def _connectors(config: Config) -> list[Config]:
    return [config] if config["kv_connector"] == CONNECTOR else config[_KEYS]["connectors"]


def _ours_in(config: Config) -> Config:
    return next(each for each in _connectors(config) if each["kv_connector"] == CONNECTOR)


def _keys_of(connector: Config) -> dict[str, Any]:
    keys = connector.get(_KEYS, {})
    if not isinstance(keys, dict):
        raise UserError(f'{_KEYS} must be a JSON object, like {{"ram": "50GB"}}')
    return keys


def _take_config(command: Sequence[str]) -> tuple[list[str], Config]:
    """Takes the flags out in each spelling that vLLM accepts, `--flag.key value` included."""
    rest: list[str] = []
    config: Config | None = None
    words = iter(command)
    for word in words:
        flag = flag_of(word)
        if flag not in (CONNECTOR_FLAG, _SIZE_FLAG, _BACKEND_FLAG):
            rest.append(word)
            continue
        name, equals, value = word.partition("=")
        value = value if equals else next(words, "")
        if flag == CONNECTOR_FLAG:
            config = _merged(config, _parsed(value, name.split(".")[1:]))
    in_file = _config_in_file(rest)
    return rest, in_file if config is None else config  # as in vLLM, the two are not merged


def _config_in_file(command: Sequence[str]) -> Config:
    given = {k: v for k, v in in_config_file(command).items() if flag_of(k) == CONNECTOR_FLAG}
    if given.keys() - {CONNECTOR_FLAG}:  # vLLM would put these after our flag, in its place
        path = config_file_with(command, CONNECTOR_FLAG)
        raise UserError(f"In {path!r}, write kv-transfer-config as one mapping, without dots")
    value = given.get(CONNECTOR_FLAG, {})
    return _parsed(value if isinstance(value, str) else json.dumps(value, default=str), [])


def _parsed(text: str, keys: list[str]) -> Config:
    try:
        parsed = json.loads(text if keys else _SUFFIXED.sub(_expanded, text))
    except ValueError as error:
        if not keys:  # the text is not shown, as it may have a password
            raise UserError(f"{CONNECTOR_FLAG} must be a JSON object in quotes: {error}") from None
        parsed = text
    for key in reversed(keys):
        parsed = {key: parsed}
    if not isinstance(parsed, dict):
        raise UserError(f"{CONNECTOR_FLAG} must be a JSON object in quotes")
    return parsed


def _expanded(match: re.Match[str]) -> str:
    if not match["number"]:
        return match[0]
    return str(parse_size(match[0] + ("iB" if match[0].isupper() else "b")))


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: _merged(old.get(key), value) for key, value in new.items()}
