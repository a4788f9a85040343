"""Tries every copy path on every GPU, beside one plain copy from page-locked memory."""

from collections.abc import Iterator

from kvtier.engine.copiers.base import CopyError, Device, Path, describe
from kvtier.engine.copiers.cpu import Cpu
from kvtier.engine.copiers.trials import PAGE_SIZES, Speeds, Trials
from kvtier.settings import Settings
from kvtier.settings.sizes import format_size
from kvtier.tools.doctor import gpus
from kvtier.tools.doctor.finding import Finding, fail, ok, warn

_TRIAL_BYTES = 64 << 20
_FREE_THE_GPU = "If engines have filled its memory, stop them. Else report this output."


def check(settings: Settings) -> Iterator[Finding]:
    count = gpus.count()
    if not count:
        yield from _check_device(Cpu(), settings.timeout)
    for index in range(count):
        try:
            yield from _check_device(gpus.open_gpu(index), settings.timeout)
        except RuntimeError as error:  # the other GPUs are still worth testing
            yield fail(f"GPU {index} cannot be tested: {describe(error)}", _FREE_THE_GPU)


def _check_device(device: Device, deadline: float) -> Iterator[Finding]:
    paths = []
    for name in sorted(device.paths, key=lambda name: name != "plain"):
        try:
            paths.append(device.open(name))
        except Exception as error:  # a compiler or a binding may raise anything
            text = f"{device.name}, {name}: cannot be used: {describe(error)}"
            yield warn(text, "Engines take another path, which may be slower.")
    exact, pinned = 0, None
    with Trials(device, _TRIAL_BYTES, deadline) as trials:
        if trials.unlocked:
            text = f"{device.name}: host memory cannot be page-locked: {trials.unlocked}"
            yield warn(text, "Copies will be slow. Free memory, or raise ulimit -l.")
            paths = [path for path in paths if not path.needs_locked]
        for path in paths:
            try:
                if path.name == "plain":
                    pinned = trials.on_scratch(path, [_TRIAL_BYTES])
                    yield ok(
                        f"{device.name}, one pinned copy: {_shown(pinned)} (load, store = 100%)"
                    )
                yield ok(f"{device.name}, {path.name}: exact. {_measure(trials, path, pinned)}")
                exact += 1
            except CopyError as error:
                advice = "Set copy_path to a path that is exact, and report this output."
                yield fail(f"{device.name}, {path.name}: {error}", advice)
    if not exact:
        yield fail(f"{device.name}: no path is exact", "Engines there serve without the cache.")


def _measure(trials: Trials, path: Path, pinned: Speeds | None) -> str:
    figures = []
    for pages, sizes in PAGE_SIZES.items():
        speeds = trials.on_scratch(path, sizes)
        figures.append(f"{pages} pages {_shown(speeds)}")
        if pinned:
            figures[-1] += f" ({speeds.load / pinned.load:.0%}, {speeds.store / pinned.store:.0%})"
    return "; ".join(figures)


def _shown(speeds: Speeds) -> str:
    return f"{format_size(speeds.load)}/s, {format_size(speeds.store)}/s"
