import json
from typing import Annotated

import typer

from kvtier.cli.locate import Config, Host, Json, Port, Server, Socket
from kvtier.protocol import Command


def explain(
    request_id: Annotated[str, typer.Argument(help="The id that the client saw.")],
    as_json: Json = False,
    socket: Socket = None,
    http_host: Host = None,
    http_port: Port = None,
    config: Config = None,
) -> None:
    """Say where a recent request's tokens came from, when, and why the rest missed."""
    result = Server(socket, http_host, http_port, config).ask(Command("explain", request_id))
    if as_json:
        print(json.dumps(result, indent=2))
        return
    for story in result["engines"]:
        print(f"Engine {story['engine']!r}: {story['prompt_tokens']:,} prompt tokens")
        for source, tokens in story["tokens"].items():
            print(f"  {source:<10}{tokens:>10,}")
        for reason, tokens in story["missed"].items():
            print(f"  {'missed':<10}{tokens:>10,}  {reason}")
        if story["differing_fields"]:
            fields = ", ".join(map(repr, story["differing_fields"]))
            print(f"  This prompt last came in a namespace that differs in {fields}.")
        events = sorted(story["timeline"].items(), key=lambda event: event[1])
        print("  " + ", ".join(f"{name} at {1000 * at:.1f} ms" for name, at in events))
