"""All that changes Triton's interpreter, so that it computes what a GPU would, or better.

Each patch has a test in test/codegen/triton/test_interpreter_patches.py that fails once Triton
makes it needless. Patches last for one launch, under `LANGUAGE_LOCK`. Standalone source
copies those that its kernels need.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

_BUILDER = interpreter.interpreter_builder


class Patch(NamedTuple):
    owner: object
    name: str
    value: object


def patches() -> list[Patch]:
    found = [
        Patch(JITFunction, "__call__", _call_as_python),
        Patch(_BUILDER, "cast_impl", _cast),
        Patch(_BUILDER, "create_fp_to_fp", _convert_fp8),
        Patch(_BUILDER, "create_dot", _dot),
        Patch(_BUILDER, "create_exp", _exp),
        Patch(_BUILDER, "binary_op", _binary_op),
        Patch(interpreter.ReduceOps, "apply_impl", _reduce_by_halves),
        # It would repeat all integer arithmetic in 64 bits, to look for overflow.
        Patch(_BUILDER, "options", replace(_BUILDER.options, sanitize_overflow=False)),
    ]
    if triton.__version__.startswith("3.6."):
        found.append(Patch(tl.tensor, "__index__", _as_index))
    return found


@contextmanager
def interpreting(function: JITFunction, applied: Sequence[Patch] | None = None) -> Iterator[None]:
    """Makes `triton.language` compute with NumPy. By default all patches are `applied`."""
    with ExitStack() as stack:
        # Triton rewires the modules that a function sees: `triton.language`, and its `core`.
        for user in (function, tl.sum):
            stack.callback(interpreter._patch_lang(user.fn).restore)
        for owner, name, value in patches() if applied is None else applied:
            if name in vars(owner):
                stack.callback(setattr, owner, name, vars(owner)[name])
            else:
                stack.callback(delattr, owner, name)
            setattr(owner, name, value)
        yield


class Libdevice:
    """Stands in for `libdevice`, which exists only as GPU code, with NumPy's functions."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = getattr(np, {"pow": "power", "atan2": "arctan2"}.get(name, name))

        def call(*operands: Any) -> Any:
            if len(operands) == 2:
                operands = tl.broadcast(*operands)
            first = operands[0]
            data = function(*(operand.handle.data for operand in operands))
            return tl.tensor(interpreter.TensorHandle(data, first.dtype), first.type)

        return call


def _call_as_python(function: JITFunction, *args: Any, **kwargs: Any) -> Any:
    """Triton's own `tl.sum` and the like were decorated for the compiler, and refuse a call."""
    return function.fn(*args, **kwargs)


def _cast(handle: Any, type: Any) -> Any:
    """Triton truncates to bfloat16, and converts it correctly only to and from float32."""
    if type.scalar != tl.bfloat16:
        return interpreter.InterpreterBuilder.cast_impl(_BUILDER, _widened(handle), type)
    return interpreter.TensorHandle(_to_bfloat16(_widened(handle).data), tl.bfloat16)


def _convert_fp8(handle: Any, type: Any, rounding: Any) -> Any:
    """Triton rounds ties to fp8 upwards, and loses a carry into the exponent."""
    if type.scalar != tl.float8e4nv:
        return interpreter.InterpreterBuilder.create_fp_to_fp(_BUILDER, handle, type, rounding)
    return interpreter.TensorHandle(_to_fp8(_widened(handle).data), tl.float8e4nv)


def _exp(handle: Any) -> Any:
    """NumPy's, in float32, can fall from one float to the next."""
    data = np.exp(handle.data.astype(np.float64)).astype(handle.data.dtype)
    return interpreter.TensorHandle(data, handle.dtype.scalar)


def _dot(a: Any, b: Any, total: Any, *rest: Any) -> Any:
    """Triton holds bfloat16 as integers, and would multiply those."""
    dot = partial(interpreter.InterpreterBuilder.create_dot, _BUILDER, _widened(a), _widened(b))
    if not a.dtype.is_fp8():
        return dot(total, *rest)
    # In float64 the sum is exact. NumPy's rounding would depend on where in its tile a row is.
    exact = dot(interpreter.TensorHandle(total.data.astype(np.float64), tl.float64), *rest)
    return interpreter.TensorHandle(exact.data.astype(np.float32), tl.float32)


def _binary_op(*arguments: Any) -> Any:
    """Triton gives a comparison its operands' dtype, to which a broadcast then converts it."""
    result = interpreter.InterpreterBuilder.binary_op(_BUILDER, *arguments)
    is_boolean = result.data.dtype == np.bool_
    return interpreter.TensorHandle(result.data, tl.int1) if is_boolean else result


def _reduce_by_halves(reduction: Any, inputs: Sequence[Any]) -> Any:
    """Triton calls a combiner for each element. A tile's sides are powers of two, so halve it."""
    (source,) = inputs
    axis, data = reduction.axis, source.handle.data
    while data.shape[axis] > 1:
        halves = (reduction.to_tensor(half, source.dtype) for half in np.split(data, 2, axis))
        data = reduction.combine_fn.fn(*halves).handle.data
    return reduction.to_tensor(data if reduction.keep_dims else data.squeeze(axis), source.dtype)


def _as_index(tensor: Any) -> int:
    """Triton 3.6 converts a loop's bound in a way that NumPy 2.4 refuses."""
    return int(tensor.handle.data.item())


def _widened(handle: Any) -> Any:
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    single = (handle.data.astype(np.uint32) << 16).view(np.float32)
    return interpreter.TensorHandle(single, tl.float32)


def _to_bfloat16(data: NDArray[Any]) -> NDArray[np.uint16]:
    """The bits of the nearest bfloat16, with ties to even."""
    bits = data.astype(np.float32).view(np.uint32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return np.where(np.isnan(data), 0x7FC0, rounded).astype(np.uint16)


def _to_fp8(data: NDArray[Any]) -> NDArray[np.uint8]:
    """The bits of the nearest finite E4M3, with ties to even."""
    magnitude = np.fmin(np.abs(data), 448)
    exponent = np.frexp(np.maximum(magnitude, 2.0**-6))[1] - 1
    bits = 8 * (exponent + 6) + np.rint(np.ldexp(magnitude, 3 - exponent))
    return np.where(np.isnan(data), 0x7F, bits + 128 * np.signbit(data)).astype(np.uint8)
