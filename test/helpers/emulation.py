"""A native engine whose NEON kernels run under qemu-user, each launch in a process of its own."""

import ctypes
import struct
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from transroad.codegen.native.emitter import algorithms, new_module
from transroad.codegen.native.jit import object_code
from transroad.dialects import kernel
from transroad.dialects.attributes import dtype_of
from transroad.engine.compiling import CompilingEngine
from transroad.runtime.devices.native import NativeDevice
from transroad.support.index import evaluate
from transroad.support.target import ByteDots

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
STATUS_BYTES = 4


@cache
def _folder():
    return TemporaryDirectory()


@cache
def _driver():
    path, source = f"{_folder().name}/driver.o", Path(__file__).with_suffix(".c")
    subprocess.run([COMPILER, "-O1", "-c", source, "-o", path], check=True)
    return path


@cache
def _program(source, target):
    path = f"{_folder().name}/kernel{_program.cache_info().currsize}"
    Path(f"{path}.o").write_bytes(object_code(source, target))
    subprocess.run([COMPILER, "-static", _driver(), f"{path}.o", "-lm", "-o", path], check=True)
    return path


@dataclass(frozen=True)
class EmulatedLaunch:
    command: list
    items: int
    numbers: list
    lengths: list
    """The bytes of each buffer."""
    own_scratch_bytes: int
    has_checks: bool
    scratch_bytes: int = 0

    def run(self, addresses):
        """Buffers that overlap travel as one block."""
        spans, blocks = [(x, x + n) for x, n in zip(addresses, self.lengths, strict=True)], []
        for start, end in sorted(spans):
            if blocks and (start < blocks[-1][1] or start == blocks[-1][0]):
                blocks[-1][1] = max(blocks[-1][1], end)
            else:
                blocks.append([start, end])
        words = [self.items, self.own_scratch_bytes, len(blocks), len(spans), len(self.numbers)]
        words += [end - start for start, end in blocks]
        for address, _ in spans:
            number = max(i for i, (start, _) in enumerate(blocks) if start <= address)
            words += [number, address - blocks[number][0]]
        contents = [ctypes.string_at(start, end - start) for start, end in blocks]
        job = struct.pack(f"{len(words) + len(self.numbers)}q", *words, *self.numbers)
        done = subprocess.run(self.command, input=b"".join([job, *contents]), capture_output=True)
        assert not done.returncode, done.stderr
        position = 0
        for (start, _), old in zip(blocks, contents, strict=True):
            if (new := done.stdout[position : position + len(old)]) != old:
                ctypes.memmove(start, new, len(new))
            position += len(old)


class EmulatedKernel:
    def __init__(self, function, target):
        self.function, self.target = function, target
        self.algorithms, self.programs = algorithms(function, target), {}

    def bind(self, sizes, is_deterministic, threads=1):
        function, target = self.function, self.target
        extents = {axis: evaluate(extent, sizes) for axis, extent in function.domain.items()}
        algorithm = next(x for x in self.algorithms if x.schedule.takes(extents))
        if algorithm not in self.programs:
            algorithm.write(module := new_module(target), "item")
            self.programs[algorithm] = _program(str(module), target)
        work = algorithm.partition(extents, threads)
        numbers = [sizes[name] for name in function.size_hints]
        numbers += [work.parameters[name] for name in algorithm.PARAMETERS]
        types = [buffer.type for buffer in function.buffers]
        lengths = [evaluate(x.span.data[0], sizes) * dtype_of(x.element).itemsize for x in types]
        has_checks = bool(function.find(kernel.CheckOp))
        cpu = "max" if target.byte_dots is ByteDots.sdot else "cortex-a57"  # which has no `sdot`
        return EmulatedLaunch(
            [EMULATOR, "-cpu", cpu, self.programs[algorithm]],
            work.items,
            numbers,
            lengths + [STATUS_BYTES] * has_checks,
            4 * evaluate(algorithm.scratch_offsets()[-1], {**sizes, **work.parameters}),
            has_checks,
        )


class EmulatedLinker:
    def link(self, launches, table, scratch, threads, overlapping=()):
        def run():
            for launch, slots in launches:
                addresses = [ctypes.c_int64.from_address(table + 8 * x).value for x in slots]
                if launch.items:
                    launch.run(addresses)
                if launch.has_checks and ctypes.c_int32.from_address(addresses[-1]).value:
                    return

        return run


class EmulatedEngine(CompilingEngine):
    name = "emulated"

    def __init__(self, target):
        self.target = target

    def initialize(self, place, options):
        super().initialize(place, options)
        self.device = NativeDevice(EmulatedLinker())

    def compile_kernels(self, functions):
        return [EmulatedKernel(function, self.target) for function in functions]
