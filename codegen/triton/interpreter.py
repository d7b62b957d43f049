"""Runs kernels on host memory in Triton's interpreter: slow, and meant for checking.

This is the only module that touches Triton's private parts. The interpreter works by rewiring
`triton.language`, so that is done for one launch at a time, under a lock, and then undone.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import triton.language as tl
from numpy.typing import NDArray
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from transroad.codegen.triton.emitter import KernelParameter, Launch, TritonKernel
from transroad.codegen.triton.loader import LANGUAGE_LOCK, load
from transroad.codegen.triton.variants import GENERAL, Variant, is_aligned
from transroad.dialects import kernel
from transroad.support.target import GpuTarget


class InterpretedKernel:
    """The source, tiles and variants that a GPU would run. A launch is over when it returns."""

    def __init__(self, func: kernel.FuncOp, target: GpuTarget):
        self._plan = TritonKernel(func, target)
        self._loaded: dict[
            tuple[TritonKernel, Variant], tuple[JITFunction, Sequence[KernelParameter]]
        ] = {}

    def bind(
        self, sizes: Mapping[str, int] | Iterable[int], is_deterministic: bool = False
    ) -> Launch:
        plan = self._plan.deterministic if is_deterministic else self._plan
        named = plan.named_sizes(sizes)
        programs = plan.programs(named)
        best = self._load(plan, plan.variants.choose(named)) if programs else None

        def launch(stream: int, addresses: Sequence[int]) -> None:
            if len(addresses) != plan.address_count:
                raise plan.wrong_addresses(len(addresses))
            if best:
                is_best = is_aligned(addresses[: len(plan.func.buffers)])
                variant = best if is_best else self._load(plan, GENERAL)
                _run(*variant, programs, [*addresses, *named.values()])

        return launch

    def _load(
        self, plan: TritonKernel, variant: Variant
    ) -> tuple[JITFunction, Sequence[KernelParameter]]:
        if (plan, variant) not in self._loaded:
            emitted = plan.emit(variant)
            namespace = load(emitted)
            namespace["libdevice"] = _Libdevice()
            self._loaded[plan, variant] = namespace[emitted.name], emitted.parameters
        return self._loaded[plan, variant]


def _run(
    function: JITFunction,
    parameters: Sequence[KernelParameter],
    programs: int,
    values: Sequence[int],
) -> None:
    builder = interpreter.interpreter_builder
    with LANGUAGE_LOCK, _interpreting(function), np.errstate(all="ignore"):
        arguments = list(map(_argument, parameters, values))
        builder.set_grid_dim(programs, 1, 1)
        for program in range(programs):
            builder.set_grid_idx(program, 0, 0)
            function.fn(*arguments)


def _argument(parameter: KernelParameter, value: int) -> Any:
    type = tl.str_to_ty(parameter.type, None)
    data = np.array([value], dtype=np.uint64 if type.is_ptr() else type.name)
    return tl.tensor(interpreter.TensorHandle(data, type), type)


@contextmanager
def _interpreting(function: JITFunction) -> Iterator[None]:
    builder = interpreter.interpreter_builder
    cast, dot, binary = builder.cast_impl, builder.create_dot, builder.binary_op

    def widened(handle: Any) -> Any:
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        single = (handle.data.astype(np.uint32) << 16).view(np.float32)
        return interpreter.TensorHandle(single, tl.float32)

    def rounding_cast(handle: Any, type: Any) -> Any:
        if type.scalar != tl.bfloat16:
            return cast(widened(handle), type)
        return interpreter.TensorHandle(_to_bfloat16(widened(handle).data), tl.bfloat16)

    def typed_binary(*arguments: Any) -> Any:
        result = binary(*arguments)
        is_truth = result.data.dtype == np.bool_
        return interpreter.TensorHandle(result.data, tl.int1) if is_truth else result

    patches = [
        # Triton's own `tl.sum` and the like were decorated for the compiler when it was imported.
        (JITFunction, "__call__", lambda self, *args, **kwargs: self.fn(*args, **kwargs)),
        # The interpreter holds bfloat16 as integers, multiplies those, and truncates to get them.
        (builder, "cast_impl", rounding_cast),
        (builder, "create_dot", lambda a, b, *rest: dot(widened(a), widened(b), *rest)),
        # It gives a comparison its operands' dtype, to which a scalar converts when broadcast.
        (builder, "binary_op", typed_binary),
        # It would call a combiner once for each element, and repeat integer arithmetic in 64 bits.
        (interpreter.ReduceOps, "apply_impl", _reduce_by_halves),
        (builder, "options", replace(builder.options, sanitize_overflow=False)),
        # In Triton 3.6, a loop's bound converts in a way that NumPy 2.4 refuses.
        (tl.tensor, "__index__", lambda self: int(self.handle.data.item())),
    ]
    with ExitStack() as stack:
        for user in (function, tl.sum):  # one sees `triton.language`, the other its `core`
            stack.callback(interpreter._patch_lang(user.fn).restore)
        for owner, name, value in patches:
            if name in vars(owner):
                stack.callback(setattr, owner, name, vars(owner)[name])
            else:
                stack.callback(delattr, owner, name)
            setattr(owner, name, value)
        yield


def _to_bfloat16(data: NDArray[Any]) -> NDArray[np.uint16]:
    """The bits of the nearest bfloat16, with ties to even."""
    bits = data.astype(np.float32).view(np.uint32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return np.where(np.isnan(data), 0x7FC0, rounded).astype(np.uint16)


def _reduce_by_halves(reduction: Any, inputs: Sequence[Any]) -> Any:
    """Applies the combiner to whole halves of a tile, whose sides are powers of two."""
    (source,), axis = inputs, reduction.axis
    data = source.handle.data
    while data.shape[axis] > 1:
        halves = (reduction.to_tensor(half, source.dtype) for half in np.split(data, 2, axis))
        data = reduction.combine_fn.fn(*halves).handle.data
    return reduction.to_tensor(data if reduction.keep_dims else data.squeeze(axis), source.dtype)


class _Libdevice:
    """NumPy's namesakes in place of the functions that exist only as GPU code."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = getattr(np, {"pow": "power", "atan2": "arctan2"}.get(name, name))

        def call(*operands: Any) -> Any:
            first, *_ = operands = tl.broadcast(*operands) if len(operands) == 2 else operands
            data = function(*(operand.handle.data for operand in operands))
            return tl.tensor(interpreter.TensorHandle(data, first.dtype), first.type)

        return call
