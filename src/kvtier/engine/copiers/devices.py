"""The device behind one of torch's."""

import ctypes

import torch

from kvtier.engine.copiers.base import CopyError, Device
from kvtier.engine.copiers.cpu import Cpu
from kvtier.engine.copiers.driver import Driver
from kvtier.engine.copiers.gpu import Gpu
from kvtier.engine.copiers.hip import Hip
from kvtier.errors import UserError


def device_for(place: torch.device) -> Device:
    if place.type == "cpu":
        return Cpu()
    if place.type != "cuda":  # which is also torch's name for ROCm
        raise UserError(f"kvtier copies KV on CUDA, ROCm and CPU devices, not on {place.type}")
    index = torch.cuda.current_device() if place.index is None else place.index
    return Gpu(_driver(index), lambda: torch.cuda.current_stream(index).cuda_stream)


def _driver(index: int) -> Driver:
    if torch.version.hip:
        # Names are looked up in what torch links to, so this is the runtime that torch uses.
        return Hip(index, ctypes.CDLL(torch._C.__file__))
    try:
        from kvtier.engine.copiers.cuda import Cuda
    except ImportError as error:
        release = str(torch.version.cuda).partition(".")[0]
        raise CopyError(f"{error}: run pip install 'cuda-bindings=={release}.*'") from None
    return Cuda(index)
