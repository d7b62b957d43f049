"""What `transroad-opt -t` can print in place of IR."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO, ClassVar, TypeVar

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.utils.target import Target

from transroad.dialects import ge, kernel
from transroad.dialects.attributes import spec_of
from transroad.dialects.ge.encoding import encode
from transroad.dialects.ge.graph import GraphBuilder
from transroad.dialects.safety import make_safe
from transroad.dialects.stages import has_tasks, target_of
from transroad.support.errors import Error
from transroad.support.target import CPU_TARGETS, GPU_TARGETS, GpuTarget, named_target
from transroad.transforms.pipeline import (
    graph_passes,
    remaining_passes,
    scheduler_for,
)
from transroad.transforms.running import run_passes
from transroad.transforms.variables.storage import StoragePlan

T = TypeVar("T")


def _chosen(given: str | None, module: ModuleOp, targets: Mapping[str, T], default: str) -> T:
    attached = target_of(module)
    return named_target(given or (attached if attached in targets else None) or default, targets)


def _check_has_kernels(module: ModuleOp) -> None:
    if not kernel.kernels(module) and not has_tasks(module) and target_of(module) is None:
        raise Error("there is no kernel to print", hint="make some with -p compile, or -p fuse")


@dataclass(frozen=True)
class TritonSource(Target):
    name = "triton"
    target: str | None = None
    trusts_kernels: ClassVar[bool] = False

    def emit(self, ctx: Context, module: ModuleOp, output: IO[str]) -> None:
        from transroad.codegen.triton.standalone.module import standalone_source

        target = _chosen(self.target, module, GPU_TARGETS, "sm_90")
        _check_has_kernels(module)
        if not self.trusts_kernels:
            make_safe(module)
        fillers = {name: x.refresh for name, x in StoragePlan.of(module).derived.items()}
        fillers |= {name: _encoder(op, target) for name, op in ge.encoded_variables(module).items()}
        for each in (module, *fillers.values()):
            run_passes(each, remaining_passes(each, target, streams=1))
        output.write(standalone_source(module, fillers, target))


@dataclass(frozen=True)
class FreshTritonSource(TritonSource):
    """For kernels that this run's passes have made, and so nobody has edited."""

    trusts_kernels: ClassVar[bool] = True


def _encoder(record: ge.EncodedOp, target: GpuTarget) -> ModuleOp:
    graph, spec = GraphBuilder(), spec_of(record.declared)
    value = graph.input("value", spec.dtype, spec.shape)
    module = graph.finish(*encode(value, record.encoding.data))
    run_passes(module, graph_passes(target))
    return module


@dataclass(frozen=True)
class LlvmSource(Target):
    name = "llvm"
    target: str | None = None

    def emit(self, ctx: Context, module: ModuleOp, output: IO[str]) -> None:
        from transroad.codegen.native import jit
        from transroad.codegen.native.emitter import llvm_source

        target = _chosen(self.target, module, CPU_TARGETS, _by_lanes(module))
        _check_has_kernels(module)
        scheduler_for(target).apply(ctx, module)
        finish = jit.assembly if isinstance(self, Assembly) else jit.optimized
        output.write(finish(llvm_source(kernel.kernels(module).values(), target), target))


def _by_lanes(module: ModuleOp) -> str:
    """The plainest target whose vectors are as wide as the schedules'."""
    schedules = (x for op in kernel.kernels(module).values() for x in op.schedules)
    lanes = max((x.lanes for x in schedules if isinstance(x, kernel.CpuSchedule)), default=16)
    return next(name for name, target in CPU_TARGETS.items() if target.lanes == lanes)


@dataclass(frozen=True)
class Assembly(LlvmSource):
    name = "asm"


TARGETS = (TritonSource, LlvmSource, Assembly)
