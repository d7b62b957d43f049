"""What a lowering knows of its node."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch.fx import Node

from transroad.dialects.ge.builder import Builder, Operand, Value
from transroad.frontends.randomness import Draws
from transroad.frontends.torch.nodes import Unsupported, example
from transroad.frontends.torch.sizes import SympyShapeEnv
from transroad.frontends.torch.specs import Specs
from transroad.support.dtypes import DType
from transroad.support.index import Shape, Size
from transroad.support.layout import TensorSpec
from transroad.support.utils.lazy import cached_property

LARGE = 1 << 16


@dataclass(frozen=True)
class Call:
    """PyTorch has already worked out the results' shapes and dtypes, so lowerings need not."""

    node: Node
    builder: Builder
    specs: Specs
    draws: Draws

    @property
    def sizes(self) -> SympyShapeEnv:
        return self.specs.sizes

    def result(self, position: int) -> TensorSpec:
        traced = example(self.node)
        return self.specs.logical(traced[position] if isinstance(traced, list | tuple) else traced)

    @cached_property
    def shape(self) -> Shape:
        return self.result(0).shape

    @cached_property
    def dtype(self) -> DType:
        return self.result(0).dtype

    def tensor(self, operand: Operand, dtype: DType) -> Value:
        """A tensor or a number as a tensor of `dtype` that broadcasts to the first result."""
        if isinstance(operand, Value):
            return self.aligned(operand, self.shape).cast(dtype)
        return self.builder.full(self.shape, operand, dtype)

    def aligned(self, x: Value, shape: Sequence[Size]) -> Value:
        """`x`, which PyTorch broadcasts to `shape`, with the same size expressions.

        Two sizes can be equal for a reason that we do not see, such as a guard on `n // 3 == 4`.
        """
        for axis in range(-min(x.rank, len(shape)), 0):
            ours, theirs = x.shape[axis], shape[axis]
            if ours not in (1, theirs) and self.sizes.hint(ours) == self.sizes.hint(theirs):
                x = x.narrow(axis, 0, theirs)
        return x

    def leave_if_large(self, x: Value) -> None:
        """For an operator whose kernels lose to PyTorch's by more than a call of that costs."""
        if self.specs.may_fall_back and self.sizes.hint(x.spec.numel) > LARGE:
            raise Unsupported("PyTorch's own kernel is faster at this size")

    def bind(self, count: Value, axis: int = 0) -> Size:
        """Makes this number the size of the first result's `axis`, before anybody asks for that."""
        traced = example(self.node)
        first = traced[0] if isinstance(traced, list | tuple) else traced
        return self.sizes.bind(count, first.shape[axis])

    def fitted(self, *values: Value) -> list[Value]:
        """The leading results, each rounded to its dtype and without the axes it does not keep."""
        specs = map(self.result, range(len(values)))
        return [x.cast(s.dtype).reshape(s.shape) for x, s in zip(values, specs, strict=True)]
