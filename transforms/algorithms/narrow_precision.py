"""Multiplies in bfloat16. Sums, and all other work, stay in float32."""

from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.dialects.ge.builder import Builder, Value
from transroad.dialects.ge.experts import gather_matmul
from transroad.support.dtypes import DType
from transroad.support.layout import Strides
from transroad.transforms.analysis.weights import is_decoded, source_of
from transroad.transforms.driver import (
    apply_patterns,
    apply_patterns_once,
    has_fixed_layout,
    merge_equal_ops,
)
from transroad.transforms.layouts.assign_layouts import paired

NARROW = DType.bfloat16


def narrow_product(op: ge.ContractionOp, build: Builder) -> Value | None:
    lhs = spec_of(op.lhs)
    if lhs.dtype is not DType.float32 or lhs.shape[-1] == 1 or "keeps_precision" in op.properties:
        return None
    if any(map(is_decoded, op.operands)):
        return None
    x, y = _narrowed(build, op.lhs), _narrowed(build, op.rhs)
    if isinstance(op, ge.GatherMatmulOp):
        return gather_matmul(x, y, build.wrap(op.picks), DType.float32, tf32=False)
    return x.matmul(y, DType.float32)


def interleave_weight(op: ge.CastOp, build: Builder) -> Value | None:
    """A packed weight is cast straight into the pairs that bfloat16 dot products take."""
    if not isinstance(op.source.owner, ge.ReadOp) or has_fixed_layout(op.result):
        return None
    spec = paired(spec_of(op.result))
    return (
        None if spec == spec_of(op.result) else build.emit(ge.CastOp, [build.wrap(op.source)], spec)
    )


def _narrowed(build: Builder, value: SSAValue) -> Value:
    """The cast goes under the views, so that all who see one tensor share one narrow copy."""
    op, spec = value.owner, replace(spec_of(value), dtype=NARROW)
    if isinstance(op, ge.BijectiveViewOp | ge.BroadcastOp | ge.WindowOp):
        return build.emit(type(op), [_narrowed(build, op.source)], spec, **op.properties)
    spec = spec.laid_out(None) if isinstance(spec.layout, Strides) else spec
    return build.emit(ge.CastOp, [build.wrap(value)], spec)


@dataclass(frozen=True)
class NarrowPrecision(ModulePass):
    """Rounds the operands of float32 matmuls, and so of expanded convolutions, to bfloat16.

    It leaves those with `keeps_precision` or a quantized weight, and outer products, such as a
    rotary embedding's angles, which would be no faster.
    """

    name = "narrow-precision"
    pairs: bool = False
    """Whether the target has dot products of bfloat16. Weights are then cast into pairs of rows,
    unless some variable is trained, since a backward pass could not read those.
    """
    only_marked: bool = False
    """Whether to take just the matmuls of variables whose `precision` is "bf16"."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        declared = ge.declared_variables(op).items()
        marked = {name for name, x in declared if x.precision and x.precision.data == "bf16"}
        if self.only_marked and not marked:
            return

        def narrow_marked(op: ge.ContractionOp, build: Builder) -> Value | None:
            reads = (source_of(operand).owner for operand in op.operands)
            names = {ge.variable_of(x.ref) for x in reads if isinstance(x, ge.ReadOp)}
            return narrow_product(op, build) if names & marked else None

        apply_patterns(op, [narrow_marked if self.only_marked else narrow_product])
        merge_equal_ops(op)
        if self.pairs and not any(x.trained for x in ge.declared_variables(op).values()):
            apply_patterns_once(op, [interleave_weight])
