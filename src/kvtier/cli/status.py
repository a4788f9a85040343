import json
import time
from typing import Annotated

import typer

from kvtier.cli.locate import Config, Host, Json, Port, Server, Socket
from kvtier.errors import UserError
from kvtier.protocol import Command
from kvtier.protocol.status import Status


def status(
    as_json: Json = False,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second.")] = False,
    socket: Socket = None,
    http_host: Host = None,
    http_port: Port = None,
    config: Config = None,
) -> None:
    """Show tiers, token sources, stalls, engines and sizing."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    from kvtier.cli.view import render

    server = Server(socket, http_host, http_port, config)
    if as_json:
        print(json.dumps(server.ask(Command("status")), indent=None if watch else 2), flush=True)
        while watch:
            time.sleep(1)
            print(json.dumps(server.ask(Command("status"))), flush=True)
        return
    current = server.read(Command("status"), Status)
    if not watch:
        Console().print(render(current))
    else:
        with Live(render(current), auto_refresh=False) as live:
            while True:
                live.refresh()
                time.sleep(1)
                try:
                    earlier, current = current, server.read(Command("status"), Status)
                    live.update(render(current, earlier))
                except UserError as error:
                    live.update(Text(str(error), style="red"))
