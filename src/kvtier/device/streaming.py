"""A batch of memory copies in one call that releases the GIL.

memcpy streams past the CPU's caches only when one copy is larger than they are. Our copies are
single pages but add up to far more, so this asks for streaming stores itself.
"""

from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

from kvtier.device.layout import Addresses

_LINE_BYTES = 64


def _move_line(typing_context: Any, source: Any, target: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, addresses: Any) -> None:
        line = ir.VectorType(ir.IntType(64), _LINE_BYTES // 8).as_pointer()
        source, target = (builder.inttoptr(address, line) for address in addresses)
        store = builder.store(builder.load(source, align=1), target, align=_LINE_BYTES)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return types.void(types.int64, types.int64), generate


def _move_byte(typing_context: Any, source: Any, target: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, addresses: Any) -> None:
        source, target = (builder.inttoptr(a, ir.IntType(8).as_pointer()) for a in addresses)
        builder.store(builder.load(source), target)

    return types.void(types.int64, types.int64), generate


def _publish(typing_context: Any) -> Any:
    """Streaming stores are not ordered: without this, another core could read the old bytes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        if builder.module.triple.startswith("x86"):
            # LLVM's own fence may become a locked instruction, which does not promise as much.
            nothing = ir.FunctionType(ir.VoidType(), [])
            builder.call(builder.module.declare_intrinsic("llvm.x86.sse.sfence", fnty=nothing), [])
        builder.fence("seq_cst")

    return types.void(), generate


move_line, move_byte, publish = map(intrinsic, (_move_line, _move_byte, _publish))


def _copy(sources: Addresses, targets: Addresses, sizes: Addresses) -> None:
    for i in range(len(sizes)):
        source, target, size = sources[i], targets[i], sizes[i]
        head = min(-target % _LINE_BYTES, size)
        tail = size - (size - head) % _LINE_BYTES
        for at in range(head):
            move_byte(source + at, target + at)
        for at in range(head, tail, _LINE_BYTES):
            move_line(source + at, target + at)
        for at in range(tail, size):
            move_byte(source + at, target + at)
    publish()


batch_copy = njit("void(int64[::1], int64[::1], int64[::1])", nogil=True)(_copy)
