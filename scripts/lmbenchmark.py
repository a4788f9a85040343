"""Runs LMBenchmark's own client against the paced engine, with kvtier and as the floor.

.venv/bin/python scripts/lmbenchmark.py LMBenchmark/synthetic-multi-round-qa/multi-round-qa.py

The client needs pandas. Figures are for returning users in the last half of the run.
"""

import csv
import json
import subprocess
import sys
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory

from kvtier.tools.bench import systems
from kvtier.tools.bench.options import PacedSetup
from kvtier.tools.bench.text import WORDS
from kvtier.tools.harness.processes import together

SECONDS = 200
SETTINGS = (
    "--num-users 30 --num-rounds 20 --qps 2 --shared-system-prompt 1000 "
    f"--user-history-prompt 20000 --answer-len 100 --time {SECONDS}"
)
LONGEST_TOKENS = 24_000
MOST_USERS = 60


def tell_users_apart(tokenizer: Path) -> None:
    """Its prompts differ in one word, as in "For user 7, here", which must not be unknown."""
    content = json.loads(tokenizer.read_text())
    vocabulary = content["model"]["vocab"]
    for user in range(MOST_USERS):
        vocabulary[f"{user},"] = vocabulary.pop(f"<{len(WORDS) + user}>")
    tokenizer.write_text(json.dumps(content))


def first_token_times(name: str, client: Path, folder: Path) -> list[float]:
    setup, output = PacedSetup(), folder / "summary.csv"
    engines = systems.paced_engines(setup, folder, LONGEST_TOKENS, MOST_USERS * LONGEST_TOKENS)
    socket, disk = folder / "socket", folder / "disk"
    system = systems.build(name, setup, engines, socket, disk, logs=folder)
    for tokenizer in folder.glob("model-*/tokenizer.json"):
        tell_users_apart(tokenizer)
    with together(*system.processes):
        system.wait_until_connected()
        target = ["--base-url", system.url, "--model", system.model, "--output", str(output)]
        subprocess.run([sys.executable, client, *SETTINGS.split(), *target], check=True)
    with output.open() as file:
        rows = [{name: float(cell) for name, cell in row.items()} for row in csv.DictReader(file)]
    warm = min(row["launch_time"] for row in rows) + SECONDS / 2
    return [row["ttft"] for row in rows if row["question_id"] > 1 and row["launch_time"] > warm]


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    times = {}
    for name in ("floor", "kvtier"):
        with TemporaryDirectory(dir=PacedSetup.disk_dir) as folder:
            times[name] = first_token_times(name, Path(sys.argv[1]), Path(folder))
    for name, each in times.items():
        print(f"{name}: time to first token, mean {fmean(each):.3f} s, median {median(each):.3f} s")


if __name__ == "__main__":
    main()
