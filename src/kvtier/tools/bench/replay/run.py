"""The command: reads and checks a trace, fits the engines to it, and says what they are sent."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import msgspec
from xxhash import xxh3_64_hexdigest

from kvtier.backends import memory
from kvtier.errors import UserError
from kvtier.settings.sizes import format_size
from kvtier.tools.bench.comparison import ALL_SYSTEMS, Comparison
from kvtier.tools.bench.facts import Pace, Shape
from kvtier.tools.bench.options import ModelShape, PacedSetup, Replay, Target
from kvtier.tools.bench.own import sizing
from kvtier.tools.bench.own.command import Command
from kvtier.tools.bench.own.comparison import OwnComparison
from kvtier.tools.bench.paced import BLOCK_TOKENS
from kvtier.tools.bench.replay.measure import measure
from kvtier.tools.bench.replay.plan import Plan
from kvtier.tools.bench.systems import floor_bytes, paced_engines
from kvtier.tools.simulate.trace import Request, read_trace

_SHORTEST_CONTEXT = 256  # leaves room for the request that warms an engine up


def run(path: Path, workload: Replay, setup: PacedSetup, target: Target) -> None:
    trace = read_trace(path, workload.time_unit)
    plan = Plan(trace, workload)
    # A request computes again from the start of the block in which its hit ends.
    total = plan.distinct_tokens + 2 * BLOCK_TOKENS * (len(plan.earlier) + len(plan.turns))
    session = Comparison("replay", workload, setup, target)
    session.request_fields = {"ignore_eos": True}
    if not target.base_url:
        _check_paced(plan, setup, total, session.choose(ALL_SYSTEMS))
    with session:
        _describe(session, path, trace, plan)
        if not target.base_url and setup.shape is ModelShape.DENSE:
            session.note(_against_tiers(plan, setup))
        longest = max(plan.longest, _SHORTEST_CONTEXT)
        engines = paced_engines(setup, session.scratch, longest, total)
        session.run(ALL_SYSTEMS, engines, partial(measure, plan))


def run_own(path: Path, workload: Replay, setup: PacedSetup, command: Command) -> None:
    trace = read_trace(path, workload.time_unit)
    plan = Plan(trace, workload)
    with OwnComparison("replay", workload, setup, command) as session:
        _describe(session, path, trace, plan)
        session.compare(
            lambda _workload, _given, shape, pace: _sized(plan, shape, pace),
            lambda _workload, system, client: measure(plan, system, client),
        )


def _describe(session: Comparison, path: Path, trace: Sequence[Request], plan: Plan) -> None:
    # `bench compare` then knows a trace by what it holds, whatever its name.
    session.results.settings["trace"] = xxh3_64_hexdigest(msgspec.msgpack.encode(trace))
    session.note(f"The trace is {path.name}")
    for note in plan.notes():
        session.note(note)


def _check_paced(plan: Plan, setup: PacedSetup, total: int, systems: list[str]) -> None:
    if systems != ["floor"]:
        most = setup.device // setup.bytes_per_token - 2 * BLOCK_TOKENS
        plan.check_fits(max(most, _SHORTEST_CONTEXT), "raise --device")
    needed, available = floor_bytes(setup.shape, total), memory.measure().available
    if "floor" in systems and needed > available:
        raise UserError(
            f"the floor needs {format_size(needed)} to hold {total:,} tokens, but "
            f"{format_size(available)} of memory is available: lower --time, --sessions or "
            "--length-scale, or leave it out of --systems"
        )


def _against_tiers(plan: Plan, setup: PacedSetup) -> str:
    device, ram, disk = (
        size // setup.bytes_per_token for size in (setup.device, setup.ram, setup.disk_size)
    )
    return (
        f"The requests have {plan.distinct_tokens:,} distinct tokens. "
        f"The device holds {device:,}, RAM {ram:,} and the disk {disk:,}"
    )


def _sized(plan: Plan, shape: Shape, pace: Pace) -> sizing.Sized[Replay]:
    """A trace is never cut or scaled unasked, so this only checks it."""
    plan.check_fits(sizing.limit(shape), sizing.MORE_ROOM)
    earlier, measured = (
        sum(map(plan.prompt_tokens, turns)) / pace.prefill_speed
        for turns in (plan.earlier, plan.turns)
    )
    notes = sizing.overflow_note(plan.distinct_tokens, shape, "--time or --sessions,")
    if (uncached := measured / shape.ranks) > plan.seconds:
        notes.append(
            f"With nothing cached the prompts take about {uncached:,.0f} s to compute, longer "
            "than they take to arrive, so the gain may include time in a queue"
        )
    return sizing.Sized(plan.workload, earlier + max(plan.seconds, uncached), notes)
