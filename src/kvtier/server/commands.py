"""What operators ask of a server, by its socket or over HTTP."""

import json
import logging
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from kvtier import protocol
from kvtier.errors import UserError
from kvtier.protocol.keys import TENANT_BYTES
from kvtier.server.clear import clear
from kvtier.server.erase import erase
from kvtier.server.node import Node
from kvtier.server.status import explain, status
from kvtier.settings import change_settings
from kvtier.settings.fields import LIVE_FIELDS

log = logging.getLogger(__name__)


async def run_command(node: Node, command: protocol.Command) -> Any:
    match command.name:
        case "status":
            return status(node)
        case "explain":
            return explain(node, command.argument)
        case "clear":
            return await clear(node, command.argument)
        case "erase":
            return await erase(node, _tenant_id(command.argument))
        case "set":
            return change(node, json_object(command.argument))


def change(node: Node, changes: Mapping[str, Any]) -> dict[str, Any]:
    """All of the changes, or none. Gives the settings that can change, as they then are."""
    node.change(change_settings(node.settings, changes))
    shown = {name: value for name, value in status(node).settings.items() if name in LIVE_FIELDS}
    if changes:
        log.info("Changed the settings, until the next restart: %s", json.dumps(shown))
    return shown


def json_object(text: str | bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (ValueError, RecursionError, msgspec.DecodeError):  # its text may show a salt
        raise UserError('The body must be a JSON object, like {"name": "value"}') from None


def _tenant_id(text: str) -> bytes:
    if not re.fullmatch(f"[0-9a-f]{{{2 * TENANT_BYTES}}}", text):
        raise UserError("That is not a tenant's id")
    return bytes.fromhex(text)
