"""The command line: one file per command."""

import logging
import sys
from typing import Annotated

import typer

from kvtier import __version__
from kvtier.cli import bench, clear, doctor, explain, run, serve, simulate, status
from kvtier.cli.flags import SettingsCommand
from kvtier.cli.set import change
from kvtier.errors import UserError
from kvtier.protocol.limits import shortage

_BEFORE_A_COMMAND = {"allow_interspersed_args": False}

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command(cls=SettingsCommand)(serve.serve)
app.command(cls=SettingsCommand, hidden=True)(serve.server)
app.command(cls=SettingsCommand, context_settings=_BEFORE_A_COMMAND)(run.run)
app.command()(status.status)
app.command()(clear.clear)
app.command("set")(change)
app.command()(explain.explain)
app.command(cls=SettingsCommand, context_settings=_BEFORE_A_COMMAND)(doctor.doctor)
app.command(**simulate.COMMAND_OPTIONS)(simulate.simulate)
app.add_typer(bench.app, name="bench")


@app.callback(invoke_without_command=True)
def kvtier(version: Annotated[bool, typer.Option("--version", help="Show it.")] = False) -> None:
    """A tiered KV cache for vLLM and SGLang."""
    if version:
        print(__version__)
        raise typer.Exit


def main() -> None:
    logging.basicConfig(format="kvtier: %(message)s")
    # Its lines are for an engine's log. Commands report the same faults as findings or errors.
    logging.getLogger("kvtier.engine").setLevel(logging.CRITICAL)
    try:
        app(prog_name="kvtier")
    except UserError as error:
        print(f"kvtier: {error}", file=sys.stderr)
        sys.exit(2)
    except Exception as error:
        message = shortage(error)
        if message is None:
            raise
        print(f"kvtier: {message}", file=sys.stderr)
        sys.exit(2)
