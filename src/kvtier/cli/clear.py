import json
import sys
from typing import Annotated

import typer

from kvtier.cli.locate import Config, Host, Port, Server, Socket
from kvtier.errors import UserError
from kvtier.protocol import Command
from kvtier.settings.sizes import format_size

_MOST_SALT_BYTES = 1 << 16


def clear(
    tier: Annotated[
        list[str] | None,
        typer.Option(help="ram, disk, remote or all. Default: this node's RAM and disk."),
    ] = None,
    tenant: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SALT",
            help="Erase only this cache_salt, from every tier. With -, it is read from the input.",
        ),
    ] = None,
    socket: Socket = None,
    http_host: Host = None,
    http_port: Port = None,
    config: Config = None,
) -> None:
    """Empty a tier, or erase one tenant. Clearing RAM leaves what disk holds."""
    choice, *others = {name.lower() for name in tier or [""]}
    if others:
        raise UserError("Name one tier. Without --tier, RAM and disk are cleared")
    server = Server(socket, http_host, http_port, config)
    if tenant is None:
        print("Cleared:", ", ".join(server.ask(Command("clear", choice))["cleared"]))
        return
    if choice not in ("", "all"):
        raise UserError("A tenant is erased from every tier: leave --tier out")
    result = server.ask(Command("erase", json.dumps({"tenant": _salt(tenant)})))
    found = {name: format_size(size) for name, size in result["freed_bytes"].items() if size}
    if result["remote_chunks"]:
        found["remote"] = f"{result['remote_chunks']:,} chunks"
    if found:
        amounts = ", ".join(f"{amount} from {tier}" for tier, amount in found.items())
        print(f"Erased the tenant {result['tenant']}: {amounts}")
    else:
        print(f"Nothing of the tenant {result['tenant']} is left in:", ", ".join(result["cleared"]))
        print("None was listed before, either. If you expected some, check the salt: it is no id.")


def _salt(given: list[str]) -> str:
    salts = given
    if given == ["-"]:
        text = sys.stdin.buffer.read(_MOST_SALT_BYTES).decode("utf-8-sig", "replace")
        salts = [line for line in text.splitlines() if line.strip()]
    if len(set(salts)) != 1 or not salts[0]:
        raise UserError("Name one tenant, by its cache_salt")
    if not salts[0].isprintable() or "\ufffd" in salts[0] or salts[0] != salts[0].strip():
        raise UserError(
            "The salt has a space at one end, or a character that does not print. Remove it, "
            'or if it belongs there, POST {"tenant": "SALT"} to /clear'
        )
    return salts[0]
