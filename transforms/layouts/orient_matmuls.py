"""A matmul's vectors run along its columns. Where it is stored the other way, swap its operands.

That is so for the gradient of a linear layer, whose weight is packed along its outputs.
"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.support.index import Index, axes, by_axis, simplify, variables
from transroad.support.layout import Strides
from transroad.transforms.driver import builder_before, has_bound_layout, matmul_like, replace_value


@dataclass(frozen=True)
class OrientMatmuls(ModulePass):
    """Computes `(b.T @ a.T).T` for an `a @ b` that ends up in a ref whose memory runs down it.

    A packed weight's gradient is such a product.
    """

    name = "orient-matmuls"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        stored = [(x.value, x.ref) for x in op.walk() if isinstance(x, ge.AssignOp)]
        stored += [(v, v) for x in op.walk() if isinstance(x, ge.AllReduceOp) for v in x.operands]
        found = [product for value, place in stored for product in _lying_across(value, place)]
        for product in dict.fromkeys(found):
            build = builder_before(product)
            a, b = map(build.wrap, product.operands)
            swapped = matmul_like(product, b.T, a.T, spec_of(product.result).dtype)
            replace_value(product.result, swapped.named(product.result.name_hint).T)
            Rewriter.erase_op(product)


def _lying_across(value: SSAValue, place: SSAValue) -> list[ge.MatmulOp]:
    """The products that `value` takes element by element, with their rows side by side."""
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
        elif isinstance(op, ge.MatmulOp) and not has_bound_layout(value):
            is_across = innermost in variables(index[-2]) - variables(index[-1])
            found += [op] * (is_across and not spec_of(op.rhs).is_tiled)
    return found
