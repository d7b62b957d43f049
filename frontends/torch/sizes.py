"""Translates PyTorch's symbolic numbers, which are SymPy expressions, into index expressions."""

import math
from collections.abc import Iterator, Mapping
from functools import reduce
from itertools import filterfalse
from typing import Any, TypeAlias

import sympy
import torch
from torch import SymInt, Tensor
from torch.fx import Graph
from xdsl.dialects.builtin import StringAttr

from transroad.dialects import ge
from transroad.dialects.attributes import SizesAttr
from transroad.dialects.ge.builder import Value
from transroad.dialects.ge.graph import GraphBuilder
from transroad.frontends.torch import internals
from transroad.frontends.torch.internals import expression_of, hint_of
from transroad.frontends.torch.internals import sympy_functions as functions
from transroad.frontends.torch.nodes import Unsupported, example
from transroad.support import index
from transroad.support.dtypes import DType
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
        self._builder: GraphBuilder | None = None
        self.bound: list[Symbolic] = []
        """What the function that is being built reads from its data, so that no glue knows it."""

    def start_function(self, builder: GraphBuilder) -> None:
        self._builder, self.bound = builder, []

    def bind(self, count: Value, traced: int | SymInt | None = None) -> Size:
        """The size that `count` holds. PyTorch has a symbol for it, or knows it already."""
        expression = None if traced is None else sympy.sympify(self._expression_or_int(traced))
        if expression is not None and self._is_available(expression):
            size, known = self.bind(count), self._extent(expression)
            self.check(size - known, known - size)
            return known
        if expression is None:
            expression = sympy.Symbol(f"count{len(self._names)}", integer=True, nonnegative=True)
        elif not expression.is_Symbol:
            raise Unsupported("a size depends on data in a way that PyTorch has rewritten")
        else:
            self._torch_env = internals.shape_env_of(traced)
        return self._bind_as(expression, count)

    def _bind_as(self, expression: Symbolic, count: Value) -> Size:
        assert self._builder is not None
        if self._builder.point.insertion_point.block is not self._builder.function.body.block:
            raise Unsupported("a size depends on data inside a branch or a loop")
        if self._limits(expression)[0] < 0:
            raise Unsupported("a number from data may be negative")
        self._available.add(expression)
        self.bound.append(expression)
        size, scalar = self._named(expression), count.cast(DType.int64).reshape([])
        self._builder.insert(ge.BindOp.of([scalar.ssa], symbol=StringAttr(str(size))))
        return size

    def is_bound(self, size: Size) -> bool:
        """Whether it depends on one of `bound`."""
        return any(self.meanings[name] in self.bound for name in index.variables(size))

    def reads_bound(self, value: object) -> bool:
        """Whether it is a symbolic number that depends on one of `bound`."""
        is_number = isinstance(value, SymInt | torch.SymFloat | torch.SymBool)
        return is_number and not self.expression(value).free_symbols.isdisjoint(self.bound)

    def of_expression(self, expression: Symbolic) -> Size:
        return self._symbol(expression)

    def check(self, *guards: Size) -> None:
        """Makes it an error, from here on, if one is negative."""
        assert self._builder is not None
        if unproved := (*(x for x in guards if not index.is_nonnegative(x)),):
            self._builder.insert(ge.RequireOp.of(guards=SizesAttr(unproved)))

    def check_condition(self, condition: Symbolic) -> None:
        """One that PyTorch has assumed of sizes from data."""
        match condition := sympy.to_nnf(condition, simplify=False):
            case sympy.And():
                for part in condition.args:
                    self.check_condition(part)
            case sympy.Rel():
                self.check(*_guards(condition.rel_op, *map(self._translate, condition.args)))
            case _ if condition is not sympy.true:
                raise Unsupported(f"it asserts {condition}")

    def _expression_or_int(self, value: int | SymInt) -> Symbolic:
        return value if isinstance(value, int) else self.expression(value)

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
        self.check(*filter(self.is_bound, guards))
        super().require(*filterfalse(self.is_bound, guards))

    def constant(self, size: Size) -> int:
        """With glue, the import is tried again with the size's symbols as constants."""
        if self.is_bound(size):
            raise Unsupported("it needs a constant where it has a size from data")
        if self.is_standalone or isinstance(size, int):
            return super().constant(size)
        self.wanted.append(self._meaning(size).free_symbols)
        raise Unsupported(f"it needs a constant where it has {size}")

    def maximum(self, a: Size, b: Size) -> Size:
        if self.is_standalone and not self.is_bound(a - b):
            if self.is_nonnegative(b - a) or self.hint(a - b) < 0:
                a, b = b, a
            self.require(a - b)
            return a
        if self.is_nonnegative(a - b):
            return a
        if self.is_nonnegative(b - a):
            return b
        excess = functions.Max(self._meaning(a - b), 0)
        if self.is_bound(a - b) and excess not in self._names:
            assert self._builder is not None
            difference = self._builder.full([], a - b, DType.int64)
            return b + self._bind_as(excess, difference.map(ge.MaximumOp, 0))
        return b + self._symbol(excess)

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
            elif not condition.free_symbols.isdisjoint(self.bound):
                self.check_condition(condition)

    def _limits(self, expression: Symbolic) -> tuple[float, float]:
        if any(str(x).startswith("count") for x in expression.free_symbols):  # not PyTorch's
            return 0 if expression.is_nonnegative else -math.inf, math.inf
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
        if expression in self._names:
            return index.var(self._names[expression])
        if self.is_standalone and not expression.is_Symbol:
            return int(self.specialise(expression))
        if not self._is_available(expression) or not expression.free_symbols.isdisjoint(self.bound):
            raise Unsupported("a size depends on data")
        return self._named(expression)

    def _named(self, expression: Symbolic) -> Size:
        name = str(expression) if expression.is_Symbol else f"n{len(self._names)}"
        self._names[expression], self.meanings[name] = name, expression
        return self.declare(name, self._info(expression))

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
