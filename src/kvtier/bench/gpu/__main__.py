"""`python -m kvtier.bench.gpu FILE` measures, and keeps FILE up to date in case it is cut short."""

import itertools
import sys
from pathlib import Path

import msgspec
import torch

from kvtier.bench.gpu import measure
from kvtier.bench.gpu.targets import Verdict, judge
from kvtier.bench.results import Figure
from kvtier.engine.copiers.devices import device_for
from kvtier.engine.copiers.trials import PAGE_SIZES


class Measured(msgspec.Struct):
    device: str
    on_a_gpu: bool
    targets: list[Verdict] = []
    choices: list[str] = []
    figures: list[Figure] = []


def main(file: Path) -> None:
    on_a_gpu = torch.cuda.is_available()
    place = torch.device("cuda", 0) if on_a_gpu else torch.device("cpu")
    scale = measure.FULL if on_a_gpu else measure.REHEARSAL
    torch.set_num_threads(1)  # as the CPU's copier has
    measured = Measured(device_for(place).name, on_a_gpu)
    for found in itertools.chain(
        measure.self_test_time(place),
        measure.locking(place, scale),
        *(measure.copies(place, pages, scale) for pages in PAGE_SIZES),
    ):
        if isinstance(found, Figure):
            measured.figures.append(found)
            print(f"{found.name}: {found.show()}  {found.show_limit()}".rstrip(), flush=True)
        else:
            measured.choices.append(found)
            print(found, flush=True)
        file.write_bytes(msgspec.json.encode(measured))
    measured.targets = judge(measured.figures)
    file.write_bytes(msgspec.json.encode(measured))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
