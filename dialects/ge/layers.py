"""The builder's layers and activations. Their arguments are `torch.nn.functional`'s."""

from collections.abc import Sequence
from typing import TypeAlias

from transroad.dialects import ge
from transroad.dialects.ge import compositions
from transroad.dialects.ge.builder import Builder, Value, checked
from transroad.dialects.ge.convolving import convolve
from transroad.dialects.ge.pooling import Pool
from transroad.support.errors import Error
from transroad.support.index import Size, is_nonnegative, product

PerAxis: TypeAlias = int | Sequence[int]
"""One number for all the spatial axes, or one for each."""


class LayerBuilder(Builder):
    def linear(self, x: Value, weight: Value, bias: Value | None = None) -> Value:
        """`x @ weight.T + bias`."""
        y = checked(x) @ checked(weight).T
        return y if bias is None else y + bias

    def conv(
        self,
        x: Value,
        weight: Value,
        bias: Value | None = None,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
    ) -> Value:
        """`[N, C, ...]` with a filter `[O, C / groups, ...]`, over one to three axes."""
        is_alike = checked(x).rank == checked(weight).rank > 2
        if not is_alike or x.shape[1] != weight.shape[1] * groups:
            message = f"cannot convolve {x.spec} with {weight.spec} in {groups} groups"
            raise Error(message, hint="give [N, C, H, W] and [O, C / groups, h, w]")
        steps, sizes = _slide(x, weight.shape[2:], stride, padding, dilation)
        y = convolve(x, weight, (x.shape[0], weight.shape[0], *sizes), steps)
        if bias is not None:
            y = y + checked(bias).cast(y.dtype).reshape([weight.shape[0], *[1] * len(sizes)])
        return y.cast(x.dtype)

    def max_pool(
        self, x: Value, size: PerAxis, stride: PerAxis | None = None, padding: PerAxis = 0
    ) -> Value:
        """Over the axes after `[N, C]`. By default the stride is the size."""
        pool = _pool(x, size, stride, padding)
        best = pool.patches(x, x.dtype.limits[0]).max(pool.over)
        return best.reshape(pool.shape[: x.rank]).named("max_pool")

    def avg_pool(
        self, x: Value, size: PerAxis, stride: PerAxis | None = None, padding: PerAxis = 0
    ) -> Value:
        """As `max_pool`. Padding counts as zeros."""
        pool = _pool(x, size, stride, padding)
        total = compositions.widened(pool.patches(x, 0)).sum(pool.over)
        mean = total / product(pool.shape[x.rank :])
        return mean.reshape(pool.shape[: x.rank]).named("avg_pool").cast(x.dtype)

    def layer_norm(
        self, x: Value, weight: Value | None = None, bias: Value | None = None, eps: float = 1e-5
    ) -> Value:
        """Over the last axis."""
        normal, _, _ = compositions.normalize(compositions.widened(checked(x)), [-1], eps)
        return compositions.affine(normal, weight, bias).cast(x.dtype)

    def softmax(self, x: Value, axis: int = -1) -> Value:
        return compositions.softmax(checked(x), axis)

    def relu(self, x: Value) -> Value:
        return compositions.relu(checked(x))

    def leaky_relu(self, x: Value, slope: float = 0.01) -> Value:
        return (checked(x) > 0).select(x, x * slope)

    def gelu(self, x: Value, approximate: bool = False) -> Value:
        return compositions.gelu(checked(x), approximate)

    def silu(self, x: Value) -> Value:
        wide = compositions.widened(checked(x))
        return (wide * compositions.sigmoid(wide)).named("silu").cast(x.dtype)

    def sigmoid(self, x: Value) -> Value:
        return compositions.sigmoid(checked(x))

    def tanh(self, x: Value) -> Value:
        return checked(x).map(ge.TanhOp)

    def exp(self, x: Value) -> Value:
        return checked(x).map(ge.ExpOp)

    def log(self, x: Value) -> Value:
        return checked(x).map(ge.LogOp)

    def sqrt(self, x: Value) -> Value:
        return checked(x).map(ge.SqrtOp)


def _pool(x: Value, size: PerAxis, stride: PerAxis | None, padding: PerAxis) -> Pool:
    taps = _for_each_axis(checked(x), "size", size, 1)
    steps, sizes = _slide(x, taps, size if stride is None else stride, padding, 1)
    return Pool((*x.shape[:2], *sizes), len(taps), taps, *steps)


def _slide(
    x: Value, taps: Sequence[Size], stride: PerAxis, padding: PerAxis, dilation: PerAxis
) -> tuple[list[list[int]], list[Size]]:
    """The strides, padding and dilations of a window, and how many places it takes on each axis."""
    settings = ("stride", stride, 1), ("padding", padding, 0), ("dilation", dilation, 1)
    steps = [_for_each_axis(x, *each) for each in settings]
    spans = zip(x.shape[2:], taps, *steps, strict=True)
    sizes = [(n + 2 * p - d * (t - 1) - 1) // s + 1 for n, t, s, p, d in spans]
    if any(is_nonnegative(-size) for size in sizes):
        raise Error(f"a window of {list(taps)} does not fit in {x.spec}", hint="pad it")
    return steps, sizes


def _for_each_axis(x: Value, what: str, given: PerAxis, least: int) -> list[int]:
    if not 1 <= (count := x.rank - 2) <= 3:
        raise Error(f"expected [N, C] and one to three more axes, not {x.spec}")
    numbers = list(given) if isinstance(given, Sequence) else [given] * count
    if len(numbers) != count or not all(isinstance(n, int) and n >= least for n in numbers):
        raise Error(f"the {what} is a whole number from {least} up, or {count} such, not {given!r}")
    return numbers
