import json
from typing import Annotated

import typer

from kvtier.cli.locate import Config, Host, Port, Server, Socket
from kvtier.errors import UserError
from kvtier.protocol import Command

_QUOTA = "SIZE for each tenant, or ID=SIZE for one. Repeat it: the list replaces the earlier one."
Size = Annotated[str | None, typer.Option(metavar="SIZE", help="As for `kvtier serve`.")]
Quotas = Annotated[list[str] | None, typer.Option(metavar="QUOTA", help=_QUOTA)]


def change(
    disk_size: Size = None,
    disk_write_budget: Size = None,
    ram_quota: Quotas = None,
    disk_quota: Quotas = None,
    retain_quota: Quotas = None,
    socket: Socket = None,
    http_host: Host = None,
    http_port: Port = None,
    config: Config = None,
) -> None:
    """Change a running server's limits, until it restarts. `none` lifts one."""
    given = {
        "disk_size": disk_size,
        "disk_write_budget": disk_write_budget,
        "ram_quota": ram_quota,
        "disk_quota": disk_quota,
        "retain_quota": retain_quota,
    }
    changes = {name: value for name, value in given.items() if value is not None}
    if not changes:
        raise UserError("Name a setting to change, like --disk-size 1TB. See `kvtier set --help`")
    server = Server(socket, http_host, http_port, config)
    settings = server.ask(Command("set", json.dumps(changes)))
    for name in given:
        print(f"{name} = {json.dumps(settings.get(name, 'none'))}")
