import json
import logging
import os
import signal
import uuid
from typing import Annotated, Any

import msgspec
import typer

from kvtier.cli.flags import with_settings
from kvtier.engine.autostart import with_socket
from kvtier.engine.embedded import ServerKind, attach, unapplied_limits, waiting_notice
from kvtier.errors import UserError
from kvtier.protocol.client import is_served
from kvtier.settings import Settings, load_settings, to_environment
from kvtier.tools import sglang_command
from kvtier.tools.engine_flags import CONNECTOR_FLAG, config_file_with, locate

log = logging.getLogger(__name__)

_OURS = {"kv_connector": "KVTierConnector", "kv_connector_module_path": "kvtier.vllm"}


@with_settings(without=("autostart",))
def run(
    command: Annotated[
        list[str], typer.Argument(metavar="-- vllm serve MODEL ... | sglang serve MODEL ...")
    ],
    settings: Settings,
) -> None:
    """Run vLLM or SGLang with the cache. A server that it starts ends with its last engine."""
    program = locate(command[0])
    arguments = wired(command)
    settings = with_connector_keys(settings, arguments)
    settings = with_socket(msgspec.structs.replace(settings, autostart=True), uuid.uuid4().hex)
    attachment = attach(settings)
    attachment.keep_across_exec()  # the connectors attach only once the model has loaded
    if attachment.kind is ServerKind.STANDALONE:
        settings = msgspec.structs.replace(settings, autostart=False)
        assert settings.socket is not None
        if not is_served(settings.socket):
            log.warning("%s", waiting_notice(settings.socket))
    for notice in unapplied_limits(settings):
        log.warning("%s", notice)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        # Becoming the engine leaves signals and the exit code exactly as they would be without us.
        # Settings travel as variables because engines log their arguments.
        os.execve(program, arguments, os.environ | to_environment(settings))
    except OSError as error:
        raise UserError(f"Cannot run {program!r}: {error.strerror}") from None


def wired(command: list[str]) -> list[str]:
    """The command with our connector in it, beside any that it had."""
    if sglang_command.starts_sglang(command):
        return sglang_command.wired(command)
    rest, config = _take_config(command)
    if config.get("kv_connector") in (None, _OURS["kv_connector"]):
        config = {"kv_role": "kv_both"} | config | _OURS
    else:
        if config["kv_connector"] != "MultiConnector":
            shared = {key: config.pop(key) for key in ("engine_id",) if key in config}
            config = shared | {
                "kv_connector": "MultiConnector",
                "kv_role": config.get("kv_role", "kv_both"),
                "kv_connector_extra_config": {"connectors": [config]},
            }
        try:
            children = config["kv_connector_extra_config"]["connectors"]
            if all(child["kv_connector"] != _OURS["kv_connector"] for child in children):
                children.append(_OURS | {"kv_role": "kv_both"})
        except (KeyError, TypeError, AttributeError):
            raise UserError(
                "MultiConnector needs a list of connectors in kv_connector_extra_config.connectors"
            ) from None
    return [*rest, CONNECTOR_FLAG, json.dumps(config | {"kv_load_failure_policy": "recompute"})]


def with_connector_keys(settings: Settings, arguments: list[str]) -> Settings:
    """The settings, overridden by the connector's keys in a command from `wired`."""
    if sglang_command.starts_sglang(arguments):
        keys = sglang_command.settings_in(arguments)
    else:
        keys = _our_keys(json.loads(arguments[-1]))
    return load_settings(keys, to_environment(settings))


def _our_keys(config: dict[str, Any]) -> dict[str, Any]:
    """The connector will go by these, so the server that is started for it must too."""
    if config["kv_connector"] != _OURS["kv_connector"]:
        children = config["kv_connector_extra_config"]["connectors"]
        config = next(child for child in children if child["kv_connector"] == _OURS["kv_connector"])
    keys = config.get("kv_connector_extra_config", {})
    if not isinstance(keys, dict):
        raise UserError('kv_connector_extra_config must be a JSON object, like {"ram": "50GB"}')
    return keys


def _take_config(command: list[str]) -> tuple[list[str], dict[str, Any]]:
    """Takes the flag out in each spelling that vLLM accepts, `--flag.key value` included."""
    rest: list[str] = []
    config: dict[str, Any] = {}
    words = iter(command)
    for word in words:
        name, equals, value = word.partition("=")
        flag, *keys = name.split(".")
        if flag.replace("_", "-") != CONNECTOR_FLAG:
            rest.append(word)
            continue
        value = value if equals else next(words, "")
        try:
            parsed = json.loads(value)
        except ValueError:
            parsed = value
        for key in reversed(keys):
            parsed = {key: parsed}
        if not isinstance(parsed, dict):
            raise UserError(f"{CONNECTOR_FLAG} must be a JSON object in quotes, not {value[:80]!r}")
        config = _merged(config, parsed)
    # Our flag would silently replace a connector that is named in vLLM's YAML file.
    if path := config_file_with(rest, CONNECTOR_FLAG):
        raise UserError(f"Move kv-transfer-config from {path!r} to the command line")
    return rest, config


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: _merged(old.get(key), value) for key, value in new.items()}
