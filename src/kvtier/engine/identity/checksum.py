"""A checksum of every byte of a model's weights, computed where they lie."""

import logging
from collections.abc import Iterable, Iterator, Sequence

import torch
import xxhash
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from kvtier.engine.identity.namespace import readable

log = logging.getLogger(__name__)

_ROW_WORDS = 4096
_SLAB_BYTES = 16 << 20  # the device may have little room to spare


def of_rank(weights: Iterator[torch.Tensor]) -> str | None:
    """None if they cannot be found or read. It never raises: other processes are waiting."""
    try:
        with torch.inference_mode():
            return checksum(weights)
    except Exception as error:
        log.warning("kvtier: cannot read the weights in memory: %r", error)
        return None


def of_all_ranks(checksums: Sequence[str | None]) -> str | None:
    known = [each for each in checksums if each is not None]
    return readable(" ".join(known)) if len(known) == len(checksums) else None


def saved_buffers(layer: torch.nn.Module) -> list[torch.Tensor]:
    """A layer's own, without those that it keeps out of checkpoints, which may be scratch."""
    buffers = layer.named_buffers(recurse=False)
    return [each for name, each in buffers if name not in layer._non_persistent_buffers_set]


def checksum(tensors: Iterable[torch.Tensor]) -> str:
    """Each row of words is folded into one, so only a 2,048th of the bytes leave the device."""
    digest = xxhash.xxh3_128()
    generator = torch.Generator().manual_seed(0)
    factors = torch.randint(1 << 62, (_ROW_WORDS,), generator=generator, device="cpu") * 2 + 1
    for tensor in _plain(tensors):
        digest.update(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
        on_device = factors.to(tensor.device)
        sums = [_fold(slab, on_device) for slab in torch.split(_bytes_of(tensor), _SLAB_BYTES)]
        digest.update(torch.cat(sums).cpu().numpy().tobytes())
    return digest.hexdigest()


def _plain(tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Some quantised tensors keep their bytes in others."""
    for tensor in tensors:
        if is_traceable_wrapper_subclass(tensor):
            yield from _plain(getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        elif tensor.numel():
            yield tensor.data


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """In the order of memory, so that a transposed weight is not copied."""
    axes = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.permute(axes).contiguous().view(-1).view(torch.uint8)


def _fold(slab: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    row_bytes = 4 * _ROW_WORDS
    if len(slab) % row_bytes or slab.storage_offset() % 4:
        slab = torch.cat([slab, slab.new_zeros(-len(slab) % row_bytes)])
    return (slab.view(torch.int32).view(-1, _ROW_WORDS) * factors).sum(1)
