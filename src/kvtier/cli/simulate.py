"""kvtier simulate"""

import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from kvtier.errors import UserError
from kvtier.settings.sizes import parse_size
from kvtier.tools.simulate.times import TIME_UNIT_HELP, TimeUnit

if TYPE_CHECKING:
    from kvtier.tools.simulate.fleet.run import Fleet
    from kvtier.tools.simulate.trace import Request

_LIST_FLAGS = ("--capacity-tokens", "--ram", "--remote-size")
_QUANTITY = re.compile(r"[0-9.,_]*[0-9] ?[A-Za-z]{0,3}")
_MOST_NODES = _MOST_COPIES = 1000


class _ListFlagsCommand(TyperCommand):
    """Reads `--ram A B` as `--ram A --ram B`, which is the only form that typer knows."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spelled_out: list[str] = []
        flag = None
        for arg in args:
            if flag and spelled_out[-1] == flag:
                pass  # the flag's first value
            elif flag and _QUANTITY.fullmatch(arg) and not os.path.isfile(arg):
                spelled_out.append(flag)
            else:
                flag = name if (name := arg.partition("=")[0]) in _LIST_FLAGS else None
            spelled_out.append(arg)
        return super().parse_args(ctx, spelled_out)


COMMAND_OPTIONS: dict[str, Any] = {"cls": _ListFlagsCommand}


def simulate(
    trace: Annotated[
        Path, typer.Argument(help="A Mooncake-format trace, as `kvtier serve --record` writes.")
    ],
    capacity_tokens: Annotated[
        list[int] | None, typer.Option(metavar="N...", help="Cache sizes to try, in tokens.")
    ] = None,
    ram: Annotated[
        list[str] | None, typer.Option(metavar="SIZE...", help="RAM sizes to try, like 50GB.")
    ] = None,
    disk_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="A disk behind RAM, like 500GB.")
    ] = None,
    model_config: Annotated[
        Path | None, typer.Option(help="The model's config.json, which turns sizes into tokens.")
    ] = None,
    policy: Annotated[
        str | None, typer.Option(metavar="NAME", help="Run only this: reuse, lru, belady or vllm.")
    ] = None,
    nodes: Annotated[
        int | None, typer.Option(metavar="N", help="Replay on a fleet: N nodes of these sizes.")
    ] = None,
    routing: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Route only so: round-robin, session or kv-aware."),
    ] = None,
    remote_size: Annotated[
        list[str] | None,
        typer.Option(metavar="SIZE...", help="Sizes to try for the fleet's shared store."),
    ] = None,
    copies: Annotated[
        int | None, typer.Option(metavar="N", help="Give the fleet N times the trace's traffic.")
    ] = None,
    time_unit: Annotated[
        TimeUnit | None, typer.Option(case_sensitive=False, help=TIME_UNIT_HELP)
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also plot to a .png, .svg or .pdf file.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Replay a trace, and show the hit rate of each eviction policy, or of a fleet."""
    import msgspec
    from rich.console import Console

    from kvtier.tools.simulate import report
    from kvtier.tools.simulate.compare import POLICY_NAMES, compare
    from kvtier.tools.simulate.fleet.run import Fleet
    from kvtier.tools.simulate.model import kv_bytes_per_token
    from kvtier.tools.simulate.trace import read_trace

    if policy is not None and policy not in POLICY_NAMES:
        raise UserError(f"there is no policy {policy!r}: choose from {', '.join(POLICY_NAMES)}")
    token_bytes = kv_bytes_per_token(model_config) if model_config else None
    capacities = [*(capacity_tokens or ()), *(_tokens(size, token_bytes) for size in ram or ())]
    if not capacities:
        raise UserError("no size to try: give --capacity-tokens, or --ram with --model-config")
    if min(capacities) < 0:
        raise UserError(f"a capacity cannot be {min(capacities)} tokens: give 0 or more")
    disk = _tokens(disk_size, token_bytes) if disk_size else 0
    if disk_size and not disk:
        print(f"--disk-size {disk_size} holds no token, so there is no disk", file=sys.stderr)
    capacities = list(dict.fromkeys(capacities))
    if nodes is not None:
        if plot:
            raise UserError("--plot draws one node's policies: leave out --plot or --nodes")
        fleet = Fleet(
            _count("--nodes", nodes, _MOST_NODES),
            _routings(routing),
            capacities,
            disk,
            _remote_sizes(remote_size or [], token_bytes),
            _fleet_policy(policy),
            token_bytes or 1,
        )
        copies = 1 if copies is None else _count("--copies", copies, _MOST_COPIES)
        _simulate_fleet(read_trace(trace, time_unit), fleet, copies, token_bytes, as_json)
        return
    of_a_fleet = {"--routing": routing, "--remote-size": remote_size, "--copies": copies}
    for flag, value in of_a_fleet.items():
        if value not in (None, []):
            raise UserError(f"{flag} is for a fleet: add --nodes, like --nodes 4")
    if plot:
        report.check_can_plot(plot)

    policies = [policy] if policy else POLICY_NAMES
    results = compare(read_trace(trace, time_unit), policies, capacities, disk)
    if as_json:
        print(msgspec.json.encode({"results": results}).decode())
    else:
        console = Console()
        console.print(report.table(results, token_bytes, console.width))
    if plot:
        report.plot(results, plot)


def _simulate_fleet(
    requests: "list[Request]", fleet: "Fleet", copies: int, token_bytes: int | None, as_json: bool
) -> None:
    import msgspec
    from rich.console import Console

    from kvtier.tools.simulate.fleet.cautions import cautions
    from kvtier.tools.simulate.fleet.report import tables
    from kvtier.tools.simulate.fleet.run import run
    from kvtier.tools.simulate.fleet.traffic import Traffic

    traffic = Traffic(requests, copies, fleet.smallest_tier)
    report = run(fleet, traffic)
    if as_json:
        print(msgspec.json.encode(report).decode())
    else:
        Console(highlight=False).print(tables(report, token_bytes))
    for caution in cautions(fleet, traffic):
        print(f"kvtier: {caution}", file=sys.stderr)


def _count(flag: str, count: int, most: int) -> int:
    if not 1 <= count <= most:
        raise UserError(f"{flag} cannot be {count}: give 1 to {most}")
    return count


def _routings(names: list[str] | None) -> list[str]:
    from kvtier.tools.simulate.fleet.routing import ROUTERS

    rules = []
    for name in names or ROUTERS:
        rule = name.strip().lower().replace("_", "-")
        if rule not in ROUTERS:
            raise UserError(f"there is no routing {name!r}: choose from {', '.join(ROUTERS)}")
        rules.append(rule)
    return list(dict.fromkeys(rules))


def _remote_sizes(sizes: list[str], token_bytes: int | None) -> list[int]:
    for size in sizes:
        if not _tokens(size, token_bytes):
            raise UserError(
                f"--remote-size {size} holds no token: give more, or leave it out. "
                "A fleet with no store is always shown"
            )
    return list(dict.fromkeys(_tokens(size, token_bytes) for size in sizes))


def _fleet_policy(policy: str | None) -> str:
    from kvtier.core.eviction import POLICIES

    if policy is not None and policy not in POLICIES:
        raise UserError(
            f"{policy} is a baseline for one node: with --nodes, choose from {', '.join(POLICIES)}"
        )
    return policy or "reuse"


def _tokens(size: str, token_bytes: int | None) -> int:
    if token_bytes is None:
        raise UserError(f"the tokens in {size} depend on the model: add --model-config config.json")
    return parse_size(size) // token_bytes
