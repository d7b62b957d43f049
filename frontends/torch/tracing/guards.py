"""The shapes for which a trace holds: as a test in Python, and as conditions that can be saved."""

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from transroad.frontends.torch import internals
from transroad.frontends.torch.nodes import Unsupported, example
from transroad.frontends.torch.sizes import Symbolic, SympyShapeEnv
from transroad.support.index import Size

Shapes = Sequence[tuple[int, ...]]


def dynamic_axes_of(tensors: Sequence[Node]) -> set[tuple[int, int]]:
    shapes = enumerate(example(node).shape for node in tensors)
    return {(i, axis) for i, shape in shapes for axis, n in enumerate(shape) if not _is_known(n)}


def _is_known(size: int | torch.SymInt) -> bool:
    return isinstance(size, int) or bool(size.node.expr.is_number)


def guard_of(fakes: Sequence[Tensor]) -> Callable[[Shapes], bool]:
    """Whether the trace holds for contiguous tensors of other shapes."""
    known = [[int(n) if _is_known(n) else None for n in fake.shape] for fake in fakes]
    sizes: list[Any] = [size for fake in fakes for size in fake.shape]
    environment: Any = next((n.node.shape_env for n in sizes if not isinstance(n, int)), None)
    code = environment and environment.produce_guards_expression(fakes, ignore_static=True)

    def accepts(shapes: Shapes) -> bool:
        if not all(_fits(shape, fixed) for shape, fixed in zip(shapes, known, strict=True)):
            return False
        tensors = [torch.empty(shape, device="meta") for shape in shapes]
        return not code or bool(environment.evaluate_guards_expression(code, tensors))

    return accepts


def _fits(shape: Sequence[int], known: Sequence[int | None]) -> bool:
    """None stands for a symbol, which tracing takes to be neither 0 nor 1."""
    pairs = zip(shape, known, strict=True)
    return all(size >= 2 if fixed is None else size == fixed for size, fixed in pairs)


class GuardedSizes(SympyShapeEnv):
    """Keeps to the symbols of the inputs. What those leave open is decided by their examples."""

    def __init__(self) -> None:
        super().__init__()
        self.guards: dict[Size, None] = {}

    def maximum(self, a: Size, b: Size) -> Size:
        if self.is_nonnegative(b - a) or (self.hint(a - b) < 0):
            a, b = b, a
        self._require(a - b)
        return a

    def constant(self, size: Size) -> int:
        self._require(size - self.hint(size), self.hint(size) - size)
        return self.hint(size)

    def assume(self, truth: Symbolic) -> None:
        """It holds for the examples."""
        try:
            match truth := sympy.to_nnf(truth, simplify=False):
                case sympy.And():
                    for part in truth.args:
                        self.assume(part)
                case sympy.Or():
                    self.assume(next(x for x in truth.args if x.xreplace(self._examples)))
                case sympy.Rel():
                    self._require(*_guards(truth, *map(self._translate, truth.args)))
                case _:
                    self.pin(truth)
        except Unsupported:
            self.pin(truth)

    def integer(self, expression: Symbolic) -> Size:
        try:
            return self._translate(expression)
        except Unsupported:
            return int(self.pin(expression))

    def assume_guards(self) -> None:
        for truth in internals.guards_of(self._environment) if self._environment else ():
            if truth.free_symbols <= self._examples.keys():
                self.assume(truth)

    def _require(self, *guards: Size) -> None:
        self.guards |= dict.fromkeys(x for x in guards if not self.is_nonnegative(x))

    def pin(self, expression: Symbolic) -> Symbolic:
        if not expression.free_symbols <= self._examples.keys():
            raise Unsupported("a size depends on data")
        for symbol in expression.free_symbols:
            self.constant(self._symbol(symbol))
        return expression.xreplace(self._examples)

    def _symbol(self, expression: Symbolic) -> Size:
        return super()._symbol(expression) if expression.is_Symbol else int(self.pin(expression))

    def learn(self, value: object) -> None:
        """An input's size may be `2 * n`, which gives `n` too."""
        super().learn(value)
        for symbol, value in internals.examples_of(self._environment).items():
            if any(symbol in x.free_symbols for x in self._available):
                self._available.add(symbol)
                self._examples[symbol] = value


def _guards(relation: Symbolic, a: Size, b: Size) -> list[Size]:
    return {
        "==": [a - b, b - a],
        "!=": [(a - b) * (a - b) - 1],
        ">=": [a - b],
        ">": [a - b - 1],
        "<=": [b - a],
        "<": [b - a - 1],
    }[relation.rel_op]
