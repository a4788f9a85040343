from typing import Annotated

import typer

from kvtier.cli.locate import Config, Host, Port, Server, Socket
from kvtier.errors import UserError
from kvtier.protocol import Command


def clear(
    tier: Annotated[
        list[str] | None,
        typer.Option(help="ram, disk, remote or all. Default: this node's RAM and disk."),
    ] = None,
    socket: Socket = None,
    http_host: Host = None,
    http_port: Port = None,
    config: Config = None,
) -> None:
    """Empty a tier. Clearing RAM leaves what disk holds."""
    choice, *others = {name.lower() for name in tier or [""]}
    if others:
        raise UserError("Name one tier. Without --tier, RAM and disk are cleared")
    result = Server(socket, http_host, http_port, config).ask(Command("clear", choice))
    print("Cleared:", ", ".join(result["cleared"]))
