"""Executes Triton's final GPU IR under ttsem, with checks of bounds and races."""

import ctypes
import tempfile
from typing import NamedTuple

import numpy as np
import ttsem
from triton._C.libtriton import ir, nvidia, passes
from ttsem import ops
from ttsem.pidraces import find_race
from ttsem.races import Access, RaceInterp
from ttsem.values import to_numpy

SPACING = 1 << 40
"""Between the buffers that a kernel sees, so that no overrun of one lands in another."""

# ttsem looks its accesses up in lists, where to compare their arrays would raise.
Access.__eq__ = object.__eq__


@ops.register("ttng.async_tma_copy_global_to_local")
def _copy_whole_tile(interpreter, op, arguments, stock=ops._tma_to_local):
    """ttsem takes a descriptor's box for its tile, but Triton copies a wide tile box by box."""
    descriptor, *_, destination, _ = ops._segments(op, arguments, 6)
    ops._desc(op, descriptor).block_shape = ops._md(op, destination).data.shape
    return stock(interpreter, op, arguments)


class Fault(AssertionError):
    """A kernel did something whose result a GPU does not define."""


class Buffer(NamedTuple):
    name: str
    address: int
    bytes: int
    may_race: bool = False


def with_barriers(ttgir):
    """Allocates shared memory and places its barriers, as Triton does on the way to LLVM."""
    ttsem.mlir.enable_generic_printing()
    context = ir.context()
    ir.load_dialects(context)
    nvidia.load_dialects(context)
    with tempfile.NamedTemporaryFile("w", suffix=".ttgir") as file:
        file.write(ttgir)
        file.flush()
        module = ir.parse_mlir_module(file.name, context)
    manager = ir.pass_manager(context)
    passes.ttgpuir.add_allocate_shared_memory(manager)
    manager.run(module, "allocate")
    allocation = passes.analysis.allocation(module)
    passes.analysis.membar(allocation).run()
    return str(module)


class Executable:
    def __init__(self, binary):
        self.name, self.text = binary.name, with_barriers(binary.ttgir)
        self.module = ttsem.parse(self.text)

    def launch(self, programs, buffers, sizes):
        """Runs the grid on the host memory of `buffers`, and raises a `Fault` if it finds one."""
        memory, grid = Memory(buffers), (programs, 1, 1)
        parameters = self.module.funcs[self.name].regions[0].blocks[0].args
        values = zip([*memory.pointers, *sizes], parameters, strict=True)
        arguments = [np.array(value, to_numpy(type)) for value, (_, type) in values]
        for program in range(programs):
            # To follow each warp is slow, and programs differ little but at the ragged end.
            kind = Warps if program in (0, programs - 1) else ttsem.Interp
            try:
                with np.errstate(all="ignore"):
                    kind(self.module, memory, grid).run(self.name, arguments, (program, 0, 0))
            except ttsem.MemoryFault as fault:
                raise Fault(f"a {fault.kind} out of bounds at {memory.at(fault.addr)}") from fault
            except ttsem.Poison as poison:
                raise Fault(str(poison)) from poison
        memory.check_races(memory.access_log, "programs")


class Memory(ttsem.Memory):
    """Each buffer lies far from the others, as a view of host memory that they may share."""

    def __init__(self, buffers):
        super().__init__()
        self.placed = {(n + 1) * SPACING: buffer for n, buffer in enumerate(buffers)}
        self.pointers = list(self.placed)
        for pointer, buffer in self.placed.items():
            host = (ctypes.c_uint8 * buffer.bytes).from_address(buffer.address)
            self.register(pointer, np.frombuffer(host, np.uint8))
        self.access_log, self.access_budget = [], np.inf

    def locate(self, pointer):
        """The nearest buffer, and the offset from its start."""
        start = min(self.placed, key=lambda start: abs(pointer - start))
        return self.placed[start], pointer - start

    def at(self, pointer):
        buffer, offset = self.locate(pointer)
        return f"byte {offset} of {buffer.name}, which has {buffer.bytes}"

    def check_races(self, log, agents):
        """By host addresses, since an update in place reads and writes through two pointers."""
        accesses = []
        for agent, kind, _, pointers, itemsize, data in log:
            buffer, offset = self.locate(int(pointers[0]))
            if not buffer.may_race:
                addresses = pointers + (buffer.address + offset - pointers[0])
                accesses.append((agent, kind, buffer.name, addresses, itemsize, data))
        if race := find_race(accesses):
            raise Fault(f"a {race.kind} race between {agents}: {race.first} and {race.second}")


class Warps(RaceInterp):
    """One program, whose warps must not race between barriers.

    ttsem follows them in shared memory. In global memory, this finds one that stores what another
    loads.
    """

    def __init__(self, module, memory, grid):
        super().__init__(module, memory, grid, module.attrs["ttg.num-warps"])
        self.step_budget = np.inf
        self.global_logs = {}

    def run(self, *arguments):
        super().run(*arguments)
        assert not self.gaps and not self.layout_gaps, "ttsem cannot read a layout"
        if self.races:
            race = self.races[0]
            first, second = (f"{x.agent}: {x.op[:80]}" for x in (race.first, race.second))
            raise Fault(f"a race in shared memory:\n{first}\n{second}")
        for log in self.global_logs.values():
            self.memory.check_races(log, "warps")

    def eval_op(self, op):
        if op.name == "tt.elementwise_inline_asm":  # RaceInterp would give zeros
            ttsem.Interp.eval_op(self, op)
            return
        super().eval_op(op)
        if op.name == "tt.load":
            self._log_global(op, "r", *map(self.value, op.operands[:2]))
        elif op.name == "tt.store":
            self._log_global(op, "w", *map(self.value, op.operands[::2]))

    def check_op(self, op, operands, results):
        """ttsem's checks of layouts are slow, and test only Triton."""

    def _log_global(self, op, kind, pointers, mask=True):
        type, mask = op.operand_types[0], np.broadcast_to(mask, np.shape(pointers))
        itemsize = np.dtype(to_numpy(type.scalar.elem)).itemsize
        log = self.global_logs.setdefault(self.epoch[self.group], [])
        for warp in range(self.num_warps):
            held = tuple(self.warp_coords(type, warp) or ())
            if (live := np.asarray(pointers)[held][mask[held]]).size:
                log.append((warp, kind, op.text, live, itemsize, None))
