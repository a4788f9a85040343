from typing import Annotated

import typer

from kvtier.cli.locate import Config, Host, Port, Server, Socket
from kvtier.protocol import Command


def clear(
    tier: Annotated[
        str, typer.Option(help="ram, disk, remote or all. Default: this node's RAM and disk.")
    ] = "",
    socket: Socket = None,
    http_host: Host = None,
    http_port: Port = None,
    config: Config = None,
) -> None:
    """Empty a tier. Clearing RAM leaves what disk holds."""
    result = Server(socket, http_host, http_port, config).ask(Command("clear", tier.lower()))
    print("Cleared:", ", ".join(result["cleared"]))
