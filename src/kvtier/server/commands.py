"""What operators ask of a server, by its socket or over HTTP."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from kvtier import protocol
from kvtier.errors import UserError
from kvtier.protocol.keys import tenant_id
from kvtier.server.arguments import clear_arguments, json_object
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
            return await clear_or_erase(node, "", command.argument.encode() or b"{}")
        case "set":
            return change(node, json_object(command.argument))


async def clear_or_erase(node: Node, query: str, body: bytes) -> Any:
    tier, salt = clear_arguments(query, body)
    if salt is None:
        return await clear(node, tier)
    if salt == "unsalted":
        raise UserError("Requests without a salt cannot be erased alone: clear all tiers instead")
    if salt.lower() in status(node).tenants.keys() - {"other"}:
        raise UserError("That is a tenant's id, as status shows it. Give its cache_salt")
    return await erase(node, tenant_id(salt))


def change(node: Node, changes: Mapping[str, Any]) -> dict[str, Any]:
    """All of the changes, or none. Gives the settings that can change, as they then are."""
    node.change(change_settings(node.settings, changes))
    shown = {name: value for name, value in status(node).settings.items() if name in LIVE_FIELDS}
    if changes:
        log.info("Changed the settings, until the next restart: %s", json.dumps(shown))
    return shown
