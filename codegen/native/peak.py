"""Measures how fast this machine multiplies, and reads memory, with nothing else to do."""

import ctypes
import mmap
import time
from array import array
from collections.abc import Callable
from contextlib import suppress

from llvmlite import ir

from transroad.codegen.native.emitter import new_module
from transroad.codegen.native.jit import LoadedCode, object_code
from transroad.codegen.native.kernel import NativeLaunch
from transroad.codegen.native.llvm.builder import Code
from transroad.codegen.native.llvm.values import F32, I8, I64, PTR, Register, shaped
from transroad.codegen.native.segment import Linker
from transroad.support.target import CpuTarget

SUMS, TURNS, ITEMS_PER_THREAD = 12, 200_000, 16
"""Enough independent sums to hide the latency of a multiply-add."""
MEMORY_BYTES, ITEM_BYTES, STREAMS = 512 << 20, 4 << 20, 4
ROUNDS = 40
"""Many, since a shared machine may run at half its speed for a while."""


def measure(target: CpuTarget, linker: Linker, threads: int) -> tuple[float, float]:
    """FLOP/s and bytes/s, each the best of some rounds."""
    module = new_module(target)
    _write(module, "multiply", target, _multiply)
    _write(module, "read", target, _read)
    loaded, scratch = (
        LoadedCode(object_code(str(module), target), target),
        array("q", [0] * 16 * threads),
    )
    with mmap.mmap(-1, MEMORY_BYTES, flags=mmap.MAP_PRIVATE) as memory:
        with suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        while memory.tell() < MEMORY_BYTES:  # pages that were never written are all one
            memory.write(bytes(ITEM_BYTES))
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))

        def seconds(name: str, items: int) -> float:
            launch = NativeLaunch(loaded, loaded.address(name), items, (), 128, False)
            run = linker.link([(launch, ())], start, scratch.buffer_info()[0], threads)
            return min(_timed(run) for _ in range(ROUNDS))

        items = threads * ITEMS_PER_THREAD
        flops = 2 * SUMS * TURNS * target.lanes * items / seconds("multiply", items)
        return flops, MEMORY_BYTES / seconds("read", MEMORY_BYTES // ITEM_BYTES)


def _timed(run: Callable[[], None]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _write(
    module: ir.Module,
    name: str,
    target: CpuTarget,
    body: Callable[[Code, Register], list[Register]],
) -> None:
    code = Code(module, name, [PTR, PTR, I64, PTR], target.lanes)
    memory, _, item, scratch = code.arguments
    first, *others = body(code, memory.offset(item * (ITEM_BYTES if body is _read else 0), I8))
    scratch.store(sum(others, first))
    code.builder.ret_void()


def _multiply(code: Code, memory: Register) -> list[Register]:
    factor = memory.load(shaped(F32, code.lanes))
    sums = [code.local(code.floats(start)) for start in range(SUMS)]
    for _ in code.loop(TURNS, is_hot=True):
        for total in sums:
            total.set(factor.fma(factor, total.get()))
    return [total.get() for total in sums]


def _read(code: Code, memory: Register) -> list[Register]:
    sums, length = [code.local(code.floats(0)) for _ in range(STREAMS)], ITEM_BYTES // STREAMS
    for turn in code.loop(length // (4 * code.lanes), is_hot=True):
        for stream, total in enumerate(sums):
            address = memory.offset(code.index(stream * length + turn * 4 * code.lanes), I8)
            total.set(total.get() + address.load(shaped(F32, code.lanes)))
    return [total.get() for total in sums]
