"""The benchmarks' settings. Each field is a command-line flag, and defaults are the full runs."""

import math
from dataclasses import dataclass, fields
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

from kvtier.errors import UserError
from kvtier.protocol import MAX_OPEN, MAX_SHARDS
from kvtier.settings import ENV_PREFIX, load_settings
from kvtier.settings.remote import remote_scheme
from kvtier.settings.sizes import parse_size
from kvtier.tools.simulate.times import TIME_UNIT_HELP, TimeUnit


def _size(help: str) -> Any:
    def parse(text: str) -> int:
        try:
            return parse_size(str(text))
        except UserError as error:
            raise BadParameter(str(error)) from None

    return Option(parser=parse, metavar="SIZE", help=help)


def positive_numbers(text: str, flag: str) -> list[float]:
    try:
        numbers = [float(part) for part in text.split(",")]
        if all(0 < number < math.inf for number in numbers):
            return numbers
    except ValueError:
        pass
    raise UserError(f"{flag} takes positive numbers with commas between them, not {text!r}")


class ModelShape(StrEnum):
    DENSE = "dense"
    GEMMA3 = "gemma3"


class EngineName(StrEnum):
    VLLM = "vllm"
    SGLANG = "sglang"


EngineOption = Annotated[
    EngineName, Option(case_sensitive=False, help="The engine to start, from this environment.")
]
Repeats = Annotated[int, Option(min=1, help="Times to measure.")]
PromptTokens = Annotated[int, Option(min=1, help="Tokens in a prompt.")]
AnswerLen = Annotated[int, Option(min=1, help="Tokens in an answer.")]
NumRounds = Annotated[int, Option(min=2, help="Turns in a conversation.")]
PrefillSpeed = Annotated[int, Option(min=1, help="The paced engine's tokens/s.")]
BytesPerToken = Annotated[int, Option(min=512, help="The paced engine's KV size, in all layers.")]
Device = Annotated[int, _size("An engine's own KV cache.")]
Ram = Annotated[int, _size("The cache's RAM tier.")]
DiskSize = Annotated[int, _size("The cache's disk tier.")]
Output = Annotated[
    Path | None, Option(help="Folder for results and logs.", show_default="in bench-results/")
]
DiskDir = Annotated[
    Path, Option(exists=True, file_okay=False, writable=True, help="A folder on the disk to use.")
]


@dataclass
class Setup:
    systems: Annotated[
        str | None,
        Option(
            help="Names with commas between them, like no-cache,kvtier,lmcache.",
            show_default="all available",
        ),
    ] = None
    output: Output = None
    device: Device = 5_100_000_000
    ram: Ram = 6_250_000_000
    disk_size: DiskSize = 30_000_000_000
    disk_dir: DiskDir = Path("/var/tmp")
    serve_flags: Annotated[str, Option(help="More flags for `kvtier serve`, in quotes.")] = ""
    lmcache_path: Annotated[
        Path | None, Option(exists=True, file_okay=False, help="The folder that LMCache is in.")
    ] = None
    timeout: Annotated[float, Option(min=0.1, help="Seconds until a request has failed.")] = 600


@dataclass
class PacedSetup(Setup):
    prefill_speed: PrefillSpeed = 22_000
    bytes_per_token: BytesPerToken = 18_432
    shape: Annotated[
        ModelShape,
        Option(help="The paced engine's layers. gemma3 has five sliding ones to each full one."),
    ] = ModelShape.DENSE
    engine: EngineOption = EngineName.VLLM


@dataclass
class PdSetup(PacedSetup):
    device: Device = 2_000_000_000


@dataclass
class FleetSetup(PacedSetup):
    """Each node's. All run on this machine."""

    device: Device = 1_500_000_000
    ram: Ram = 1_500_000_000
    disk_size: DiskSize = 15_000_000_000


@dataclass
class SoakSetup(Setup):
    device: Device = 100_000_000
    ram: Ram = 200_000_000
    disk_size: DiskSize = 800_000_000
    prefill_speed: PrefillSpeed = PacedSetup.prefill_speed
    bytes_per_token: BytesPerToken = 6144
    shape: Annotated[
        ModelShape | None,
        Option(help="Run only this model's two engines.", show_default="each model's"),
    ] = None


@dataclass
class TiersSetup(Setup):
    device: Device = 500_000_000
    ram: Ram = 1_000_000_000
    disk_size: DiskSize = 4_000_000_000
    engine: EngineOption = EngineName.VLLM


@dataclass
class Target:
    base_url: Annotated[
        str | None, Option(help="Measure this OpenAI-compatible server and start no engine.")
    ] = None
    model: Annotated[str | None, Option(help="The model to ask for at --base-url.")] = None
    api_key: Annotated[
        str | None, Option(envvar="BENCH_API_KEY", help="The key for --base-url.")
    ] = None


@dataclass
class MultiRound:
    num_users: Annotated[str, Option(help="Users at a time. 15,30,45 runs each in turn.")] = "30"
    num_rounds: NumRounds = 20
    qps: Annotated[str, Option(help="Requests/s in all: one value, or one per user count.")] = "2"
    shared_system_prompt: Annotated[int, Option(min=0, help="Tokens that all share.")] = 1000
    user_history_prompt: Annotated[int, Option(min=0, help="Tokens of each user's own.")] = 20_000
    answer_len: AnswerLen = 100
    time: Annotated[float, Option(min=0.1, max=1e6, help="Seconds to send requests for.")] = 200
    warmup: Annotated[
        float | None, Option(min=0, help="Seconds not measured.", show_default="half of --time")
    ] = None
    surge: Annotated[
        float,
        Option(min=1, max=1000, help="Multiply the load in the measured time's second quarter."),
    ] = 1


@dataclass
class Remote:
    remote: Annotated[str, Option(help="The remote tier's URL.", show_default=False)] = ""
    remote_size: Annotated[str, Option(metavar="SIZE", help="As for `kvtier serve`.")] = ""
    remote_lend: Annotated[str, Option(metavar="SIZE", help="As for `kvtier serve`.")] = ""

    def variables(self) -> dict[str, str]:
        """For a server, once checked. As a flag, the URL would show its password in `ps`."""
        load_settings(self._given(), {})
        return {ENV_PREFIX + name.upper(): value for name, value in self._given().items()}

    def shown(self) -> dict[str, str]:
        """For the results, which get only the URL's scheme."""
        return self._given() | {"remote": remote_scheme(self.remote) or "file"}

    def _given(self) -> dict[str, str]:
        values = {field.name: getattr(self, field.name) for field in fields(Remote)}
        return {name: value for name, value in values.items() if value}


@dataclass
class Fleet(Remote):
    nodes: Annotated[int, Option(min=2, max=64, help="Nodes, each with one engine.")] = 2


@dataclass
class Replay:
    start: Annotated[float, Option(min=0, max=1e9, help="Seconds of the trace to skip.")] = 0
    time: Annotated[
        float | None,
        Option(min=0.001, max=1e9, help="Seconds of the trace to send.", show_default="to its end"),
    ] = None
    sessions: Annotated[
        float, Option(min=1e-6, max=1, help="The share of the trace's sessions to keep.")
    ] = 1
    speed: Annotated[float, Option(min=0.001, max=1e9, help="Multiply the rate of arrivals.")] = 1
    length_scale: Annotated[
        float, Option(min=1e-6, max=1000, help="Multiply the lengths of prompts and answers.")
    ] = 1
    time_unit: Annotated[TimeUnit | None, Option(case_sensitive=False, help=TIME_UNIT_HELP)] = None


@dataclass
class Backlog:
    repeats: Repeats = 3


@dataclass
class FanOut:
    prompt_tokens: Annotated[int, Option(min=1, help="Tokens in the shared prefix.")] = 20_000
    branches: Annotated[str, Option(help="Branches at once. 4,32 runs each in turn.")] = "4,32"
    branch_tokens: Annotated[int, Option(min=1, help="New tokens after the prefix.")] = 500
    answer_len: AnswerLen = 16
    repeats: Repeats = 5


@dataclass
class NoReuse:
    prompt_tokens: PromptTokens = 10_000
    answer_len: AnswerLen = 16
    prompts: Annotated[int, Option(min=1, help="Prompts in each repeat.")] = 40
    concurrency: Annotated[int, Option(min=1, help="Requests open at a time.")] = 8
    repeats: Repeats = 3


@dataclass
class SlowDisk:
    prompt_tokens: PromptTokens = 20_000
    slowdown: Annotated[
        float, Option(min=0.01, max=1000, help="How many times slower than prefill the disk is.")
    ] = 10
    repeats: Repeats = 10


@dataclass
class Pd:
    prompt_tokens: PromptTokens = 20_000
    num_users: Annotated[int, Option(min=1, help="Conversations, which take turns.")] = 12
    num_rounds: NumRounds = 3
    answer_len: AnswerLen = 100


@dataclass
class Soak:
    minutes: Annotated[float, Option(min=0.1, max=1e5, help="How long to run.")] = 30
    fault_seconds: Annotated[float, Option(min=0.1, help="Mean time between faults.")] = 5
    seed: Annotated[int, Option(help="Chooses the faults and the traffic.")] = 0


@dataclass
class Tiers:
    parts: Annotated[str, Option(help="hardware, engine or both.")] = "hardware,engine"
    prompt_tokens: Annotated[int, Option(min=257, max=8000, help="Tokens in the prompt.")] = 4097
    repeats: Repeats = 7


@dataclass
class Node:
    tp: Annotated[int, Option(min=1, max=MAX_SHARDS, help="The engine's shards.")] = 8
    chunks: Annotated[int, Option(min=1, help="Chunks on disk, of all shards.")] = 1_000_000
    waiters: Annotated[
        int, Option(min=10, max=MAX_OPEN, help="Requests that wait for the disks at once.")
    ] = 1000
