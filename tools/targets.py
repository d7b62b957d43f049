"""What `transroad-opt -t` can print in place of IR."""

from dataclasses import dataclass
from typing import IO

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.utils.target import Target

from transroad.dialects import kernel
from transroad.support.errors import Error
from transroad.support.target import CPU_TARGETS, GPU_TARGETS, CpuTarget, GpuTarget, named_target
from transroad.transforms.pipeline import scheduler_for


def _kernels(module: ModuleOp, target: CpuTarget | GpuTarget) -> list[kernel.FuncOp]:
    """Those that have no schedule for this kind of target get one."""
    scheduler_for(target).apply(Context(), module)
    if found := list(kernel.kernels(module).values()):
        return found
    raise Error("there is no kernel to print", hint="make some with -p compile, or -p fuse")


@dataclass(frozen=True)
class TritonSource(Target):
    name = "triton"
    target: str = "sm_90"

    def emit(self, ctx: Context, module: ModuleOp, output: IO[str]) -> None:
        from transroad.codegen.triton.emitter import triton_source

        target = named_target(self.target, GPU_TARGETS)
        output.write(triton_source(_kernels(module, target), target))


@dataclass(frozen=True)
class LlvmSource(Target):
    name = "llvm"
    target: str = "avx512"

    def emit(self, ctx: Context, module: ModuleOp, output: IO[str]) -> None:
        from transroad.codegen.native import jit
        from transroad.codegen.native.emitter import llvm_source

        target = named_target(self.target, CPU_TARGETS)
        finish = jit.assembly if isinstance(self, Assembly) else jit.optimized
        output.write(finish(llvm_source(_kernels(module, target), target), target))


@dataclass(frozen=True)
class Assembly(LlvmSource):
    name = "asm"


TARGETS = (TritonSource, LlvmSource, Assembly)
