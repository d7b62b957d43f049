"""A matmul's vectors run along its columns. Where it is stored the other way, swap its operands.

That is so for the gradient of a linear layer, whose weight is packed along its outputs.
"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.dialects.ge.builder import Builder, Value
from transroad.support.index import Index, axes, by_axis, simplify, variables
from transroad.support.layout import Strides
from transroad.transforms.analysis.weights import is_decoded
from transroad.transforms.driver import apply_patterns_once, has_fixed_layout, matmul_like


@dataclass(frozen=True)
class OrientMatmuls(ModulePass):
    """Computes `(b.T @ a.T).T` for an `a @ b` whose result is to be stored column-major.

    A matmul's vectors run along its result's rows, so they are then contiguous in memory. A packed
    weight's gradient is such a product.
    """

    name = "orient-matmuls"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        stored = [(x.value, x.ref) for x in op.walk() if isinstance(x, ge.AssignOp)]
        stored += [(v, v) for x in op.walk() if isinstance(x, ge.AllReduceOp) for v in x.operands]
        found = {product for value, place in stored for product in _column_major(value, place)}

        def swap_operands(op: ge.MatmulOp, build: Builder) -> Value | None:
            if op not in found:
                return None
            a, b = map(build.wrap, op.operands)
            return matmul_like(op, b.T, a.T, spec_of(op.result).dtype).named(op.result.name_hint).T

        apply_patterns_once(op, [swap_operands])


def _column_major(value: SSAValue, place: SSAValue) -> list[ge.MatmulOp]:
    """The products that reach `value` element by element, and that `place` holds column-major."""
    spec = spec_of(place)
    if not spec.rank or isinstance(spec.layout, Strides):
        return []
    innermost, extents = f"d{spec.tiling.pieces[-1].axis}", by_axis(spec.shape)
    found, seen = [], set()
    todo: list[tuple[SSAValue, Index]] = [(value, axes(spec.rank))]
    while todo:
        value, index = todo.pop()
        if value in seen:
            continue
        seen.add(value)
        if isinstance(op := value.owner, ge.BijectiveViewOp):
            todo.append((op.source, tuple(simplify(i, extents) for i in op.source_index(index))))
        elif isinstance(op, ge.ElementwiseOp):
            todo += [(operand, index) for operand in op.operands]
        elif isinstance(op, ge.MatmulOp) and not has_fixed_layout(value):
            is_across = innermost in variables(index[-2]) - variables(index[-1])
            if is_across and not spec_of(op.rhs).is_tiled and not is_decoded(op.rhs):
                found.append(op)
    return found
