"""Builds the double's C side against the vendors' real headers, which come with Triton."""

import ctypes
import functools
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path

HOOK = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64), ctypes.c_int
)
_BACKENDS = Path(find_spec("triton").origin).with_name("backends")
_LIBRARIES = {"cuda": ("nvidia", "libcuda.so.1"), "hip": ("amd", "libamdhip64.so")}


@functools.cache
def folder():
    return tempfile.TemporaryDirectory(prefix="kvtier-double-")


@functools.cache
def load(vendor):
    """Once it is loaded, cuda-bindings and Triton find it by its name, in this process alone."""
    backend, name = _LIBRARIES[vendor]
    path = Path(folder().name, name)
    flags = ["-shared", "-fPIC", "-Wall", "-Werror", f"-Wl,-soname,{name},-Bsymbolic"]
    source = Path(__file__).with_name(f"{vendor}.c")
    include = _BACKENDS / backend / "include"
    subprocess.run(["cc", *flags, "-isystem", include, source, "-o", path], check=True)
    return ctypes.CDLL(path)
