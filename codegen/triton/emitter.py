"""Kernels as Triton source. Nothing here imports Triton."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from textwrap import indent
from typing import TypeAlias

from xdsl.ir import Attribute

from transroad.codegen.triton import descriptors, kinds, prelude, ptx, quantized
from transroad.codegen.triton.body import STATUS, Body
from transroad.codegen.triton.grid import grid_of
from transroad.codegen.triton.indexer import Indexer, block
from transroad.codegen.triton.variants import Variant, Variants
from transroad.codegen.triton.writer import Namespace, SourceWriter
from transroad.dialects import kernel
from transroad.dialects.attributes import dtype_of
from transroad.dialects.kernel.access import is_gelu_curve
from transroad.dialects.kernel.gpu_schedules import (
    FP8_CAPABILITY,
    WARP_THREADS,
    CodeMatmul,
    FlashAttention,
    QuantizedMatmul,
    TiledDecodingGemv,
    TiledMatmul,
    may_round,
)
from transroad.dialects.syntax import where
from transroad.support.dtypes import DType
from transroad.support.errors import Error
from transroad.support.index import evaluate
from transroad.support.target import GpuTarget
from transroad.support.utils.lazy import cached_property

MOST_PROGRAMS = (1 << 31) - 1
THREAD_REGISTERS, PROGRAM_REGISTERS = 255, 1 << 16
_LIBDEVICE_OPS = ("math.", "kernel.fmod")

Launch: TypeAlias = Callable[[int, Sequence[int]], None]
"""Takes a stream's handle, and an address for each buffer and then for any status word."""


@dataclass(frozen=True)
class KernelParameter:
    name: str
    type: str
    """As in Triton's signatures, such as `*bf16` or `i32`."""
    is_aligned: bool


@dataclass(frozen=True)
class Emitted:
    """One variant of a kernel. It takes its buffers, then any status word, then its sizes."""

    name: str
    definition: str
    parameters: tuple[KernelParameter, ...]

    @property
    def source(self) -> str:
        return prelude.module(self.definition)


class TritonKernel:
    """A kernel with its schedule for a target: what all its variants and launches share."""

    def __init__(self, func: kernel.FuncOp, target: GpuTarget, is_deterministic: bool = False):
        self.func, self.target = func, target
        if not func.is_scheduled_for(kernel.GpuSchedule):
            raise self.error("has no schedule for a GPU", "run select-gpu-schedules")
        usable = (x for x in func.schedules if is_deterministic or x.is_general)
        self.schedule = next(usable)
        has_fp8 = target.capability >= FP8_CAPABILITY
        if isinstance(self.schedule, QuantizedMatmul) and not may_round(func.accesses(), has_fp8):
            message = f"multiplies fp8, which sm_{target.capability} does not have"
            raise self.error(message, "use the schedule decoding_matmul")
        self.grid = grid_of(func, self.schedule)
        self.variants = Variants(func, self.grid)
        self.has_status = bool(func.find(kernel.CheckOp))
        self.has_descriptors = isinstance(self.schedule, TiledMatmul) and self.schedule.descriptors
        self.uses_ptx = target.capability >= ptx.CAPABILITY
        """Whether it does once compiled."""
        self.address_count = len(func.buffers) + self.has_status
        self._size_names, self._programs = tuple(func.size_hints), self.grid.programs

    @cached_property
    def deterministic(self) -> "TritonKernel":
        """One that gives the same bits on every run."""
        if self.func.schedules[0].is_general:
            return self
        return TritonKernel(self.func, self.target, is_deterministic=True)

    @property
    def options(self) -> dict[str, int]:
        """For Triton's compiler."""
        math = [op for op in self.func.body.block.ops if op.name.startswith(_LIBDEVICE_OPS)]
        is_gelu = bool(math) and all(map(is_gelu_curve, math))
        options = {
            "num_warps": self.grid.warps,
            "num_stages": self.grid.stages,
            # In a softmax, fma(x, scale, -peak) is not 0 at the peak, which was rounded.
            "enable_fp_fusion": False,
            # PyTorch keeps subnormals. Softmax and GELU need none, so exp2 is one instruction.
            "enable_reflect_ftz": is_gelu or isinstance(self.schedule, FlashAttention),
        }
        if isinstance(self.schedule, CodeMatmul):
            # Without a limit, ptxas spills a few registers if one more program then fits.
            threads = self.grid.warps * WARP_THREADS
            options["maxnreg"] = min(THREAD_REGISTERS, PROGRAM_REGISTERS // threads)
        return options

    def named_sizes(self, sizes: Mapping[str, int] | Iterable[int]) -> dict[str, int]:
        """The kernel's sizes in order, from their values by name or by position."""
        names = self._size_names
        values = [sizes.get(n, -1) for n in names] if isinstance(sizes, Mapping) else [*sizes]
        if len(values) != len(names) or min(values, default=0) < 0:
            hint = f"give a value of 0 or more for each of [{', '.join(names)}]"
            raise self.error(f"cannot take the sizes {sizes}", hint)
        return dict(zip(names, values, strict=True))

    def programs(self, sizes: Mapping[str, int]) -> int:
        if (count := evaluate(self._programs, sizes)) > MOST_PROGRAMS:
            raise self.error(f"needs {count} programs, more than a grid holds", "split the batch")
        return min(count, self.grid.persistent or count)

    def wrong_addresses(self, count: int) -> Error:
        hint = "give one for each buffer"
        if self.has_status:
            hint += ", and then the status word's"
        return self.error(f"takes {self.address_count} addresses, not {count}", hint)

    def error(self, message: str, hint: str) -> Error:
        name = self.func.sym_name.data
        return Error(f"the kernel {name!r} {message}", where=where(self.func), hint=hint)

    def emit(
        self,
        variant: Variant | None = None,
        names: Namespace | None = None,
        stages: int | None = None,
        uses_ptx: bool = False,
    ) -> Emitted:
        """By default, the variant for the typical sizes. Its name is not yet one of `names`.

        `stages` replaces the schedule's, which a loop that prefetches has in its source.
        One that `uses_ptx` cannot be interpreted. It may be started while those before it end.
        """
        func, grid = self.func, replace(self.grid, stages=stages) if stages else self.grid
        variant = variant or self.variants.choose(func.size_hints)
        axes = [name for axis in grid.axes for name in (axis.name, block(axis.name))]
        code = SourceWriter(Namespace([*prelude.GLOBALS, STATUS, *self._size_names, *axes]))
        indexer = Indexer(code, grid, variant)
        body = Body(func, indexer)
        indexer.begin()
        # They need an aligned buffer, and 32-bit sizes.
        described = descriptors.declare(body) if self.has_descriptors and variant.is_fast else {}
        with indexer.program():
            if described:
                kinds.contraction(body, described)
            elif isinstance(self.schedule, CodeMatmul | TiledDecodingGemv):
                quantized.write(body, self.schedule, uses_ptx)
            else:
                kinds.write(body, self.schedule)
        body.finish()

        parameters = [
            KernelParameter(pointer, _pointer_type(buffer.type), variant.is_fast)
            for buffer, pointer in body.pointers.items()
        ]
        if self.has_status:
            parameters.append(KernelParameter(STATUS, "*i32", False))
        index_type = "i32" if variant.is_fast else "i64"
        parameters += [
            KernelParameter(n, index_type, n in variant.multiples) for n in self._size_names
        ]
        name = (names or Namespace(prelude.GLOBALS)).fresh(func.sym_name.data)
        domain = ", ".join(f"{axis} < {extent}" for axis, extent in func.domain.items())
        count = f"min({self._programs}, {grid.persistent})" if grid.persistent else self._programs
        lines = [
            f"# {func.kind} over [{domain}]",
            f"# grid=({count},), num_warps={grid.warps}, num_stages={grid.stages}",
            *([ptx.WAIT] if uses_ptx else []),
            *code.lines,
        ]
        # Without a type, a launch from Python would make a size of 1 a constant.
        types = dict.fromkeys(self._size_names, f": tl.int{index_type[1:]}")
        listed = ", ".join(x.name + types.get(x.name, "") for x in parameters)
        header = f"@triton.jit\ndef {name}({listed}):\n"
        return Emitted(name, header + indent("\n".join(lines), "    ") + "\n", tuple(parameters))


def triton_source(funcs: Iterable[kernel.FuncOp], target: GpuTarget) -> str:
    """A Python module that defines each kernel, in the variant for its typical sizes."""
    names = Namespace(prelude.GLOBALS)
    return prelude.module(
        *(TritonKernel(func, target).emit(names=names).definition for func in funcs)
    )


def _pointer_type(buffer: Attribute) -> str:
    assert isinstance(buffer, kernel.BufferType)
    dtype = dtype_of(buffer.element)
    if dtype is DType.bfloat16:
        return "*bf16"
    return f"*{'fp' if dtype.is_float else 'i'}{dtype.bits}"
