import json
from typing import Annotated

import typer

from kvtier.cli.locate import Config, Host, Json, Port, Server, Socket
from kvtier.protocol import Command
from kvtier.protocol.status import Explanation


def explain(
    request_id: Annotated[str, typer.Argument(help="The id that the client saw.")],
    as_json: Json = False,
    socket: Socket = None,
    http_host: Host = None,
    http_port: Port = None,
    config: Config = None,
) -> None:
    """Say where a recent request's tokens came from, when, and why the rest missed."""
    server, command = Server(socket, http_host, http_port, config), Command("explain", request_id)
    if as_json:
        print(json.dumps(server.ask(command), indent=2))
        return
    for trace in server.read(command, Explanation).engines:
        print(f"Engine {trace.engine!r}: {trace.prompt_tokens:,} prompt tokens")
        for source, tokens in trace.tokens.items():
            print(f"  {source:<10}{tokens:>10,}")
        for reason, tokens in trace.missed.items():
            print(f"  {'missed':<10}{tokens:>10,}  {reason}")
        if trace.diverges_at is not None:
            print(
                f"  It parts from a stored prompt in the chunk after token {trace.diverges_at:,}."
            )
        if trace.differing_fields:
            fields = ", ".join(map(repr, trace.differing_fields))
            print(f"  This prompt last came in a namespace that differs in {fields}.")
        events = sorted(trace.timeline.items(), key=lambda event: event[1])
        print("  " + ", ".join(f"{name} at {1000 * at:.1f} ms" for name, at in events))
