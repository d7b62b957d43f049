"""The patches that pooling reduces, written once for all front ends."""

from collections.abc import Sequence

from transroad.dialects.ge.builder import Value
from transroad.support.index import Index, Shape, Size, axes


class Pool:
    """Patches `[..., outputs..., taps...]` over the last `count` axes, for a result of `shape`."""

    def __init__(self, shape: Shape, count: int, *settings: Sequence[Size]):
        """The settings are the kernel's size, the strides, the padding and the dilations."""
        taps, self.strides, self.padding, self.dilations = (
            ([*(setting or settings[0])] * count)[:count] for setting in settings
        )
        self.count, rank = count, len(shape)
        self.shape: Shape = (*shape, *taps)
        self.over = range(rank, rank + count)
        index = axes(rank + count)
        steps = zip(index[rank - count : rank], index[rank:], *self._steps, strict=True)
        self.at: Index = (*index[: rank - count], *(o * s + t * d - p for o, t, s, p, d in steps))

    @property
    def _steps(self) -> list[list[Size]]:
        return [self.strides, self.padding, self.dilations]

    def patches(self, x: Value, fill: float) -> Value:
        return x.window(self.shape, self.at, fill)

    def holders(self, shape: Shape) -> tuple[Shape, Index, list[Size]]:
        """For a source of `shape`: the patches that may hold each element, as a window.

        Also sizes that are all positive where a patch reaches from before that element to past it.
        """
        index, counts, places, guards = axes(len(self.shape)), [], [], []
        for axis, stride, padding, dilation in zip(self.over, *self._steps, strict=True):
            position, reach = index[axis - self.count] + padding, (self.shape[axis] - 1) * dilation
            counts.append(reach // stride + 1)
            places.append(position // stride - index[axis])
            guards.append(reach + 1 - position % stride - index[axis] * stride)
        return (*shape, *counts), (*index[: -2 * self.count], *places), guards
