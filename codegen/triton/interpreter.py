"""Runs kernels on host memory in Triton's interpreter: slow, and meant for checking.

The interpreter works by rewiring `triton.language`, so that is done for one launch at a time,
under a lock, and then undone.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from transroad.codegen.triton.emitter import KernelParameter, Launch, TritonKernel
from transroad.codegen.triton.interpreter_patches import Libdevice, interpreting
from transroad.codegen.triton.loader import LANGUAGE_LOCK, load
from transroad.codegen.triton.variants import GENERAL, Variant, is_aligned
from transroad.dialects import kernel
from transroad.support.target import GpuTarget


class InterpretedKernel:
    """The source, tiles and variants that a GPU would run. A launch is over when it returns."""

    def __init__(self, func: kernel.FuncOp, target: GpuTarget):
        self._triton_kernel = TritonKernel(func, target)
        self._loaded: dict[
            tuple[TritonKernel, Variant], tuple[JITFunction, Sequence[KernelParameter]]
        ] = {}

    def bind(
        self, sizes: Mapping[str, int] | Iterable[int], is_deterministic: bool = False
    ) -> Launch:
        triton_kernel = (
            self._triton_kernel.deterministic if is_deterministic else self._triton_kernel
        )
        named = triton_kernel.named_sizes(sizes)
        programs = triton_kernel.programs(named)
        best = self._load(triton_kernel, triton_kernel.variants.choose(named)) if programs else None

        def launch(stream: int, addresses: Sequence[int]) -> None:
            if len(addresses) != triton_kernel.address_count:
                raise triton_kernel.wrong_addresses(len(addresses))
            if best:
                is_best = is_aligned(addresses[: len(triton_kernel.func.buffers)])
                variant = best if is_best else self._load(triton_kernel, GENERAL)
                _run(*variant, programs, [*addresses, *named.values()])

        return launch

    def _load(
        self, triton_kernel: TritonKernel, variant: Variant
    ) -> tuple[JITFunction, Sequence[KernelParameter]]:
        if (triton_kernel, variant) not in self._loaded:
            emitted = triton_kernel.emit(variant)
            namespace = load(emitted)
            namespace["libdevice"] = Libdevice()
            self._loaded[triton_kernel, variant] = namespace[emitted.name], emitted.parameters
        return self._loaded[triton_kernel, variant]


def _run(
    function: JITFunction,
    parameters: Sequence[KernelParameter],
    programs: int,
    values: Sequence[int],
) -> None:
    builder = interpreter.interpreter_builder
    with LANGUAGE_LOCK, interpreting(function), np.errstate(all="ignore"):
        arguments = list(map(_argument, parameters, values))
        builder.set_grid_dim(programs, 1, 1)
        for program in range(programs):
            builder.set_grid_idx(program, 0, 0)
            function.fn(*arguments)


def _argument(parameter: KernelParameter, value: int) -> Any:
    type = tl.str_to_ty(parameter.type, None)
    data = np.array([value], dtype=np.uint64 if type.is_ptr() else type.name)
    return tl.tensor(interpreter.TensorHandle(data, type), type)
