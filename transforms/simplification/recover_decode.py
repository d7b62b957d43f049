"""Finds the dequantization of int8 and uint8 weights, and makes it a `ge.decode`.

Left as arithmetic, it would give a float copy of the weight: a derived variable, or a temporary.
"""

from collections.abc import Iterator
from typing import NamedTuple

from xdsl.ir import SSAValue, Use

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.dialects.ge.builder import Builder, Value
from transroad.dialects.ge.encoding import Parts, decode_rows
from transroad.support.dtypes import DType, holds_exactly
from transroad.support.encoding import CodeFormat
from transroad.support.index import Shape, variables
from transroad.support.layout import TensorSpec
from transroad.transforms.analysis.weights import Views, source_of, under_views

FORMATS = {DType.int8: CodeFormat.int8, DType.uint8: CodeFormat.uint8}


class _Repeated(NamedTuple):
    """Scales or zero points: `distinct`, broadcast to `shape`, and then reshaped to the weight."""

    distinct: Value
    shape: Shape


def recover_scaled_codes(op: ge.MulOp, build: Builder) -> Value | None:
    """(cast(codes) - zero points) * scales -> decode, if both are repeated along some axis"""
    if op.dtype not in ge.MATRIX_DTYPES:
        return None
    for steps, scales in (op.operands, op.operands[::-1]):
        terms = _terms(steps, op)
        codes = _codes(terms[0], build)
        if codes is not None and _is_weight(codes, op.result):
            zero_points = terms[1] if terms[1:] else build.full([], 0, DType.float32).ssa
            decoded = _decoded(codes, _repeated(scales, build), _repeated(zero_points, build))
            return None if decoded is None else decoded.cast(op.dtype)
    return None


def recover_bare_codes(op: ge.CastOp, build: Builder) -> Value | None:
    """x @ cast(codes) -> x @ decode. Its scale is 1, since the model scales the product."""
    dtype = spec_of(op.result).dtype
    if op.dtype not in FORMATS or dtype not in ge.MATRIX_DTYPES or not _only_multiplied(op.result):
        return None
    if not _is_weight(codes := build.wrap(op.source), op.result):
        return None
    one, zero = (_Repeated(build.full([], x, DType.float32), ()) for x in (1, 0))
    decoded = _decoded(codes, one, zero)
    return None if decoded is None else decoded.cast(dtype)


def merge_groups(op: ge.ReshapeOp, build: Builder) -> Value | None:
    """reshape(decode [n, groups, size], [n, k]) -> decode [n, k], whose rows a matmul can pack"""
    decode, spec = op.source.owner, spec_of(op.result)
    if not isinstance(decode, ge.DecodeOp) or not spec.rank:
        return None
    (*outer, length), group = spec.shape, decode.group.value.data
    is_one_group = spec_of(decode.codes).shape[-1] == spec_of(op.source).shape[-1] == group
    is_longer = isinstance(length, int) and length > group and length % group == 0
    if not (is_one_group and is_longer) or decode.format.per_byte > 1:
        return None
    codes, *others = map(build.wrap, decode.operands)
    operands = [codes.reshape(spec.shape), *(x.reshape([*outer, length // group]) for x in others)]
    return build.emit(ge.DecodeOp, operands, spec.laid_out(None), **decode.properties)


def merge_cast(op: ge.CastOp, build: Builder) -> Value | None:
    """cast(views(decode)) -> views(decode), since a matmul would want the cast in memory

    A decode to 16 bits rounds. Only for a matmul, whose kernels may do so too, is that left out.
    """
    source, views, _ = under_views(op.source)
    decode, dtype = source.owner, spec_of(op.result).dtype
    if not isinstance(decode, ge.DecodeOp) or dtype not in ge.MATRIX_DTYPES:
        return None
    if any(isinstance(x, ge.CastOp) for x in views):
        return None
    if op.dtype is not DType.float32 and not _only_multiplied(op.result):
        return None
    operands, spec = [*map(build.wrap, decode.operands)], TensorSpec(dtype, spec_of(source).shape)
    return _through(views, build.emit(ge.DecodeOp, operands, spec, **decode.properties))


def _terms(steps: SSAValue, product: ge.MulOp) -> tuple[SSAValue, ...]:
    """The operands of the subtraction that gives `steps`, or else just `steps`."""
    value, dtypes = steps, {spec_of(steps).dtype}
    while isinstance(cast := value.owner, ge.CastOp):
        value = cast.source
        dtypes.add(cast.dtype)
    if not isinstance(sub := value.owner, ge.SubOp):
        return (steps,)
    codes, zero_points = (spec_of(source_of(x)).dtype for x in sub.operands)
    # Bytes of one kind differ by at most 255, which even bfloat16 holds.
    is_exact = codes is zero_points and all(x.is_signed and x.digits >= 8 for x in dtypes)
    # Otherwise a rounding may be left out only if the weight itself has no more digits.
    ends = (use.operation for use in product.result.uses)
    kept = {spec_of(x.result).dtype if isinstance(x, ge.CastOp) else product.dtype for x in ends}
    is_close = all(x is DType.float32 or (x.is_float and kept == {x}) for x in dtypes)
    return (sub.lhs, sub.rhs) if is_exact or is_close else (steps,)


def _codes(value: SSAValue, build: Builder) -> Value | None:
    """The bytes that `value` is a cast of, in its shape."""
    source, views, _ = under_views(value)
    if not isinstance(cast := source.owner, ge.CastOp) or cast.dtype not in FORMATS:
        return None
    is_exact = holds_exactly(spec_of(source).dtype, cast.dtype)
    return _through(views, build.wrap(cast.source)) if is_exact else None


def _through(views: Views, value: Value) -> Value:
    """The same views of another tensor, which keeps its dtype and layout."""
    for view in views:
        if not isinstance(view, ge.CastOp | ge.TransdataOp):
            spec = TensorSpec(value.dtype, spec_of(view.result).shape)
            value = value.builder.emit(type(view), [value], spec, **view.properties)
    return value


def _repeated(value: SSAValue, build: Builder) -> _Repeated:
    match value.owner:
        case ge.ConstantOp(number=number):
            return _Repeated(build.full([], number, spec_of(value).dtype), ())
        case ge.ReshapeOp(source=SSAValue(owner=ge.BroadcastOp()) as source):
            return _repeated(source, build)
        case ge.BroadcastOp(source=source):
            return _Repeated(build.wrap(source), spec_of(value).shape)
    return _Repeated(build.wrap(value), spec_of(value).shape)


def _decoded(codes: Value, scales: _Repeated, zero_points: _Repeated) -> Value | None:
    """In float32, with one group for each row."""
    parts = scales.distinct, zero_points.distinct
    shapes = {x.shape for x in (scales, zero_points) if x.distinct.spec.numel != 1}
    if len(shapes) > 1:
        return None
    grouped = codes.reshape(shapes.pop() if shapes else codes.shape)
    shape, rank = grouped.shape, grouped.rank
    # Where there is a choice, groups run along the axis that is the last in memory.
    innermost = variables(*under_views(grouped.ssa).place[-1:])
    shared = [
        (f"d{axis}" in innermost, axis, size)
        for axis, size in enumerate(shape)
        if isinstance(size, int) and size > 1 and all(_is_same_along(x, axis - rank) for x in parts)
    ]
    if not shared:
        return None
    _, axis, group = max(shared)
    order = [*range(axis), *range(axis + 1, rank), axis]

    def for_each_row(part: Value, dtypes: tuple[DType, ...]) -> Value:
        part = _as_stored(part, dtypes)
        part = part.reshape([]) if part.spec.numel == 1 else part
        return part.broadcast([*shape[:axis], 1, *shape[axis + 1 :]]).transpose(order)

    rows = Parts(grouped.transpose(order), for_each_row(parts[0], ge.MATRIX_DTYPES))
    offsets = for_each_row(parts[1], tuple(DType))
    decoded = decode_rows(rows, offsets, FORMATS[codes.dtype], group, group, DType.float32)
    return decoded.transpose([order.index(x) for x in range(rank)]).reshape(codes.shape)


def _is_same_along(part: Value, axis: int) -> bool:
    return -axis > part.rank or part.shape[axis] == 1


def _as_stored(part: Value, dtypes: tuple[DType, ...]) -> Value:
    """Before a cast that only widens it, since a decode does that as it loads."""
    cast = part.ssa.owner
    if isinstance(cast, ge.CastOp) and cast.dtype in dtypes:
        return part.builder.wrap(cast.source) if holds_exactly(part.dtype, cast.dtype) else part
    return part


def _is_weight(codes: Value, floats: SSAValue) -> bool:
    """Images and quantized activations are bytes too, and are best converted once."""
    read = source_of(codes.ssa).owner
    if isinstance(read, ge.ReadOp) and ge.variable_of(read.ref) is not None:
        return True
    roles = {(type(use.operation), use.index) for use in _last_uses(floats)}
    return not roles.isdisjoint({(ge.MatmulOp, 1), (ge.GatherOp, 0)})


def _only_multiplied(value: SSAValue) -> bool:
    return all(isinstance(use.operation, ge.MatmulOp) for use in _last_uses(value))


def _last_uses(value: SSAValue) -> Iterator[Use]:
    """Those of `value`, and of its views and casts."""
    for use in value.uses:
        if isinstance(op := use.operation, ge.ViewOp | ge.CastOp):
            yield from _last_uses(op.result)
        else:
            yield use


PATTERNS = (recover_scaled_codes, recover_bare_codes, merge_groups, merge_cast)
