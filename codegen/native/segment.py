"""Runs many kernels in one native call and one parallel region.

Each thread walks the list of launches. It takes items of a launch until none is left, and waits
until all are done. It waits for work and not for threads, so a thread that has no core and holds no
item delays nobody. Launches with no barrier between them, such as those for a query, key and
value, are waited for as one. A fault ends the segment, so that what follows writes to no variable.
"""

import ctypes
from array import array
from collections.abc import Callable, Container, Iterator, Sequence
from functools import partial

from llvmlite import ir

from transroad.codegen.native.emitter import new_module
from transroad.codegen.native.jit import LoadedCode, object_code
from transroad.codegen.native.kernel import NativeLaunch
from transroad.codegen.native.llvm.builder import Code
from transroad.codegen.native.llvm.values import I8, I32, I64, PTR, VOID, Register, call
from transroad.support.target import CpuTarget
from transroad.support.utils.memo import Memo, forget

# A segment is an array of words: a header, and then for each launch some fields and its record.
_TABLE, _SCRATCH, _SCRATCH_BYTES, _THREADS, _PARALLEL, _LAUNCHES, _ARRIVED, _HEADER = range(8)
_FUNCTION, _ITEMS, _LENGTH, _STATUS, _GOAL, _TAKEN, _DONE, _RECORD = range(8)

SPINS = 4096
"""A waiting thread looks so many times before it offers its core to others."""

YIELDS = 256
"""And offers it so many times before it sleeps between looks."""

_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Linker:
    """Makes segments. `parallel` is the address of `GOMP_parallel`, or 0 to use one thread."""

    def __init__(self, target: CpuTarget, parallel: int, memo: Memo = forget):
        def compile() -> bytes:
            module = new_module(target)
            _write_entry(module, _write_worker(module, target))
            return object_code(str(module), target)

        self._loaded_code, self._parallel = (
            LoadedCode(memo(f"{target} segment", compile), target),
            parallel,
        )

    def link(
        self,
        launches: Sequence[tuple[NativeLaunch, Sequence[int]]],
        table: int,
        scratch: int,
        threads: int,
        overlapping: Container[int] = (),
    ) -> Callable[[], None]:
        """A function that runs the launches, each with its positions in the table of addresses.

        `scratch` is the address of as many bytes for each thread as any of the launches needs.
        The launches whose numbers are in `overlapping` need not wait for the one before.
        """
        most = max(launch.items for launch, _ in launches) if self._parallel else 1
        scratch_bytes = max(launch.scratch_bytes for launch, _ in launches)
        # A smaller team would make OpenMP end some of torch's threads, and start them again later.
        team = threads if most > 1 else 1
        words = array("q", [table, scratch, scratch_bytes, team, self._parallel, len(launches), 0])
        waiting = 0
        for number, (launch, slots) in enumerate(launches):
            waiting += launch.items
            goal, waiting = (-1, waiting) if number + 1 in overlapping else (waiting, 0)
            record = [*slots, *launch.numbers]
            length, status = _RECORD + len(record), slots[-1] if launch.has_checks else -1
            words.extend([launch.address, launch.items, length, status, goal, 0, 0, *record])
        run = partial(_Entry(self._loaded_code.address("run")), words.buffer_info()[0])
        vars(run)["owned"] = self, words, launches
        return run


def _word(base: Register, position: int) -> Register:
    return base.offset(base.number(position, I64), I64)


def _add(address: Register, amount: Register) -> Register:
    """Atomically; gives what was there before."""
    return Register(
        address.builder, address.builder.atomic_rmw("add", address.raw, amount.raw, "acq_rel")
    )


def _call_pointer(function: Register, *arguments: Register) -> None:
    signature = ir.FunctionType(VOID, [argument.type for argument in arguments])
    callee = function.builder.inttoptr(function.raw, ir.PointerType(signature))
    function.builder.call(callee, [argument.raw for argument in arguments])


def _each_launch(code: Code, segment: Register) -> Iterator[Register]:
    cursor = code.local(_word(segment, _HEADER))
    for _ in code.loop(code.name(_word(segment, _LAUNCHES).load(I64))):
        launch = cursor.get()
        yield launch
        cursor.set(launch.offset(_word(launch, _LENGTH).load(I64), I64))


def _write_entry(module: ir.Module, worker: ir.Function) -> None:
    code = Code(module, "run", [PTR], 1)
    (segment,) = code.arguments
    _word(segment, _ARRIVED).store(code.number(0))
    for launch in _each_launch(code, segment):
        for counter in (_TAKEN, _DONE):
            _word(launch, counter).store(code.number(0))
    threads = _word(segment, _THREADS).load(I64)
    with code.builder.if_else((threads > 1).raw) as (together, alone):
        with together:
            arguments = Register(code.builder, worker), segment, threads.cast("trunc", I32)
            _call_pointer(_word(segment, _PARALLEL).load(I64), *arguments, code.number(0, I32))
        with alone:
            code.builder.call(worker, [segment.raw])
    code.builder.ret_void()


def _write_worker(module: ir.Module, target: CpuTarget) -> ir.Function:
    code = Code(module, "work", [PTR], 1)
    (segment,) = code.arguments
    thread = _add(_word(segment, _ARRIVED), code.number(1))
    start = thread * _word(segment, _SCRATCH_BYTES).load(I64)
    table, scratch = _word(segment, _TABLE).load(PTR), _word(segment, _SCRATCH).load(PTR)
    finished = code.local(code.number(0))
    for launch in _each_launch(code, segment):
        function, items = (_word(launch, field).load(I64) for field in (_FUNCTION, _ITEMS))
        for after in code.forever():
            item = _add(_word(launch, _TAKEN), code.number(1))
            code.leave(after, item.compare(">=", items))
            _call_pointer(function, table, _word(launch, _RECORD), item, scratch.offset(start, I8))
            finished.set(finished.get() + 1)
        with code.when((goal := _word(launch, _GOAL).load(I64)) > -1):
            _add(_word(launch, _DONE), finished.get())
            finished.set(code.number(0))
            _wait(code, _word(launch, _DONE), goal, target)
        status = _word(launch, _STATUS).load(I64)
        with code.when(status > -1), code.when(table.offset(status, PTR).load(PTR).load(I32) > 0):
            code.builder.ret_void()
    code.builder.ret_void()
    return code.function


def _wait(code: Code, counter: Register, goal: Register, target: CpuTarget) -> None:
    builder, looks = code.builder, code.local(code.number(0))
    for after in code.forever():
        now = Register(builder, builder.load_atomic(counter.raw, "acquire", 8, typ=I64))
        code.leave(after, now.compare("==", goal))
        looks.set(looks.get() + 1)
        if target.triple.startswith("x86"):
            call(builder, "llvm.x86.sse2.pause", VOID)
        with code.when(looks.get() > SPINS):
            call(builder, "sched_yield", I32)
        with code.when(looks.get() > SPINS + YIELDS):
            call(builder, "usleep", I32, code.number(20, I32))
