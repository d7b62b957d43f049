"""What a function asks of its caller: its inputs, and how those decide its symbols."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp

from transroad.dialects import ge, task
from transroad.dialects.attributes import RefType, spec_of
from transroad.dialects.syntax import where
from transroad.dialects.verify import sizes_of
from transroad.support.formats import outer_shape
from transroad.support.index import Size, substitute, var, variables
from transroad.support.layout import Strides, TensorSpec
from transroad.support.utils.lazy import cached_property


@dataclass(frozen=True)
class Parameter:
    name: str
    spec: TensorSpec
    is_mutated: bool

    @cached_property
    def shape(self) -> Sequence[Size]:
        """As a caller sees it: a tiled tensor is passed in the shape of its format."""
        return outer_shape(self.spec)


@dataclass(frozen=True)
class Equation:
    """`symbol` is what makes `size` equal to one of an input's sizes or strides."""

    symbol: str
    size: Size
    position: int
    axis: int
    is_stride: bool


class Preconditions:
    def __init__(self, function: func.FuncOp, module: ModuleOp):
        block = function.body.block
        self.parameters = [
            Parameter(x.name_hint or f"input{x.index}", spec_of(x), isinstance(x.type, RefType))
            for x in block.args
        ]
        ops = [*function.walk()]
        bound = {op.symbol.data for op in ops if isinstance(op, ge.BindOp | task.BindTaskOp)}
        used = variables(*(size for op in ops for size in sizes_of(op))) - bound
        self.limits = {name: op.limits for name, op in ge.symbols(module).items() if name in used}
        self.guards = [
            (guard, where(op))
            for op in block.ops
            if isinstance(op, ge.RequireOp)
            for guard in op.guards.data
            if bound.isdisjoint(variables(guard))
        ]
        self.equations = self._find_equations()

    def _find_equations(self) -> list[Equation]:
        """For each symbol that the inputs decide, a size in which it is the only new one."""
        places = [
            (size, position, axis, is_stride)
            for is_stride in (False, True)
            for position, x in enumerate(self.parameters)
            if not is_stride or isinstance(x.spec.layout, Strides)
            for axis, size in enumerate(x.spec.strides if is_stride else x.shape)
            if not isinstance(size, int)
        ]
        places.sort(key=lambda place: len(str(place[0])))
        found: dict[str, Equation] = {}
        for _ in self.limits:
            for size, *place in places:
                if len(new := variables(size) - found.keys()) == 1 and _is_linear(size, *new):
                    found[min(new)] = Equation(min(new), size, *place)  # type: ignore[arg-type]
        return list(found.values())


def _is_linear(size: Size, symbol: str) -> bool:
    base, step = (substitute(size, {symbol: x}) for x in (0, 1))
    return size == base + (step - base) * var(symbol)
