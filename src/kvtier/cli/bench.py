"""`kvtier bench`. Workloads are imported on use, to keep every other command's start-up short."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from kvtier.bench import options

app = typer.Typer(help="Measure kvtier beside its limits and its peers.", no_args_is_help=True)


def _command(function: Callable[..., None]) -> Callable[..., None]:
    """Register a command in which each field of a dataclass parameter is a flag."""
    parameters = inspect.signature(function).parameters
    groups: dict[str, Any] = {
        name: p.annotation for name, p in parameters.items() if is_dataclass(p.annotation)
    }

    @functools.wraps(function)
    def call(**flags: Any) -> None:
        for name, group in groups.items():
            flags[name] = group(**{field.name: flags.pop(field.name) for field in fields(group)})
        function(**flags)

    flat = [p for group in groups.values() for p in inspect.signature(group).parameters.values()]
    flat += [p for name, p in parameters.items() if name not in groups]
    call.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    call.__annotations__ = {p.name: p.annotation for p in flat}
    return app.command()(call)


@_command
def tiers(
    workload: options.Tiers,
    setup: options.TiersSetup,
    remote: Annotated[str | None, typer.Option(help="Also measure this remote tier.")] = None,
) -> None:
    """Each tier's speed, and a real model's time to first token, against the hardware's limits."""
    from kvtier.bench.workloads.tiers import run

    run(workload, setup, remote)


@_command
def multi_round(
    workload: options.MultiRound, setup: options.PacedSetup, target: options.Target
) -> None:
    """Time to first token of users who return to long conversations."""
    from kvtier.bench.workloads.multi_round import run

    run(workload, setup, target)


@_command
def backlog(workload: options.Backlog, setup: options.PacedSetup, target: options.Target) -> None:
    """Time to answer a queue of requests whose prefixes are on disk."""
    from kvtier.bench.workloads.backlog import run

    run(workload, setup, target)


@_command
def no_reuse(workload: options.NoReuse, setup: options.PacedSetup) -> None:
    """Throughput when no prompt repeats, against an engine without a connector."""
    from kvtier.bench.workloads.no_reuse import run

    run(workload, setup)


@_command
def slow_disk(workload: options.SlowDisk, setup: options.PacedSetup) -> None:
    """Latency when the disk is slower than prefill, against an engine without a connector."""
    from kvtier.bench.workloads.slow_disk import run

    run(workload, setup)


@_command
def pd(workload: options.Pd, setup: options.PdSetup) -> None:
    """Prefill and decode on separate engines, against NixlConnector."""
    from kvtier.bench.workloads.pd import run

    run(workload, setup)


@_command
def soak(workload: options.Soak, setup: options.SoakSetup) -> None:
    """Verify every loaded byte while servers and engines are killed and files damaged."""
    from kvtier.bench.soak.run import run

    run(workload, setup)


@app.command()
def compare(
    old: Annotated[Path, typer.Argument(help="The earlier results.json, or its folder.")],
    new: Annotated[Path, typer.Argument(help="The later one.")],
    tolerance: Annotated[
        float, typer.Option(min=0, help="The share by which any figure may worsen.")
    ] = 0.1,
) -> None:
    """Exit with status 1 if NEW is slower than OLD beyond the noise, or fails more requests."""
    from kvtier.bench.compare import compare as changes_between
    from kvtier.bench.results import load

    changes = changes_between(load(old), load(new), tolerance)
    for change in changes:
        typer.echo(f"{'WORSE' if change.worse else 'ok':5}  {change.text}")
    if any(change.worse for change in changes):
        raise typer.Exit(1)
