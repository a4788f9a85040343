"""Whether the model of an engine's command is served, and how many of its tokens the tiers hold."""

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from kvtier.backends.pool import affordable_size
from kvtier.engine.copiers.base import describe
from kvtier.errors import UserError
from kvtier.protocol.client import is_served
from kvtier.protocol.geometry import PROMPT_MARGIN, Geometry, Group
from kvtier.settings import Settings
from kvtier.settings.sizes import format_size
from kvtier.tools import sglang_command
from kvtier.tools.doctor import host, tiers
from kvtier.tools.doctor.finding import Finding, fail, ok, warn
from kvtier.tools.harness.processes import HOST
from kvtier.tools.harness.sglang import SGLANG_ENV
from kvtier.tools.harness.vllm import VLLM_ENV

_CONVERSATION_TOKENS = 20_000
_CHILD_SECONDS = 600
_CHILD = "from kvtier.tools.doctor.model import write_report; write_report()"
_CHILD_ENV = VLLM_ENV | SGLANG_ENV | {"VLLM_HOST_IP": HOST, "GLOO_SOCKET_IFNAME": "lo"}


class Report(msgspec.Struct):
    """As far as the child came."""

    engine: str = "vLLM"
    model: str | None = None  # set once the config has passed
    max_tokens: int = 0
    machines: int = 1
    groups: list[tuple[Group, int]] = []  # with the bytes of a block on one machine
    draft_left_out: bool = False
    refusal: str = ""
    error: str = ""


def check(command: Sequence[str], settings: Settings) -> Iterator[Finding]:
    if sglang_command.starts_sglang(command):
        report = _ask_child("SGLang", sglang_command.launcher_flags(command))
    elif Path(command[0]).name == "vllm" and command[1] == "serve":
        report = _ask_child("vLLM", command[1:])
    else:
        raise UserError(
            "The command must begin with vllm serve or sglang serve: "
            "kvtier doctor -- vllm serve MODEL"
        )
    yield from findings(report, settings)


def findings(report: Report, settings: Settings) -> Iterator[Finding]:
    if report.refusal or report.model is None:
        yield fail(
            report.refusal or f"{report.engine} cannot start this command: {report.error}", ""
        )
    elif not report.groups:
        yield warn(
            f"{report.model}: the config passes, but the KV's size is unknown, because the model "
            f"cannot be built here: {report.error}",
            "Start the engine: kvtier checks the model's layers then.",
        )
    else:
        yield from _sizes(report, settings)
        if report.draft_left_out:
            yield warn("the draft model's KV is left out", "Expect the tiers to hold fewer tokens.")


def _sizes(report: Report, settings: Settings) -> Iterator[Finding]:
    chunk_size, capacities = _server(settings)
    geometry = Geometry.fit(tuple(group for group, _ in report.groups), chunk_size)
    size = geometry.chunk_tokens
    tokens = min(_CONVERSATION_TOKENS, report.max_tokens)
    chunks, checkpoints = tokens // size, geometry.checkpoints(tokens, PROMPT_MARGIN)
    full = windows = 0
    for group, block_bytes in report.groups:
        chunk_bytes = block_bytes * geometry.span(group)
        if group.window is None:
            full += chunk_bytes
        else:
            kept = {at for hit in checkpoints for at in geometry.window_at(group, hit)}
            windows += chunk_bytes * len(kept)
    if not chunks:
        yield warn(
            f"{report.model} is served, but {tokens:,} tokens do not fill a chunk of {size:,}",
            "Raise the model's length, or lower --chunk-size or the size of the engine's blocks.",
        )
        return
    costs = [f"{format_size(full / size)} a token"] if full else []
    if windows:
        costs.append(f"{format_size(windows)} of windows or state a conversation")
    where = f" on each of {report.machines} machines" if report.machines > 1 else ""
    yield ok(f"{report.model} is served: {' and '.join(costs)}{where}, in chunks of {size} tokens")
    for tier, capacity in capacities.items():
        subject = f"{tier} of {format_size(capacity)} holds"
        advice = "Raise --ram." if tier == "RAM" else "Raise --disk-size."
        conversation = full * chunks + windows
        if not windows:
            text = f"{subject} {capacity // full * size:,} tokens"
            yield ok(text) if capacity >= full else warn(text, advice)
        elif capacity >= conversation:
            held = capacity * tokens // conversation
            yield ok(f"{subject} {held:,} tokens, in conversations of {tokens:,}")
        else:
            needed = f"{tokens:,} tokens, which takes {format_size(conversation)}"
            yield warn(f"{subject} less than one conversation of {needed}", advice)


def _server(settings: Settings) -> tuple[int, dict[str, int]]:
    """The chunk size and the tiers' bytes, of the server at the socket or else of a new one."""
    if settings.socket and is_served(settings.socket):
        status = host.status_at(settings.socket)
        ram, disk = status.tiers.ram, status.tiers.disk
        capacities = {"RAM": ram.capacity_bytes} | ({"disk": disk.capacity_bytes} if disk else {})
        return status.settings["chunk_size"], capacities
    capacities = {"RAM": settings.ram or affordable_size(None)}
    if settings.disk:
        capacities["disk"] = tiers.disk_quota(settings)
    return settings.chunk_size, capacities


def _ask_child(engine: str, arguments: Sequence[str]) -> Report:
    """An engine logs much, and a model's code may crash."""
    with TemporaryDirectory(prefix="kvtier-doctor-") as folder:
        path = Path(folder, "report")
        try:
            status = subprocess.run(
                [sys.executable, "-P", "-c", _CHILD, path, engine, *arguments],
                env=os.environ | _CHILD_ENV,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                timeout=_CHILD_SECONDS,
            ).returncode
            ending = f"it ended with status {status}"
        except subprocess.TimeoutExpired:
            ending = f"it took over {_CHILD_SECONDS} s"
        report = msgspec.json.decode(path.read_bytes(), type=Report) if path.exists() else Report()
    report.engine, report.error = engine, report.error or ending
    return report


def write_report() -> None:
    """The child's main function."""
    path, engine, arguments, report = Path(sys.argv[1]), sys.argv[2], sys.argv[3:], Report()
    try:
        (_examine_vllm if engine == "vLLM" else _examine_sglang)(arguments, report, path)
    except UserError as error:
        report.refusal = " ".join(str(error).split())
    except Exception as error:
        report.error = describe(error)
    path.write_bytes(msgspec.json.encode(report))
    os._exit(0)  # torch takes seconds to shut down


def _examine_vllm(arguments: list[str], report: Report, path: Path) -> None:
    from kvtier.vllm import dry_run

    config = dry_run.config_of(arguments)
    report.model = config.model_config.served_model_name
    report.max_tokens = config.model_config.max_model_len
    report.machines = config.parallel_config.nnodes_within_dp
    path.write_bytes(msgspec.json.encode(report))  # in case the rest crashes
    report.groups, report.draft_left_out = dry_run.stored_groups(config, path.parent)


def _examine_sglang(arguments: list[str], report: Report, path: Path) -> None:
    from kvtier.sglang import dry_run

    report.model, report.max_tokens, report.groups = dry_run.describe(arguments)
