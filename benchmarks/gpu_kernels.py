"""Compiles each workload's kernels for an H100 and an A100, and checks what they are made of.

It needs no GPU, and runs nothing. Weights are random and bfloat16, and batches are the GPU's.
"""

import argparse
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from xdsl.dialects.builtin import ModuleOp

from benchmarks import contenders, training
from benchmarks.models import Model
from benchmarks.workloads import WORKLOADS, Workload
from transroad.codegen.triton.compiler import Binary, remembered
from transroad.codegen.triton.emitter import TritonKernel
from transroad.dialects import ge, kernel
from transroad.dialects.attributes import dtype_of
from transroad.dialects.fingerprint import fingerprint
from transroad.dialects.kernel.access import contiguous_axes
from transroad.dialects.kernel.gpu_schedules import TiledGemv
from transroad.engine.base import Build, Function
from transroad.engine.cache import DiskCache
from transroad.engine.triton import TritonEngine
from transroad.support.errors import Error
from transroad.support.index import Size, terms, var, variables
from transroad.support.target import SM80, SM90, GpuTarget
from transroad.transforms.pipeline import lowering_passes
from transroad.transforms.running import run_passes
from transroad.transforms.scheduling.gpu import SelectGpuSchedules

LAYERS = 3
"""A first, a middle and a last: more would repeat their kernels."""
WIDE_BYTES, WIDE_ELEMENTS = 16, 8
"""A load is wide if it has either."""


@dataclass
class _Lowered(BaseException):
    """Ends a build before anything is allocated or run."""

    module: ModuleOp


class _Lowering(TritonEngine):
    def build_graph(
        self, module: ModuleOp, variables: Mapping[str, Tensor], host: Mapping[str, Function]
    ) -> Build:
        if ge.declared_variables(module):
            run_passes(module, lowering_passes(self.target))
            raise _Lowered(module)
        return super().build_graph(module, variables, host)  # it refreshes a derived variable


def kernels_of(workload: Workload) -> list[kernel.FuncOp]:
    """The distinct kernels that a Session launches on each call."""
    source = workload.model
    if isinstance(source, Model) and "num_hidden_layers" in source.config:
        source = replace(source, config={**source.config, "num_hidden_layers": LAYERS})
    workload = replace(workload, model=source, cpu_batch=workload.gpu_batch)
    model, inputs = workload.load("cpu", random_weights=True)
    inputs = {name: x.bfloat16() if x.is_floating_point() else x for name, x in inputs.items()}
    in_session = training.in_session if workload.trains else contenders.in_session
    try:
        in_session(model.to(torch.bfloat16), inputs, "cpu", engine=_Lowering)()
    except _Lowered as lowered:
        return list({fingerprint(x): x for x in kernel.kernels(lowered.module).values()}.values())
    raise AssertionError("the workload has no variables")


def compiled(func: kernel.FuncOp, target: GpuTarget) -> tuple[TritonKernel, Binary]:
    """Raises `Error` if it does not compile, or does not fit in shared memory."""
    func.schedules = SelectGpuSchedules.for_target(target).select(func)
    plan = TritonKernel(func, target)
    variant = plan.variants.choose(func.size_hints)
    return plan, remembered(plan, variant, DiskCache.from_environment().remember)


def faults(plan: TritonKernel, binary: Binary) -> Iterator[str]:
    """How a kernel that was compiled for an H100 falls short."""
    if binary.spill_bytes:
        yield f"spills {binary.spill_bytes} bytes"
    if binary.shared_bytes > plan.target.shared_bytes:
        yield "does not fit in shared memory"
    products = [*plan.func.find(kernel.ContractOp), *_attentions(plan)]
    if isinstance(plan.schedule, TiledGemv):
        yield from _narrow_weights(plan, binary)
    elif products:
        is_narrow = dtype_of(products[0].operands[0].type).itemsize == 2
        due = "wgmma" if is_narrow and (plan.grid["m"].block or 1) >= 64 else "mma"
        if due not in _tensor_cores(binary):
            yield f"no {due}"
        yield from _waiting_loads(plan, binary)
    else:
        yield from _narrow_loads(plan, binary)


def _attentions(plan: TritonKernel) -> list[kernel.AttendOp | kernel.AttendGradientOp]:
    return [*plan.func.find(kernel.AttendOp), *plan.func.find(kernel.AttendGradientOp)]


def _waiting_loads(plan: TritonKernel, binary: Binary) -> Iterator[str]:
    """Each matrix that a loop reads must come by asynchronous copies, and so by no plain load."""
    along = plan.func.accesses().along
    looped = {axis.name for axis in plan.grid.axes if axis.is_serial and axis.blocks != 1}
    bias = {op.bias for op in _attentions(plan)}
    for name, loads, width in _reads(plan, binary):
        axes = [along[op.result] & set("mnkj") for op in loads if op.result not in bias]
        if width and any(len(x) > 1 and not looped.isdisjoint(x) for x in axes):
            yield f"waits for {name}, {width} bytes at a time"
    if looped and "cp.async" not in binary.ptx:
        yield "no asynchronous copies"


def _narrow_loads(plan: TritonKernel, binary: Binary) -> Iterator[str]:
    for name, loads, width in _reads(plan, binary):
        itemsize = dtype_of(loads[0].result.type).itemsize
        count = min(WIDE_BYTES // itemsize, WIDE_ELEMENTS)
        may_be_wide = all(_may_be_wide(op, plan.func.domain, count) for op in loads)
        if may_be_wide and width < count * itemsize:
            yield f"loads {name} {width} bytes at a time"


def _narrow_weights(plan: TritonKernel, binary: Binary) -> Iterator[str]:
    """A GEMV has nothing to do but to read its weight."""
    along = plan.func.accesses().along
    for name, loads, width in _reads(plan, binary):
        if any(along[op.result] >= {"n", "k"} for op in loads) and width < WIDE_BYTES:
            yield f"loads {name} {width} bytes at a time"


def _reads(plan: TritonKernel, binary: Binary) -> Iterator[tuple[str, list[kernel.LoadOp], int]]:
    """Each pointer that is read, its loads, and the bytes in its narrowest plain load, or 0."""
    func, program = plan.func, plan.emit(uses_ptx=plan.uses_ptx)
    widths = _load_widths(binary, program.source)
    for buffer, parameter in zip(func.buffers, program.parameters, strict=False):
        if loads := [op for op in func.find(kernel.LoadOp) if op.buffer is buffer]:
            yield parameter.name, loads, widths.get(parameter.name, 0)


def _may_be_wide(load: kernel.LoadOp, domain: Mapping[str, Size], count: int) -> bool:
    """Whether `load` moves along whole, aligned runs of `count` elements.

    One that is the same along the innermost axis gives a thread one value for many elements.
    """
    names = [name for name, extent in domain.items() if extent != 1]
    if not (contiguous := contiguous_axes(load, domain)) or names[-1] not in variables(load.offset):
        return False
    rest = load.offset
    run: Size = 1
    for name in reversed(names[: names.index(contiguous[-1]) + 1]):
        # A run does not go on from a reduced axis into a kept one.
        if terms(rest).get((name,)) != run or name[0] != contiguous[-1][0]:
            break
        rest, run = rest - run * var(name), run * domain[name]
    return run % count == 0 and rest % count == 0


def _load_widths(binary: Binary, source: str) -> dict[str, int]:
    """The bytes in the narrowest load through each pointer, found by the line that it came from."""
    lines, line = source.splitlines(), ""
    widths: dict[str, int] = {}
    pattern = r"\.loc\s+1 (\d+)|ld\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s"
    # Newer versions of Triton count on through the lines of inline assembly.
    ptx = re.sub(r"(?s)begin inline asm.*?end inline asm", _without_locations, binary.ptx)
    for number, count, bits in re.findall(pattern, ptx):
        if number:
            line = lines[int(number) - 1]
        elif pointer := re.search(r"tl\.load\((?:tl\.broadcast_to\()?(\w+)", line):
            width = int(count or 1) * int(bits) // 8
            widths[pointer[1]] = min(width, widths.get(pointer[1], width))
    return widths


def _without_locations(assembly: re.Match[str]) -> str:
    return re.sub(r"\.loc\s.*", "", assembly[0])


def _tensor_cores(binary: Binary) -> str:
    return "wgmma" if "wgmma.mma_async" in binary.ptx else "mma" * ("mma.sync" in binary.ptx)


def _row(name: str, kind: str, *facts: object) -> str:
    return f"{name:36.36} {kind:11} " + " ".join(f"{fact:>9}" for fact in facts)


def check(func: kernel.FuncOp) -> bool:
    """Prints the kernel's row, and tells whether it passes."""
    facts: list[object] = []
    found: list[str] = []
    target = SM90
    try:
        plan, binary = compiled(func, target)
        found += faults(plan, binary)
        widest = max((width for _, _, width in _reads(plan, binary)), default=0) or "-"
        facts += [plan.programs(func.size_hints), _tensor_cores(binary) or "-"]
        facts += ["yes" if "cp.async" in binary.ptx else "-", widest]
        facts += [binary.registers, binary.shared_bytes]
        facts += [compiled(func, target := SM80)[1].shared_bytes]
    except Error as error:
        found.append(f"sm_{target.capability}: {str(error).splitlines()[0]}")
    print(_row(func.sym_name.data, func.kind, *facts), "", "; ".join(found) or "ok", flush=True)
    if found:
        print(f"  over [{', '.join(f'{axis} < {n}' for axis, n in func.domain.items())}]")
    return not found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_kernels", description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", metavar="WORKLOAD", help=f"default: {', '.join(WORKLOADS)}"
    )
    names = parser.parse_args().workloads or list(WORKLOADS)
    if unknown := [name for name in names if name not in WORKLOADS]:
        parser.error(f"no workload {unknown[0]!r}: choose from {', '.join(WORKLOADS)}")
    headings = "programs", "cores", "async", "load B", "registers", "shared B", "on sm_80"
    failed = []
    for name in names:
        print(_row(name, "kind", *headings), flush=True)
        passes = [check(func) for func in kernels_of(WORKLOADS[name])]
        print(f"{name}: {sum(passes)} of {len(passes)} kernels pass\n")
        failed += [name] * (not all(passes))
    if failed:
        sys.exit(f"Kernels fall short in: {', '.join(failed)}")


if __name__ == "__main__":
    main()
