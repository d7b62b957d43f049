"""Translates PyTorch's symbolic numbers, which are SymPy expressions, into index expressions."""

from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any, TypeAlias

import sympy
import torch
from torch import SymInt, Tensor
from torch.fx import Graph

from transroad.frontends.torch import internals
from transroad.frontends.torch.internals import expression_of, hint_of
from transroad.frontends.torch.internals import sympy_functions as functions
from transroad.frontends.torch.nodes import Unsupported, example
from transroad.support import index
from transroad.support.index import Size
from transroad.support.shape_env import ShapeEnv, SymbolInfo

Symbolic: TypeAlias = Any
"""A SymPy expression."""
Path: TypeAlias = tuple[int | str, ...]
"""The way from a value to a number in it. An integer is an index, and a string calls a method."""

DATA_DEPENDENT_HINT = 64
"""The size hint where tracing saw no example."""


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
    inputs = [example(node) for node in graph.find_nodes(op="placeholder")]
    return {
        expression_of(size): (size, path)
        for size, path in symbolic_parts(inputs)
        if isinstance(size, SymInt) and hint_of(size) is not None and expression_of(size).is_Symbol
    }


class SympyShapeEnv(ShapeEnv):
    """The sizes of one ATen graph.

    With glue around the functions, nothing here adds a guard. An expression that the index language
    cannot hold gets a symbol of its own, which the glue computes. A standalone graph has no glue,
    so it keeps to the symbols of its inputs, and guards on what those leave open.
    """

    def __init__(
        self, constants: Mapping[Symbolic, int] | None = None, is_standalone: bool = False
    ):
        """`constants` are the values to take for some of PyTorch's symbols."""
        super().__init__()
        self.is_standalone = is_standalone
        self.wanted: list[set[Symbolic]] = []
        """For each size that had to be a constant and was not, the symbols in it."""
        self.meanings: dict[str, Symbolic] = {}
        """The expression that each of our symbols stands for."""
        self._names: dict[Symbolic, str] = {}
        self._constants = {x: sympy.Integer(n) for x, n in (constants or {}).items()}
        self._available: set[Symbolic] = set()
        self._hints: dict[Symbolic, Symbolic] = {}
        self._torch_env: Any = None

    def learn(self, value: object) -> None:
        """Notes that from here on a call has `value` in hand, and so the sizes in it."""
        for part, _ in symbolic_parts(value):
            expression = self.expression(part)
            self._available.add(expression)
            self._torch_env = internals.shape_env_of(part)
            if isinstance(part, SymInt) and hint_of(part) is not None:
                self._hints[expression] = sympy.Integer(hint_of(part))
        if self.is_standalone:
            # The runtime solves for symbols, so a size of `2 * n` gives `n` too.
            for symbol, hint in internals.hints_of(self._torch_env).items():
                if any(symbol in x.free_symbols for x in self._available):
                    self._available.add(symbol)
                    self._hints[symbol] = hint

    def is_nonnegative(self, size: Size) -> bool:
        if isinstance(size, int):
            return size >= 0
        return index.is_nonnegative(size) or self._limits(self._meaning(size))[0] >= 0

    def require(self, *guards: Size) -> None:
        if not self.is_standalone and not all(map(self.is_nonnegative, guards)):
            raise Unsupported("it needs a guard on its sizes")
        super().require(*guards)

    def constant(self, size: Size) -> int:
        """With glue, the import is tried again with the size's symbols as constants."""
        if self.is_standalone or isinstance(size, int):
            return super().constant(size)
        self.wanted.append(self._meaning(size).free_symbols)
        raise Unsupported(f"it needs a constant where it has {size}")

    def maximum(self, a: Size, b: Size) -> Size:
        if self.is_standalone:
            if self.is_nonnegative(b - a) or self.hint(a - b) < 0:
                a, b = b, a
            self.require(a - b)
            return a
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
        is_negative = self.minimum(self.maximum(-position, 0), 1)
        return position + extent * is_negative

    def expression(self, value: Any) -> Symbolic:
        """That of a symbolic number, with the constants put in."""
        return expression_of(value).xreplace(self._constants)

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

    def translate_or_specialise(self, expression: Symbolic) -> Size:
        try:
            return self._translate(expression)
        except Unsupported:
            return int(self.specialise(expression))

    def specialise(self, expression: Symbolic) -> Symbolic:
        """Its value in the traced call, with a guard on each of its symbols."""
        if not expression.free_symbols <= self._hints.keys():
            raise Unsupported("a size depends on data")
        for symbol in expression.free_symbols:
            self.constant(self._symbol(symbol))
        return expression.xreplace(self._hints)

    def guard_on(self, condition: Symbolic) -> None:
        """The condition holds in the traced call. One that cannot be translated is specialised."""
        try:
            match condition := sympy.to_nnf(condition, simplify=False):
                case sympy.And():
                    for part in condition.args:
                        self.guard_on(part)
                case sympy.Or():
                    self.guard_on(next(x for x in condition.args if x.xreplace(self._hints)))
                case sympy.Rel():
                    lhs, rhs = map(self._translate, condition.args)
                    self.require(*_guards(condition.rel_op, lhs, rhs))
                case _:
                    self.specialise(condition)
        except Unsupported:
            self.specialise(condition)

    def take_torch_guards(self) -> None:
        """Guards on all that PyTorch has assumed of the inputs' sizes while it traced."""
        if self._torch_env is None:
            return
        for condition in internals.guards_of(self._torch_env):
            if condition.free_symbols <= self._hints.keys():
                self.guard_on(condition)

    def _limits(self, expression: Symbolic) -> tuple[float, float]:
        bounds = self._torch_env.bound_sympy(expression)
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
        """`expression` from its translated operands, if the index language has its operator."""
        operands = [self._translate(x) for x in expression.args]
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
        if self.is_standalone and not expression.is_Symbol:
            return int(self.specialise(expression))
        if not self._is_available(expression):
            raise Unsupported("a size depends on data")
        if expression not in self._names:
            name = str(expression) if expression.is_Symbol else f"n{len(self._names)}"
            self.declare(name, self._info(expression))
            self._names[expression] = name
            self.meanings[name] = expression
        return index.var(self._names[expression])

    def _info(self, expression: Symbolic) -> SymbolInfo:
        lower, upper = self._limits(expression)
        least = int(max(lower, 0))
        most = int(upper) if upper < 1 << 62 else None
        seen = expression.xreplace(self._hints)
        hint = max(least, int(seen) if seen.is_number else DATA_DEPENDENT_HINT)
        return SymbolInfo(hint if most is None else min(hint, most), least, most)

    def _is_available(self, expression: Symbolic) -> bool:
        if expression in self._available:
            return True
        return not expression.is_Symbol and all(map(self._is_available, expression.args))

    def _meaning(self, size: Size) -> Symbolic:
        """The way back, from an index expression to SymPy."""

        def factor(atom: index.Atom) -> Symbolic:
            if isinstance(atom, str):
                return self.meanings[atom]
            kind = functions.PythonMod if atom.is_remainder else functions.FloorDiv
            return kind(self._meaning(atom.numerator), self._meaning(atom.denominator))

        terms = index.terms(size).items()
        return sympy.Add(*(sympy.Mul(scale, *map(factor, atoms)) for atoms, scale in terms))


def _guards(relation: str, a: Size, b: Size) -> list[Size]:
    """Sizes that are all non-negative just where the relation holds."""
    return {
        "==": [a - b, b - a],
        "!=": [(a - b) * (a - b) - 1],
        ">=": [a - b],
        ">": [a - b - 1],
        "<=": [b - a],
        "<": [b - a - 1],
    }[relation]
