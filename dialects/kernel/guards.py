"""Guards on a kernel's sizes under which it is sure to stay inside its buffers."""

from collections.abc import Mapping

from transroad.dialects import kernel
from transroad.dialects.kernel.addressing import Address, Condition
from transroad.support.index import (
    Expr,
    Size,
    bounds,
    denominators,
    is_at_least,
    product,
    terms,
    var,
    variables,
)


def bounds_guards(function: kernel.FuncOp) -> list[Size] | None:
    """None of them may be negative. They may ask for too much, and there may be none to find."""
    domain, guards = function.domain, list[Size]()
    for op in function.find(kernel.AccessOp):
        assert isinstance(op.buffer.type, kernel.BufferType)
        address, extents = Address(op, {}), dict(domain)
        offset = address.offset
        for number, condition in enumerate(address.conditions):
            offset = _in_terms_of(offset, condition, name := f"x{number}", function.size_hints)
            extents[name] = condition.end
        ends = bounds(offset, extents)
        if ends is None or not variables(offset) <= {*extents, *function.size_hints}:
            return None
        guards += [ends[0], op.buffer.type.span.data[0] - 1 - ends[1]]
        guards += [x - 1 for x in denominators(address.offset)]
    if not variables(*guards) <= function.size_hints.keys():
        return None
    points = product(extent for axis, extent in domain.items() if axis[0] in "dmn")
    guards = [*domain.values(), *(points * x for x in guards if not is_at_least(x, 0))]
    return [x for x in dict.fromkeys(guards) if not is_at_least(x, 0)]


def _in_terms_of(offset: Size, condition: Condition, name: str, sizes: Mapping[str, int]) -> Size:
    """The same offset, with `name` for the multiple of the condition's `x` that it holds."""
    for monomial, coefficient in terms(condition.x).items():
        if not variables(Expr({monomial: 1})) <= sizes.keys():
            stride: Size = 0
            for other, scale in terms(offset).items():
                rest = Expr({tuple(a for a in other if a not in monomial): 1})
                is_multiple = rest * Expr({monomial: 1}) == Expr({other: 1})
                if is_multiple and not scale % coefficient and variables(rest) <= sizes.keys():
                    stride += rest * (scale // coefficient)
            return offset + stride * (var(name) - condition.x)
    return offset
