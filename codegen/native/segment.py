"""Runs many kernels in one native call and one parallel region.

Each thread walks the list of launches. It takes the items of its own share of a launch, then what
the others have left of theirs, and waits until all are done. Shares follow the order of the rows,
so a thread mostly reads what it wrote itself, from its own cache. It waits for work and not for
threads, so a thread that has no core and holds no item delays nobody.

Launches with no barrier between them, such as those for a query, key and value, are waited for as
one. A fault ends the segment, so that what follows writes to no variable.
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
_TABLE, _SCRATCH, _SCRATCH_BYTES, _THREADS, _PARALLEL, _LAUNCHES = range(6)
_COUNTERS, _ROW, _ARRIVED, _HEADER = range(6, 10)
_FUNCTION, _ITEMS, _LENGTH, _STATUS, _GOAL, _RECORD = range(6)

# Its counters have a column for each launch: a row of items done, and for each thread one of items
# taken from its share. A spare cache line keeps the rows apart.
_LINE_WORDS = 8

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
        row = len(launches) + _LINE_WORDS
        counters = array("q", [0]) * (row * (1 + team))
        words = array("q", [table, scratch, scratch_bytes, team, self._parallel, len(launches)])
        words.extend([counters.buffer_info()[0], row, 0])
        waiting = 0
        for number, (launch, slots) in enumerate(launches):
            waiting += launch.items
            goal, waiting = (-1, waiting) if number + 1 in overlapping else (waiting, 0)
            record = [*slots, *launch.numbers]
            length, status = _RECORD + len(record), slots[-1] if launch.has_checks else -1
            words.extend([launch.address, launch.items, length, status, goal, *record])
        run = partial(_Entry(self._loaded_code.address("run")), words.buffer_info()[0])
        vars(run)["owned"] = self, words, counters, launches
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


def _each_launch(code: Code, segment: Register) -> Iterator[tuple[Register, Register]]:
    """Each with the top of its column of counters."""
    cursor, counters = code.local(_word(segment, _HEADER)), _word(segment, _COUNTERS).load(PTR)
    for number in code.loop(code.name(_word(segment, _LAUNCHES).load(I64))):
        launch = cursor.get()
        yield launch, counters.offset(code.index(number), I64)
        cursor.set(launch.offset(_word(launch, _LENGTH).load(I64), I64))


def _write_entry(module: ir.Module, worker: ir.Function) -> None:
    code = Code(module, "run", [PTR], 1)
    (segment,) = code.arguments
    _word(segment, _ARRIVED).store(code.number(0))
    threads, row = (_word(segment, field).load(I64) for field in (_THREADS, _ROW))
    counters = _word(segment, _COUNTERS).load(PTR)
    for counter in code.loop(code.name(row * (threads + 1))):
        counters.offset(code.index(counter), I64).store(code.number(0))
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
    threads, row = (_word(segment, field).load(I64) for field in (_THREADS, _ROW))
    for launch, done in _each_launch(code, segment):
        function, items = (_word(launch, field).load(I64) for field in (_FUNCTION, _ITEMS))
        for turn in code.loop(code.name(threads)):
            owner = (thread + code.index(turn)).apply("urem", threads)
            first, end = ((items * x + threads - 1) / threads for x in (owner, owner + 1))
            for item in _taken(code, done.offset((owner + 1) * row, I64), end - first):
                arguments = table, _word(launch, _RECORD), first + item, scratch.offset(start, I8)
                _call_pointer(function, *arguments)
                finished.set(finished.get() + 1)
        with code.when((goal := _word(launch, _GOAL).load(I64)) > -1):
            with code.when(finished.get() > 0):
                _add(done, finished.get())
            finished.set(code.number(0))
            _wait(code, done, goal, target)
        status = _word(launch, _STATUS).load(I64)
        with code.when(status > -1), code.when(table.offset(status, PTR).load(PTR).load(I32) > 0):
            code.builder.ret_void()
    code.builder.ret_void()
    return code.function


def _taken(code: Code, counter: Register, count: Register) -> Iterator[Register]:
    """It looks first, since to look leaves the counter in its owner's cache."""
    for after in code.forever():
        code.leave(after, _look(counter).compare(">=", count))
        item = _add(counter, code.number(1))
        code.leave(after, item.compare(">=", count))
        yield item


def _look(counter: Register) -> Register:
    builder = counter.builder
    return Register(builder, builder.load_atomic(counter.raw, "acquire", 8, typ=I64))


def _wait(code: Code, counter: Register, goal: Register, target: CpuTarget) -> None:
    builder, looks = code.builder, code.local(code.number(0))
    for after in code.forever():
        code.leave(after, _look(counter).compare("==", goal))
        looks.set(looks.get() + 1)
        if target.triple.startswith("x86"):
            call(builder, "llvm.x86.sse2.pause", VOID)
        with code.when(looks.get() > SPINS):
            call(builder, "sched_yield", I32)
        with code.when(looks.get() > SPINS + YIELDS):
            call(builder, "usleep", I32, code.number(20, I32))
