"""A load or a store as index expressions alone: its offset, and the conditions of its mask."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from xdsl.dialects import arith
from xdsl.ir import SSAValue

from transroad.dialects import kernel
from transroad.support.index import Size, substitute, tabulate, var


class Condition(NamedTuple):
    """`0 <= x < end`. Where one that `is_checked` is false, the call fails."""

    x: Size
    end: Size
    is_checked: bool

    def holds_at(self, points: Mapping[str, Any]) -> Any:
        """The points are arrays, which broadcast."""
        x = tabulate(self.x, points)
        return (x >= 0) & (x < tabulate(self.end, points))


class Address:
    """The expressions are over the axes, the sizes that are not given, and the `loaded` indices."""

    def __init__(self, op: kernel.AccessOp, sizes: Mapping[str, Size]):
        self._sizes = sizes
        self.loaded: dict[SSAValue, Size] = {}
        self.is_exact = True
        """Whether the mask holds wherever all of the conditions do."""
        (self.offset,) = self._expressions(op)
        self.conditions = [*self._conditions_of(op.mask)]

    def index(self, value: SSAValue) -> Size:
        if isinstance(value.owner, kernel.ApplyOp) and value.owner.mask is None:
            return self._expressions(value.owner)[0]
        if value not in self.loaded:
            self.loaded[value] = self._variable_for(value)
        return self.loaded[value]

    def _variable_for(self, value: SSAValue) -> Size:
        return var(f"i_{len(self.loaded)}")

    def _expressions(self, op: kernel.IndexedOp) -> list[Size]:
        names = {**self._sizes, **{name: self.index(x) for name, x in op.indices.items()}}
        return [substitute(x, names) for x in op.expressions]

    def _conditions_of(self, mask: SSAValue | None) -> Iterator[Condition]:
        op = mask.owner if mask is not None else None
        if isinstance(op, kernel.WithinOp | kernel.CheckOp):
            x, end = self._expressions(op)
            yield Condition(x, end, isinstance(op, kernel.CheckOp))
            yield from self._conditions_of(op.mask)
        elif isinstance(op, arith.AndIOp):
            yield from self._conditions_of(op.lhs)
            yield from self._conditions_of(op.rhs)
        elif op is not None:
            self.is_exact = False
