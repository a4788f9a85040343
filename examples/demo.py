"""Ask real vLLM about a long document: cold, from RAM, from disk and after an engine restart."""

import asyncio
import signal
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp
from rich.console import Console

from kvtier.errors import UserError
from kvtier.tools.bench.client import Client
from kvtier.tools.bench.systems import STALL, KVTier, Plain
from kvtier.tools.harness.processes import together
from kvtier.tools.harness.server import CacheServer
from kvtier.tools.harness.vllm import Engine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
console = Console(markup=False, highlight=False, soft_wrap=True)


def question_about_a_long_document() -> str:
    weather = ["fog", "rain", "a gale", "clear skies", "sleet"]
    ships = ["trawler", "ferry", "schooner", "tanker", "tug", "yacht", "collier"]
    days = [
        f"Day {day}: we had {weather[day % 5]}, and a {ships[day % 7]} passed the lighthouse "
        f"at {day % 12 + 1} o'clock."
        for day in range(1, 123)  # just past a whole number of 256-token chunks
    ]
    log = "\n".join([*days, "The keeper of this lighthouse is called Marta Quill."])
    return (
        f"<|im_start|>user\nHere is a lighthouse's log.\n{log}\n\n"
        "What is the keeper of the lighthouse called?<|im_end|>\n<|im_start|>assistant\n"
    )


async def ask(system: KVTier) -> tuple[float, str]:
    async with aiohttp.ClientSession() as http:
        client = Client(http, system.url, system.model, progress=lambda _: None)
        request, answer = await client.ask(question_about_a_long_document(), max_tokens=20)
    if request.error or request.ttft is None:
        raise UserError(f"The request failed: {request.error}")
    return request.ttft, answer


def show(step: str, system: KVTier, expected_source: str) -> str:
    """Ask once, print how it went and return the answer."""
    with console.status(f"Asking: {step}"):
        before = system.counters()
        seconds, answer = asyncio.run(ask(system))
        sources = system.counters() - before
    del sources[STALL]
    counts = ", ".join(f"{count:,} {source}" for source, count in sources.most_common())
    console.print(f"{step:<24} first token in {seconds:6.2f} s   tokens: {counts}")
    console.print(f"{'':<24} {answer.strip()!r}", style="dim")
    if sources[expected_source] <= sources.total() / 2:
        raise UserError(f"Most tokens should have had the source {expected_source!r}.")
    return answer


def demo(folder: Path) -> None:
    flags = ["--ram", "1GB", "--disk", str(folder / "disk"), "--disk-size", "2GB"]
    server = CacheServer(*flags, socket=folder / "kvtier.sock", log=folder / "kvtier.log")
    engine = Engine(MODEL, connector=server.connector(), log=folder / "vllm.log")
    system = KVTier(Plain("kvtier", engine), server)

    console.print(f"Starting kvtier, and vLLM with {MODEL} on the CPU (about a minute)")
    with console.status("Starting") as starting, together(server, engine):
        system.wait_until_connected()
        starting.stop()
        console.print("The first question computes the whole document")
        answers = [show("cold", system, "computed")]

        system.settle()
        system.drop_device()
        answers.append(show("from RAM", system, "ram"))

        system.drop_to_disk()
        answers.append(show("from disk", system, "disk"))

        console.print("Killing vLLM and starting it again")
        with console.status("Starting"):
            system.drop_to_disk()
            engine.kill()
            engine.start().wait()
            system.wait_until_connected()
        answers.append(show("after an engine restart", system, "disk"))

    if len(set(answers)) > 1:
        raise UserError("The answers differ.")
    console.print("All four answers agree.", style="bold green")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        # /tmp is often held in RAM, and /var/tmp is on a disk.
        with TemporaryDirectory(prefix="kvtier-demo-", dir="/var/tmp") as scratch:
            demo(Path(scratch))
    except UserError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
