"""Kernels as LLVM IR."""

from collections.abc import Iterable

from llvmlite import ir

from transroad.codegen.native.algorithms.attention import Attention, FewQueries
from transroad.codegen.native.algorithms.base import Algorithm
from transroad.codegen.native.algorithms.dot_product import Dots
from transroad.codegen.native.algorithms.gemv import Sweeps
from transroad.codegen.native.algorithms.packed_gemm import Panels
from transroad.codegen.native.algorithms.pointwise import Pointwise
from transroad.codegen.native.algorithms.reduction import Reduction
from transroad.codegen.native.algorithms.swapped_gemm import Turned
from transroad.codegen.native.algorithms.vnni_gemm import Pairs
from transroad.dialects import kernel
from transroad.support.index import evaluate
from transroad.support.target import CpuTarget

_SCHEDULES: dict[str, tuple[type[Algorithm], ...]] = {
    "pointwise": (Pointwise,),
    "reduction": (Reduction,),
    "contraction": (Pairs, Turned, Dots, Sweeps, Panels),
    "attention": (FewQueries, Attention),
}


def schedules(function: kernel.FuncOp, target: CpuTarget) -> dict[str, Algorithm]:
    """By symbol, in order of preference, all that some shape may need: none is compiled late."""
    *special, general = (kind(function, target) for kind in _SCHEDULES[function.kind.data])
    probes = [dict.fromkeys(function.size_hints, size) for size in (1, 1 << 10)] + [
        function.size_hints
    ]
    shapes = [{a: evaluate(n, sizes) for a, n in function.domain.items()} for sizes in probes]
    needed = [schedule for schedule in special if any(map(schedule.suits, shapes))]
    if function.choice:  # the tuner may find that few rows are better off in panels too
        needed = [schedule for schedule in needed if isinstance(schedule, Panels)]
    if not function.size_hints:
        needed = needed[:1]
    if function.size_hints or not needed:
        needed.append(general)
    return {f"{function.sym_name.data}.{type(x).__name__.lower()}": x for x in needed}


def new_module(target: CpuTarget) -> ir.Module:
    module = ir.Module("transroad", ir.Context())
    module.triple = target.triple
    return module


def llvm_source(kernels: Iterable[kernel.FuncOp], target: CpuTarget) -> str:
    module = new_module(target)
    for function in kernels:
        for symbol, schedule in schedules(function, target).items():
            schedule.write(module, symbol)
    return str(module)
