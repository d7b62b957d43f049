"""Random numbers that kernels make from one seed, which PyTorch's generator gives on each call."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from transroad.dialects import ge
from transroad.dialects.attributes import tensor_type
from transroad.dialects.ge.builder import Value
from transroad.dialects.ge.graph import GraphBuilder
from transroad.support.dtypes import DType
from transroad.support.index import Size, axes, flatten
from transroad.support.layout import TensorSpec
from transroad.support.library_call import OWN_DEVICE, SEED_OPERATOR, LibraryCall

_DRAW_SPACING = 1 << 40
_GOLDEN = 0x9E3779B97F4A7C15
"""Its multiples, which wrap, lie far apart."""


class Draws:
    """Gives each element of each draw of a function a counter of its own."""

    def __init__(self, builder: GraphBuilder):
        self._builder = builder
        self._seed: SSAValue | None = None
        self._rounds: list[Value] = []
        self.count = 0
        """To set it back repeats the draws that followed."""

    @contextmanager
    def in_round(self, number: Value) -> Iterator[None]:
        """Around a loop's body."""
        self._rounds.append(number)
        try:
            yield
        finally:
            self._rounds.pop()

    def uniform(self, shape: Sequence[Size], seed: int | None = None) -> Value:
        """Float32 from 0 up to 1. With a `seed`, they are the same on each call."""
        self.count += 1
        first = self._drawn_seed() if seed is None else self._builder.full([], seed, DType.int64)
        first = first + self.count * _DRAW_SPACING
        for number in self._rounds:
            first = (first + number) * _GOLDEN
        position = flatten(axes(len(shape)), tuple(shape))
        return (self._builder.index(shape, position) + first).random()

    def normal(self, shape: Sequence[Size], seed: int | None = None) -> Value:
        """By Box and Muller's method."""
        radius = (-2 * (1 - self.uniform(shape, seed)).map(ge.LogOp)).map(ge.SqrtOp)
        return radius * (math.tau * self.uniform(shape, seed)).map(ge.CosOp)

    def is_seed(self, op: Operation) -> bool:
        return self._seed in op.results

    def _drawn_seed(self) -> Value:
        """It is drawn at the start, so that it splits no fusion."""
        if self._seed is None:
            op = ge.LibraryOp.of(
                [],
                [tensor_type(TensorSpec(DType.int64, ()))],
                operator=StringAttr(SEED_OPERATOR),
                arguments=StringAttr(LibraryCall([1 << 62, []], {"device": OWN_DEVICE}).to_json()),
            )
            Rewriter.insert_op(op, InsertPoint.at_start(self._builder.function.body.block))
            self._seed = self._builder.wrap(op.results[0]).named("seed").ssa
        return self._builder.wrap(self._seed)


def between(unit: Value, low: float, high: float, dtype: DType) -> Value:
    """Uniform numbers, scaled. One that rounds to `high` becomes `low`, as in PyTorch."""
    wide = unit.cast(DType.float64 if dtype is DType.float64 else DType.float32)
    scaled = (wide * (high - low) + low).cast(dtype)
    return scaled.eq(high).select(low, scaled)
