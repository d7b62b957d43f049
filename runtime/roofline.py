"""What a kernel has to do, and how fast a device could do it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

from transroad.dialects import kernel
from transroad.dialects.attributes import dtype_of
from transroad.support.index import evaluate


@dataclass(frozen=True)
class Limits:
    flops: float
    """Each second, in a loop of nothing but multiply-adds."""
    bytes: float
    """Each second, read from memory that no cache holds."""

    def seconds(self, flops: float, moved: float) -> float:
        """The least time for this work."""
        return max(flops / self.flops, moved / self.bytes)


@dataclass(frozen=True)
class Cost:
    function: kernel.FuncOp

    def at(self, sizes: Sequence[int]) -> tuple[int, int]:
        """The operations of its products, and the bytes that it touches, each counted once."""
        function, named = self.function, {f"s{i}": size for i, size in enumerate(sizes)}
        extents = {axis: evaluate(n, named) for axis, n in function.domain.items()}
        along, moved = function.accesses().along, 0
        for buffer in function.buffers:
            assert isinstance(buffer.type, kernel.BufferType)
            values = (use.operation for use in buffer.uses)
            axes = (
                along[x.value if isinstance(x, kernel.StoreOp) else x.results[0]] for x in values
            )
            touched = sum(prod(extents[axis] for axis in each) for each in axes)
            span = evaluate(buffer.type.span.data[0], named)
            moved += min(touched, span) * dtype_of(buffer.type.element).itemsize
        return _flops(function.kind, extents), moved


def _flops(kind: kernel.KernelKind, extents: Mapping[str, int]) -> int:
    if kind in (kernel.KernelKind.attention, kernel.KernelKind.attention_gradient):
        scores = prod(size for axis, size in extents.items() if axis not in "nkv")
        return 2 * scores * sum(extents.get(axis, 0) for axis in "nkv")
    return 2 * prod(extents.values()) if kind is kernel.KernelKind.contraction else 0
