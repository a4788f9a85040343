"""Finds the GPUs to test, and says so if there are any that cannot be tested."""

import os
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from kvtier.engine.copiers.base import Device
from kvtier.settings import Settings
from kvtier.tools.doctor.finding import Finding, fail, ok, warn

_DEVICES = Path("/dev")
_DEVICE_FILES = ("nvidia[0-9]*", "kfd", "dxg")  # NVIDIA's, AMD's, and WSL's
_IN_THE_ENGINES_PLACE = "Run kvtier doctor in the engine's environment, where torch sees its GPUs."


def count() -> int:
    if not find_spec("torch"):
        return 0
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def open_gpu(index: int) -> Device:
    import torch

    from kvtier.engine.copiers.devices import device_for

    return device_for(torch.device("cuda", index))


def check(settings: Settings) -> Iterator[Finding]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if found := count():
        yield ok(f"{found} to test" + (" within CUDA_VISIBLE_DEVICES" if visible else ""))
    elif visible in ("", "-1"):
        yield warn("none is tested: CUDA_VISIBLE_DEVICES hides them", "Unset it to test them.")
    elif any(path for pattern in _DEVICE_FILES for path in _DEVICES.glob(pattern)):
        yield fail(f"this machine has one, but none is tested: {_why_not()}", _IN_THE_ENGINES_PLACE)
    elif _torch_is_for_gpus():
        yield warn(f"none is tested: {_why_not()}", _IN_THE_ENGINES_PLACE)
    else:
        yield ok("none on this machine, so copies are tested on the CPU alone")


def _torch_is_for_gpus() -> bool:
    if not find_spec("torch"):
        return False
    import torch

    return bool(torch.version.cuda or torch.version.hip)


def _why_not() -> str:
    if not find_spec("torch"):
        return "torch is not installed"
    return "torch finds none" if _torch_is_for_gpus() else "this torch is built for CPUs"
