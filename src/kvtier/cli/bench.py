"""`kvtier bench`. Workloads are imported on use, to keep every other command's start-up short."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from kvtier.cli.groups import group_of, with_groups
from kvtier.errors import UserError
from kvtier.printable import printable
from kvtier.tools.bench import options
from kvtier.tools.bench.own.command import Command, parse, starts_engine

app = typer.Typer(
    help="Measure kvtier beside its limits and its peers. "
    "For your own model: kvtier bench multi-round -- vllm serve MODEL",
    no_args_is_help=True,
)

_OWN_HELP = (
    "With `-- vllm serve MODEL ...` or `-- sglang serve MODEL ...` at the end, that command runs "
    "with no cache, with kvtier and with its peers. Sizes that you leave out then come from the "
    "engine and this machine, not from the defaults above."
)
_PACED_ONLY = "sets the paced engine, not yours"
_OTHER_SERVER = "is for a server that already runs; the engine's own flags go after --"
_NOT_WITH_A_COMMAND = {
    "prefill_speed": _PACED_ONLY,
    "bytes_per_token": _PACED_ONLY,
    "shape": _PACED_ONLY,
    "engine": "follows from the command",
    "base_url": _OTHER_SERVER,
    "model": _OTHER_SERVER,
    "api_key": _OTHER_SERVER,
}
_TAKES_NO_COMMAND = {
    "pd": "it needs two engines at once, and one command describes one",
    "fleet": "it needs several engines at once, and one command describes one",
    "soak": "it checks KV that only the paced engine writes",
    "node": "it measures the server alone, with stand-ins for engines",
}


class _Escaping(TyperCommand):
    """An error may quote a server's answer or an engine's log."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except UserError as error:
            raise UserError(printable(str(error))) from None


class _Workload(_Escaping):
    """Keeps what follows `--` apart: an engine has a --model and an --api-key too."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        if end < len(args) or starts_engine(args):
            if reason := _TAKES_NO_COMMAND.get(str(self.name)):
                raise UserError(f"{self.name} takes no command: {reason}. Try multi-round")
            if starts_engine(args[:end]):
                raise UserError(f"put -- before the command: {self.name} -- vllm serve MODEL")
            ctx.meta["words"] = args[end + 1 :]
        return super().parse_args(ctx, args[:end])


def _own_command(context: typer.Context) -> Command | None:
    if "words" not in context.meta:
        return None
    sources = {name: context.get_parameter_source(name) for name in context.params}
    given = frozenset(n for n, source in sources.items() if source and source.name == "COMMANDLINE")
    for name, reason in _NOT_WITH_A_COMMAND.items():
        if name in given:
            raise UserError(f"leave out --{name.replace('_', '-')} with a command: it {reason}")
    return parse(context.meta["words"], given)


def _command(function: Callable[..., None]) -> Callable[..., None]:
    """Register a command in which each field of a dataclass parameter is a flag.

    A parameter named `command` gets what follows `--`.
    """
    if "command" not in inspect.signature(function).parameters:
        return app.command(cls=_Workload)(with_groups(function))
    call = with_groups(function, command=group_of(_own_command))
    usage = "[OPTIONS] [-- vllm serve MODEL ...]"
    return app.command(cls=_Workload, options_metavar=usage, epilog=_OWN_HELP)(call)


@_command
def tiers(
    workload: options.Tiers,
    setup: options.TiersSetup,
    command: Command | None,
    remote: Annotated[str | None, typer.Option(help="Also measure this remote tier.")] = None,
) -> None:
    """Each tier's speed, and a real model's time to first token, against the hardware's limits."""
    from kvtier.tools.bench.workloads.tiers import run, run_own

    if command:
        run_own(workload, setup, remote, command)
    else:
        run(workload, setup, remote)


@_command
def multi_round(
    workload: options.MultiRound,
    setup: options.PacedSetup,
    target: options.Target,
    command: Command | None,
) -> None:
    """Time to first token of users who return to long conversations."""
    from kvtier.tools.bench.workloads.multi_round import run, run_own

    if command:
        run_own(workload, setup, command)
    else:
        run(workload, setup, target)


@_command
def fleet(workload: options.MultiRound, fleet: options.Fleet, setup: options.FleetSetup) -> None:
    """multi-round on several nodes behind round robin, with and without a shared store."""
    from kvtier.tools.bench.workloads.fleet import run

    run(workload, fleet, setup)


@_command
def replay(
    trace: Annotated[Path, typer.Argument(help="A trace, as `kvtier simulate` reads it.")],
    workload: options.Replay,
    setup: options.PacedSetup,
    target: options.Target,
    command: Command | None,
) -> None:
    """Time to first token of a recorded trace's requests, sent with its timing."""
    from kvtier.tools.bench.replay.run import run, run_own

    if command:
        run_own(trace, workload, setup, command)
    else:
        run(trace, workload, setup, target)


@_command
def backlog(
    workload: options.Backlog,
    setup: options.PacedSetup,
    target: options.Target,
    command: Command | None,
) -> None:
    """Time to answer a queue of requests whose prefixes are on disk."""
    from kvtier.tools.bench.workloads.backlog import run, run_own

    if command:
        run_own(workload, setup, command)
    else:
        run(workload, setup, target)


@_command
def fan_out(workload: options.FanOut, setup: options.PacedSetup, command: Command | None) -> None:
    """Time to first token of samples and subagents that branch from one cached prefix."""
    from kvtier.tools.bench.workloads.fan_out import run, run_own

    if command:
        run_own(workload, setup, command)
    else:
        run(workload, setup)


@_command
def no_reuse(workload: options.NoReuse, setup: options.PacedSetup, command: Command | None) -> None:
    """Throughput when no prompt repeats, against an engine without a connector."""
    from kvtier.tools.bench.workloads.no_reuse import run, run_own

    if command:
        run_own(workload, setup, command)
    else:
        run(workload, setup)


@_command
def slow_disk(
    workload: options.SlowDisk, setup: options.PacedSetup, command: Command | None
) -> None:
    """Latency when the disk is slower than prefill, against an engine without a connector."""
    from kvtier.tools.bench.workloads.slow_disk import run, run_own

    if command:
        run_own(workload, setup, command)
    else:
        run(workload, setup)


@_command
def pd(workload: options.Pd, setup: options.PdSetup) -> None:
    """Prefill and decode on separate engines, against NixlConnector."""
    from kvtier.tools.bench.workloads.pd import run

    if setup.engine is not options.EngineName.VLLM:
        raise UserError("pd runs on vLLM only: SGLang hands KV over by its own means")
    run(workload, setup)


@_command
def soak(workload: options.Soak, setup: options.SoakSetup, remote: options.Remote) -> None:
    """Verify every loaded byte while servers and engines are killed and files damaged.

    Without --remote, the remote tier is a directory in --disk-dir.
    """
    from kvtier.tools.bench.soak.run import run

    run(workload, setup, remote)


@_command
def node(
    workload: options.Node,
    output: options.Output = None,
    disk_dir: options.DiskDir = options.Setup.disk_dir,
) -> None:
    """The server at a large node's size, through a recovery, a disk's loss and a clear."""
    from kvtier.tools.bench.node.run import run

    run(workload, options.Setup(output=output, disk_dir=disk_dir))


@app.command(cls=_Escaping)
def compare(
    old: Annotated[Path, typer.Argument(help="The earlier results.json, or its folder.")],
    new: Annotated[Path, typer.Argument(help="The later one.")],
    tolerance: Annotated[
        float, typer.Option(min=0, help="The share by which any figure may worsen.")
    ] = 0.1,
) -> None:
    """Exit with status 1 if NEW is slower than OLD beyond the noise, or fails more requests."""
    from kvtier.tools.bench.compare import compare as changes_between
    from kvtier.tools.bench.results import load

    changes = changes_between(load(old), load(new), tolerance)
    for change in changes:
        typer.echo(f"{'WORSE' if change.worse else 'ok':5}  {printable(change.text)}")
    if any(change.worse for change in changes):
        raise typer.Exit(1)
