"""Kernels as LLVM IR."""

from collections.abc import Iterable
from typing import Any

from llvmlite import ir

from transroad.codegen.native.algorithms.attention import AttentionLoops, DecodeAttentionLoops
from transroad.codegen.native.algorithms.attention_gradient import AttentionGradientLoops
from transroad.codegen.native.algorithms.base import Algorithm
from transroad.codegen.native.algorithms.dot_product import DotProductLoops
from transroad.codegen.native.algorithms.gemv import GemvLoops
from transroad.codegen.native.algorithms.packed_gemm import PackedGemmLoops
from transroad.codegen.native.algorithms.pointwise import PointwiseLoops
from transroad.codegen.native.algorithms.reduction import ReductionLoops
from transroad.codegen.native.algorithms.sliding_window import SlidingWindowLoops
from transroad.codegen.native.algorithms.swapped_gemm import SwappedGemmLoops
from transroad.codegen.native.algorithms.vnni_gemm import VnniGemmLoops
from transroad.codegen.native.quantized.decoding_gemv import DecodingGemvLoops
from transroad.codegen.native.quantized.integer_gemm import IntegerGemmLoops
from transroad.codegen.native.quantized.quantized_gemm import QuantizedGemmLoops
from transroad.dialects import kernel
from transroad.dialects.kernel import code_schedules, cpu_schedules
from transroad.dialects.syntax import where
from transroad.support.errors import Error
from transroad.support.target import CpuTarget

ALGORITHMS: dict[type[kernel.Schedule], type[Algorithm[Any]]] = {
    cpu_schedules.VectorLoop: PointwiseLoops,
    cpu_schedules.VectorReduction: ReductionLoops,
    cpu_schedules.SlidingWindow: SlidingWindowLoops,
    cpu_schedules.PackedGemm: PackedGemmLoops,
    cpu_schedules.VnniGemm: VnniGemmLoops,
    cpu_schedules.SwappedGemm: SwappedGemmLoops,
    cpu_schedules.DotProduct: DotProductLoops,
    cpu_schedules.Gemv: GemvLoops,
    code_schedules.IntegerGemm: IntegerGemmLoops,
    code_schedules.QuantizedGemm: QuantizedGemmLoops,
    code_schedules.DecodingGemv: DecodingGemvLoops,
    cpu_schedules.PackedAttention: AttentionLoops,
    cpu_schedules.DecodeAttention: DecodeAttentionLoops,
    cpu_schedules.PackedAttentionGradient: AttentionGradientLoops,
}


def algorithms(function: kernel.FuncOp, target: CpuTarget) -> list[Algorithm[Any]]:
    """One for each of its schedules."""
    if not function.is_scheduled_for(kernel.CpuSchedule):
        message = f"the kernel {function.sym_name.data!r} has no schedule for a CPU"
        raise Error(message, where=where(function), hint="run select-cpu-schedules")
    return [ALGORITHMS[type(x)](function, x, target) for x in function.schedules]


def new_module(target: CpuTarget) -> ir.Module:
    module = ir.Module("transroad", ir.Context())
    module.triple = target.triple
    return module


def llvm_source(kernels: Iterable[kernel.FuncOp], target: CpuTarget) -> str:
    module = new_module(target)
    for function in kernels:
        for algorithm, schedule in zip(
            algorithms(function, target), function.schedules, strict=True
        ):
            name = f"{function.sym_name.data}.{schedule.NAME}"
            algorithm.write(module, module.get_unique_name(name))
    return str(module)
