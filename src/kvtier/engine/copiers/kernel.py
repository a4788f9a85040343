"""A Triton kernel that gathers and scatters pages of one size."""

from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from kvtier.engine.copiers.base import CopyError
from kvtier.engine.layout import Addresses

# Together they keep 192 KiB in flight: twice what PCIe 5 moves in the 2 µs of one read. The GPU's
# other multiprocessors are left to the model.
PROGRAMS = 12
TILE_WORDS = 2048
_WARPS = 8
_WORD_BYTES = (8, 1)  # a misaligned word would be a fault, so odd layouts go byte by byte
_MAX_WORDS = 1 << 30  # it counts in 32 bits


def copy_pages(
    sources: tl.tensor,
    targets: tl.tensor,
    page_words: tl.tensor,
    words: tl.tensor,
    WORD_BYTES: tl.constexpr,
    TILE_WORDS: tl.constexpr,
) -> None:
    """The batch is one run of words, so that pages of any size fill the tiles."""
    word_type: tl.constexpr = tl.int64 if WORD_BYTES == 8 else tl.int8
    start = tl.program_id(0) * TILE_WORDS
    while start < words:
        word = start + tl.arange(0, TILE_WORDS)
        inside = word < words
        page, offset = word // page_words, word % page_words
        source = tl.load(sources + page, mask=inside).to(tl.pointer_type(word_type))
        target = tl.load(targets + page, mask=inside).to(tl.pointer_type(word_type))
        tl.store(target + offset, tl.load(source + offset, mask=inside), mask=inside)
        start += tl.num_programs(0) * TILE_WORDS


class Scalars(NamedTuple):
    """The kernel's arguments after the two tables."""

    page_words: int
    words: int
    word_bytes: int
    tile_words: int = TILE_WORDS


def scalars_for(sources: Addresses, targets: Addresses, size: int) -> Scalars:
    low_bits = int(np.bitwise_or.reduce(sources | targets)) | size
    word_bytes = next(each for each in _WORD_BYTES if low_bits % each == 0)
    words = len(sources) * size // word_bytes
    if words > _MAX_WORDS:
        raise CopyError(f"pages of {size:,} bytes are too large for the kernel")
    return Scalars(size // word_bytes, words, word_bytes)


def compile_for(architecture: int, word_bytes: int) -> Any:
    """Ahead of time and for any arguments, so that nothing is ever compiled while serving."""
    constants = {"WORD_BYTES": word_bytes, "TILE_WORDS": TILE_WORDS}
    signature = {"sources": "*i64", "targets": "*i64", "page_words": "i32", "words": "i32"}
    signature |= dict.fromkeys(constants, "constexpr")
    source = ASTSource(triton.JITFunction(copy_pages), signature, constants)
    return triton.compile(source, GPUTarget("cuda", architecture, 32), {"num_warps": _WARPS})


# Triton unloads a kernel when it is collected, which could be in the middle of a graph's capture.
_loaded: list["Kernel"] = []


class Kernel:
    """Loaded into the current GPU."""

    def __init__(self, architecture: int) -> None:
        grid = (PROGRAMS, 1, 1)
        self._launchers = {size: compile_for(architecture, size)[grid] for size in _WORD_BYTES}
        _loaded.append(self)

    def launch(
        self, sources: Addresses, targets: Addresses, size: int, rows: tuple[int, int], stream: int
    ) -> None:
        """`rows` are the addresses of the GPU's copies of `sources` and `targets`."""
        scalars = scalars_for(sources, targets, size)
        self._launchers[scalars.word_bytes](*rows, *scalars, stream=stream)
