"""A batch of memory copies in one call that releases the GIL.

memcpy streams past the CPU's caches only when one copy is larger than they are. Our copies are
single pages but add up to far more, so this asks for streaming stores itself.
"""

from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

from kvtier.engine.layout import Addresses

_LINE_BYTES = 64
# Each scattered page begins with a stall on memory. Copying a few in turns overlaps the stalls.
_AT_ONCE = 4
_TURN_BYTES = 512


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


def _prefetch(typing_context: Any, address: Any) -> Any:
    """Only a hint: it faults on no address."""

    def generate(context: Any, builder: Any, signature: Any, addresses: Any) -> None:
        pointer, number = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, number, number, number])
        hint = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
        read, nearest_cache, data = number(0), number(3), number(1)
        builder.call(hint, [builder.inttoptr(addresses[0], pointer), read, nearest_cache, data])

    return types.void(types.int64), generate


def _publish(typing_context: Any) -> Any:
    """Streaming stores are not ordered: without this, another core could read the old bytes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        if builder.module.triple.startswith("x86"):
            # LLVM's own fence may become a locked instruction, which does not promise as much.
            nothing = ir.FunctionType(ir.VoidType(), [])
            builder.call(builder.module.declare_intrinsic("llvm.x86.sse.sfence", fnty=nothing), [])
        builder.fence("seq_cst")

    return types.void(), generate


move_line, move_byte = map(intrinsic, (_move_line, _move_byte))
prefetch, publish = map(intrinsic, (_prefetch, _publish))


def _copy(sources: Addresses, targets: Addresses, sizes: Addresses) -> None:
    count = len(sizes)
    for first in range(0, count, _AT_ONCE):
        last = min(first + _AT_ONCE, count)
        shared = sizes[first] // _TURN_BYTES * _TURN_BYTES
        for i in range(first, last):
            if sizes[i] < shared or targets[i] % _LINE_BYTES:
                shared = 0
        for turn in range(0, shared, _TURN_BYTES):
            for i in range(first, last):
                source, target = sources[i] + turn, targets[i] + turn
                more = turn + _TURN_BYTES < shared
                coming = source + _TURN_BYTES if more else sources[min(i + _AT_ONCE, count - 1)]
                for at in range(0, _TURN_BYTES, _LINE_BYTES):
                    prefetch(coming + at)
                    move_line(source + at, target + at)
        for i in range(first, last):
            source, target, size = sources[i] + shared, targets[i] + shared, sizes[i] - shared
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
