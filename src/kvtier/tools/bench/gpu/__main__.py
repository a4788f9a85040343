"""Measures, and keeps the file that it is given up to date in case it is cut short."""

import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

import msgspec
import torch

from kvtier.engine.copiers.devices import device_for
from kvtier.engine.copiers.trials import PAGE_SIZES
from kvtier.tools.bench.gpu import measure
from kvtier.tools.bench.gpu.targets import Verdict, judge
from kvtier.tools.bench.results import Figure


class Measured(msgspec.Struct):
    device: str
    on_a_gpu: bool
    targets: list[Verdict] = []
    choices: list[str] = []
    figures: list[Figure] = []


def main(file: Path) -> int:
    on_a_gpu = torch.cuda.is_available()
    place = torch.device("cuda", 0) if on_a_gpu else torch.device("cpu")
    scale = measure.FULL if on_a_gpu else measure.REHEARSAL
    torch.set_num_threads(1)  # as the CPU's copier has
    measured, status = Measured(device_for(place).name, on_a_gpu), 0
    measurements: list[Iterator[Figure | str]]
    measurements = [measure.copies(place, pages, scale) for pages in PAGE_SIZES]
    measurements += [measure.self_test_time(place), measure.locking(place, scale)]
    for measurement in measurements:
        try:
            for found in measurement:
                _record(found, measured)
                file.write_bytes(msgspec.json.encode(measured))
        except Exception:  # a GPU's minutes are few, so the others still run
            traceback.print_exc()
            status = 1
    return status


def _record(found: Figure | str, measured: Measured) -> None:
    if isinstance(found, Figure):
        measured.figures.append(found)
        measured.targets = judge(measured.figures)
        print(f"{found.name}: {found.show()}  {found.show_limit()}".rstrip(), flush=True)
    else:
        measured.choices.append(found)
        print(found, flush=True)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
