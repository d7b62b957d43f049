"""PyTorch's symbolic integers as index expressions.

Nothing here adds a guard: a question is answered from the ranges of the symbols or left open.
"""

from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any, TypeAlias

import sympy
import torch
from torch import SymInt, Tensor
from torch.fx import Graph
from xdsl.dialects.builtin import StringAttr

from transroad.dialects import ge
from transroad.dialects.syntax import number
from transroad.frontends.torch.internals import sympy_functions as functions
from transroad.frontends.torch.nodes import Unsupported, example
from transroad.support import index
from transroad.support.index import Size

Symbolic: TypeAlias = Any
"""A SymPy expression."""
Path: TypeAlias = tuple[int | str, ...]
"""The way from a value to a number in it. An integer is an index, and a string calls a method."""

DATA_DEPENDENT_HINT = 64
"""The guess for a size of which tracing saw no example."""


def symbolic_parts(value: object, path: Path = ()) -> Iterator[tuple[Any, Path]]:
    """The symbolic numbers that can be read off `value`."""
    if isinstance(value, SymInt | torch.SymFloat | torch.SymBool):
        yield value, path
    elif isinstance(value, list | tuple):
        for position, item in enumerate(value):
            yield from symbolic_parts(item, (*path, position))
    elif isinstance(value, Tensor) and value.layout is torch.strided:
        for method in ("size", "stride", "storage_offset"):
            yield from symbolic_parts(getattr(value, method)(), (*path, method))


def input_symbols(graph: Graph) -> dict[Symbolic, tuple[SymInt, Path]]:
    """The symbols that can be read off the list of a graph's inputs, and how."""
    parts = symbolic_parts([*map(example, graph.find_nodes(op="placeholder"))])
    integers = ((x, path) for x, path in parts if isinstance(x, SymInt) and x.node.has_hint())
    return {x.node.expr: (x, path) for x, path in integers if x.node.expr.is_Symbol}


class SympyShapeEnv:
    """The size symbols of one graph. An expression that we cannot hold gets one of its own."""

    def __init__(self, constants: Mapping[Symbolic, int] | None = None):
        """`constants` are the values to take for some of PyTorch's symbols."""
        self._constants = {x: sympy.Integer(n) for x, n in (constants or {}).items()}
        self.wanted: list[set[Symbolic]] = []
        """For each size that had to be a constant and was not, the symbols in it."""
        self.meanings: dict[str, Symbolic] = {}
        self._names: dict[Symbolic, str] = {}
        self._available: set[Symbolic] = set()
        self._examples: dict[Symbolic, Symbolic] = {}
        self._environment: Any = None

    def learn(self, value: object) -> None:
        """Note that from here on a call has `value` in hand, and so the sizes in it."""
        for part, _ in symbolic_parts(value):
            self._available.add(self.expression(part))
            self._environment = part.node.shape_env
            if isinstance(part, SymInt) and part.node.hint is not None:
                self._examples[self.expression(part)] = sympy.Integer(part.node.hint)

    def expression(self, value: Any) -> Symbolic:
        """That of a symbolic number, with the constants put in."""
        return value.node.expr.xreplace(self._constants)

    def of_number(self, value: int | SymInt) -> Size:
        return value if isinstance(value, int) else self._translate(self.expression(value))

    def of_extent(self, value: int | SymInt) -> Size:
        """A number that is known not to be negative."""
        return value if isinstance(value, int) else self._extent(self.expression(value))

    def of_stride(self, value: int | SymInt) -> Size:
        """PyTorch counts an empty axis as 1 in strides, where it makes no difference."""
        if isinstance(value, int):
            return value
        return self._extent(
            self.expression(value).replace(
                lambda part: isinstance(part, functions.Max) and part.args[0] == 1,
                lambda part: functions.Max(*part.args[1:]),
            )
        )

    def constant(self, size: Size) -> int:
        """`size`, for a lowering that cannot do with a symbol. The import is then tried again."""
        if not isinstance(size, int):
            self.wanted.append(self._meaning(size).free_symbols)
            raise Unsupported(f"it needs a constant where it has {size}")
        return size

    def is_nonnegative(self, size: Size) -> bool:
        """Whether `size >= 0` can be proved."""
        if isinstance(size, int):
            return size >= 0
        return index.is_nonnegative(size) or self._limits(self._meaning(size))[0] >= 0

    def maximum(self, a: Size, b: Size) -> Size:
        if self.is_nonnegative(a - b):
            return a
        if self.is_nonnegative(b - a):
            return b
        excess = self._symbol(functions.Max(self._meaning(a - b), 0))
        return b + excess

    def minimum(self, a: Size, b: Size) -> Size:
        return a + b - self.maximum(a, b)

    def from_start(self, position: Size, extent: Size) -> Size:
        """A position that may count from the end."""
        if self.is_nonnegative(-1 - position):
            return position + extent
        return position + extent * self.minimum(self.maximum(-position, 0), 1)

    def hint(self, size: Size) -> int:
        return index.evaluate(size, {name: self._range(name)[1] for name in index.variables(size)})

    def declaration(self, name: str) -> ge.SymbolOp:
        least, hint, most = self._range(name)
        return ge.SymbolOp.of(
            symbol=StringAttr(name),
            least=number(least) if least else None,
            most=None if most is None else number(most),
            typical=number(hint),
        )

    def _range(self, name: str) -> tuple[int, int, int | None]:
        meaning = self.meanings[name]
        lower, upper = self._limits(meaning)
        least, most = int(max(lower, 0)), int(upper) if upper < 1 << 62 else None
        seen = meaning.xreplace(self._examples)
        hint = max(least, int(seen) if seen.is_number else DATA_DEPENDENT_HINT)
        return least, hint if most is None else min(hint, most), most

    def _limits(self, expression: Symbolic) -> tuple[float, float]:
        bounds = self._environment.bound_sympy(expression)
        return float(bounds.lower), float(bounds.upper)

    def _extent(self, expression: Symbolic) -> Size:
        try:
            return self._translate(expression)
        except Unsupported:
            return self._symbol(expression)

    def _translate(self, expression: Symbolic) -> Size:
        if expression.is_Integer:
            return int(expression)
        if expression in self._names:
            return self._symbol(expression)
        try:
            size = self._combine(expression)
        except Unsupported:
            size = None
        if size is not None:
            return size
        if not (isinstance(expression, sympy.Expr) and expression.is_integer):
            raise Unsupported(f"{expression} is not an integer")
        lower, upper = self._limits(expression)
        if lower < 0 < upper and self._is_available(expression):
            raise Unsupported(f"the sign of {expression} is not known")
        return self._symbol(expression) if lower >= 0 else -self._symbol(-expression)

    def _combine(self, expression: Symbolic) -> Size | None:
        """`expression` from its translated operands, if our language has its operator."""
        operands = [*map(self._translate, expression.args)]
        match expression, operands:
            case sympy.Add(), _:
                return sum(operands)
            case sympy.Mul(), _:
                return index.product(operands)
            case sympy.Pow() | functions.PowByNatural(), [base, int(exponent)] if exponent >= 0:
                return index.product([base] * exponent)
            case functions.Max(), _:
                return reduce(self.maximum, operands)
            case functions.Min(), _:
                return reduce(self.minimum, operands)
            case functions.FloorDiv(), [top, bottom] if all(map(self.is_nonnegative, operands)):
                return top // bottom
            case functions.Mod() | functions.PythonMod(), [top, bottom]:
                return top % bottom if all(map(self.is_nonnegative, operands)) else None
        return None

    def _symbol(self, expression: Symbolic) -> Size:
        if not self._is_available(expression):
            raise Unsupported("a size depends on data")
        if expression not in self._names:
            name = str(expression) if expression.is_Symbol else f"n{len(self._names)}"
            self._names[expression], self.meanings[name] = name, expression
        return index.var(self._names[expression])

    def _is_available(self, expression: Symbolic) -> bool:
        if expression in self._available:
            return True
        return not expression.is_Symbol and all(map(self._is_available, expression.args))

    def _meaning(self, size: Size) -> Symbolic:
        def factor(atom: index.Atom) -> Symbolic:
            if isinstance(atom, str):
                return self.meanings[atom]
            kind = functions.PythonMod if atom.is_remainder else functions.FloorDiv
            return kind(self._meaning(atom.numerator), self._meaning(atom.denominator))

        terms = index.terms(size).items()
        return sympy.Add(*(sympy.Mul(scale, *map(factor, atoms)) for atoms, scale in terms))
