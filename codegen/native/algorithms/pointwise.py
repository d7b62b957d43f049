"""Pointwise kernels: vectors along the last axis."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from math import prod

from xdsl.dialects.builtin import bf16, f32

from transroad.codegen.native.algorithms.base import Algorithm, Work, share
from transroad.codegen.native.algorithms.packing import Span, pack
from transroad.codegen.native.algorithms.point import Point
from transroad.codegen.native.llvm.builder import Matrix
from transroad.codegen.native.llvm.scalar_ops import to_memory
from transroad.codegen.native.llvm.values import Register
from transroad.dialects import kernel
from transroad.dialects.kernel.access import LANE
from transroad.dialects.kernel.cpu_schedules import VectorLoop
from transroad.support.index import Size, ceil_div, product, var
from transroad.support.target import CpuTarget


class PointwiseLoops(Algorithm[VectorLoop]):
    """Works in blocks of one row, or of several when some loads must be transposed."""

    PARAMETERS = ("blocks",)

    def __init__(self, function: kernel.FuncOp, schedule: VectorLoop, target: CpuTarget):
        super().__init__(function, schedule, target)
        self.channels = self.batch[-1] if schedule.interleaved else None
        *self.outer, self.last = [x for x in self.batch if x != self.channels] or ["none"]
        self.down = schedule.transposed or "row"
        self.domain = {self.last: 1, self.down: 1} | self.domain
        self.block = (self.lanes if schedule.transposed else 1, schedule.columns)
        self.transposed: list[kernel.LoadOp] = []
        if schedule.transposed:
            self.outer.remove(self.down)
            self.transposed = [*filter(self._is_transposed, function.find(kernel.LoadOp))]

    def _is_transposed(self, load: kernel.LoadOp) -> bool:
        if load.result.type not in (f32, bf16) or self.is_vectorizable(load.result, self.last):
            return False
        return self.accesses.is_contiguous(load, self.down, self.lanes)

    @cached_property
    def _adds_apart(self) -> bool:
        """Whether points that differ on the outermost axis never add to one place."""
        return bool(self.outer) and all(
            self.function.separates(self.outer[0], x) for x in self.stores
        )

    def _grid(self, extents: Mapping[str, Size]) -> tuple[Size, Size]:
        rows, columns = extents.get(self.down, 1), extents.get(self.last, 1)
        return ceil_div(rows, self.block[0]), ceil_div(columns, self.block[1])

    def partition(self, extents: Mapping[str, int], threads: int) -> Work:
        total = product([*(extents[axis] for axis in self.outer), *self._grid(extents)])
        assert isinstance(total, int)
        vectors = -(-prod(extents.values()) // (max(total, 1) * self.lanes))
        blocks = share(total, vectors * len(self.function.body.block.ops), threads)
        if threads == 1 or any(store.accumulate for store in self.stores):
            slices = extents[self.outer[0]] if threads > 1 and self._adds_apart else 1
            each = max(total // max(slices, 1), 1)
            blocks = -(-blocks // each) * each
        return Work(-(-total // blocks), {"blocks": blocks})

    def scratch(self) -> Mapping[str, tuple[Size, Size]]:
        return {f"load{i}": self.block for i in range(len(self.transposed))}

    def write_item(self, item: Size, origin: Point, scratch: Mapping[str, Matrix]) -> None:
        code, first = origin.code, item * var("blocks")
        high, wide = map(code.opaque, self._grid(self.domain))
        total = product([*(self.domain[axis] for axis in self.outer), high, wide])
        tiles = dict(zip((op.result for op in self.transposed), scratch.values(), strict=True))
        for step in code.loop(code.least(var("blocks"), total - first)):
            block = code.opaque(first + step)
            row_block = code.opaque(block // wide)
            places = zip(
                (self.down, self.last), (row_block % high, block % wide), self.block, strict=True
            )
            rows, columns = (
                Span.block(code, axis, self.domain[axis], code.opaque(number), size)
                for axis, number, size in places
            )
            point = origin.at(**self.unravel(code, code.opaque(row_block // high), self.outer))
            for value, tile in tiles.items():
                pack(self, point, value, rows, columns, tile)
            for row in code.loop(rows.count):
                line = point.at(**{rows.axis: rows.start + row})
                line.hoist((op.value for op in self.stores), self.along)
                for column, mask in code.vectors(columns.count):
                    here = line.at(mask, **{columns.axis: columns.start + column + LANE})
                    for value, tile in tiles.items():
                        here.given(value, tile.vector(row, column))
                    if self.channels:
                        self._store_interleaved(here, self.channels)
                    else:
                        here.store(self.stores)

    def _store_interleaved(self, point: Point, axis: str) -> None:
        count, lanes = self.domain[axis], self.lanes
        assert isinstance(count, int)
        channels = [point.at(**{axis: channel}) for channel in range(count)]
        results = [
            [to_memory(x.get(op.value), op.value.type).spread(lanes) for x in channels]
            for op in self.stores
        ]
        first = point.at(**{self.last: point.position[self.last] - LANE, axis: 0})
        for op, vectors in zip(self.stores, results, strict=True):
            for part in range(count):
                places = [divmod(part * lanes + lane, count) for lane in range(lanes)]
                mask = point.mask and point.mask.shuffle([lane for lane, _ in places])
                address = first.place_of(op).offset(
                    point.code.number(part * lanes), vectors[0].element
                )
                address.store(_picked(vectors, places), mask)


def _picked(vectors: Sequence[Register], places: Sequence[tuple[int, int]]) -> Register:
    """Each of the `places` is a lane, and the number of its vector."""
    result = vectors[0].shuffle([lane for lane, _ in places])
    for number, vector in enumerate(vectors[1:], 1):
        picks = [len(places) + lane if n == number else i for i, (lane, n) in enumerate(places)]
        result = result.shuffle(picks, vector)
    return result
