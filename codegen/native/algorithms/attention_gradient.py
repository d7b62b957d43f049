"""A gradient of attention, for which only one tile of weights exists at a time.

An item is a block of the result's rows: queries or keys. It packs a block of the others, and for
each tile of rows works out the weights again and adds their product with the block to its sums.
No two items add to one place, so the result does not depend on the threads.
"""

from collections.abc import Mapping
from math import inf

from transroad.codegen.native.algorithms.attention_tiles import KEYS, AttentionTiles
from transroad.codegen.native.algorithms.microkernel import LhsRuns, multiply
from transroad.codegen.native.algorithms.packing import Span, pack
from transroad.codegen.native.algorithms.point import Point
from transroad.codegen.native.llvm import vector_math
from transroad.codegen.native.llvm.builder import Code, Matrix
from transroad.codegen.native.llvm.values import Register
from transroad.dialects import kernel
from transroad.dialects.kernel.access import LANE
from transroad.dialects.kernel.cpu_schedules import PackedAttention
from transroad.support.index import Size, ceil_div, round_up, var
from transroad.support.target import CpuTarget

_OF_ROWS = ("own", "lhs", "sums")
"""The scratch matrices with a row for each of the item's."""


class AttentionGradientLoops(AttentionTiles):
    def __init__(self, function: kernel.FuncOp, schedule: PackedAttention, target: CpuTarget):
        super().__init__(function, schedule, target)
        (self.op,) = function.find(kernel.AttendGradientOp)

    def scratch(self) -> Mapping[str, tuple[Size, Size]]:
        columns, tile = round_up(self.domain["n"], self.value_width), (self.height, KEYS)
        shapes = {
            "own": self._rows_shape("k"),
            "other": self._panels_shape("k"),
            "terms": (KEYS, columns),
            "weights": tile,
            "sums": (var("tiles") * self.height, columns),
        }
        if self.op.slopes:
            shapes |= {"lhs": self._rows_shape("v"), "rhs": self._panels_shape("v"), "slopes": tile}
        return shapes

    def write_item(self, item: Size, origin: Point, scratch: Mapping[str, Matrix]) -> None:
        code, op, (point, rows) = origin.code, self.op, self._place(item, origin)
        pack(self, point, op.own, rows, self._whole("k"), scratch["own"])
        if op.slopes:
            pack(self, point, op.slopes.lhs, rows, self._whole("v"), scratch["lhs"])
        for row in code.loop(rows.count):
            for vector in code.loop(scratch["sums"].stride // self.lanes):
                scratch["sums"].put(row, vector * self.lanes, code.floats(0.0))
        for number in code.loop(ceil_div(self.domain["j"], KEYS)):
            block = Span.block(code, "j", self.domain["j"], number, KEYS)
            block = self._visible(point, block, rows)
            with code.when(code.index(block.count) > 0):
                self._block(point, rows, block, scratch)
        for row in code.loop(rows.count):
            for column, mask in code.vectors(self.domain["n"]):
                here = point.at(mask, m=rows.start + row, n=column + LANE)
                here.given(op.result, scratch["sums"].vector(row, column)).store(self.stores)

    def _visible(self, point: Point, block: Span, rows: Span) -> Span:
        """Without the end of `block` that is hidden from all `rows`, which may be all of it."""
        code = point.code
        if self.op.causal and self.op.has_queries_as_rows:
            block = self._up_to_diagonal(code, block, rows)
        elif self.op.causal:
            is_seen = code.index(rows.start) < code.index(block.start + block.count)
            count = code.name(is_seen.select(code.index(block.count), 0), KEYS + 1)
            block = Span("j", block.start, count)
        return self._unmasked(point, self.op.bias, block, rows)

    def _block(self, point: Point, rows: Span, block: Span, scratch: Mapping[str, Matrix]) -> None:
        code, op = point.code, self.op
        self._pack_panels(point, op.other, "k", block, scratch["other"])
        if op.slopes:
            self._pack_panels(point, op.slopes.rhs, "v", block, scratch["rhs"])
        pack(self, point, op.terms, block, self._whole("n"), scratch["terms"])
        for number in code.loop(ceil_div(rows.count, self.height)):
            tile = rows.part(code, number, self.height)
            own = {x: scratch[x].below(number * self.height) for x in _OF_ROWS if x in scratch}
            visible = self._visible(point, block, tile)
            with code.when(code.index(visible.count) > 0):
                self._weigh(point, tile, visible, {**scratch, **own})
                self._accumulate(code, tile, visible, {**scratch, **own})

    def _weigh(self, point: Point, rows: Span, block: Span, scratch: Mapping[str, Matrix]) -> None:
        """Leaves in `weights` what each term is to be multiplied by."""
        code, slopes, weights = point.code, self.op.slopes, scratch["weights"]
        self._dots("k", rows, block, scratch["own"], scratch["other"], weights)
        if slopes:
            self._dots("v", rows, block, scratch["lhs"], scratch["rhs"], scratch["slopes"])
        # Rows are inside, since those of a key's gradient lie side by side in a stored bias.
        for column, mask in code.vectors(block.count):
            line = point.at(mask, j=block.start + column + LANE)
            line.hoist(self.op.operands, self.along)
            for row in code.loop(rows.count):
                here = line.at(m=rows.start + row)
                weight = self._weight(here, weights.vector(row, column))
                if slopes:
                    weight *= scratch["slopes"].vector(row, column) - here.floats(slopes.drift)
                weights.put(row, column, weight)

    def _weight(self, point: Point, product: Register) -> Register:
        score = product * self.op.factor
        if self.op.bias:
            score += point.floats(self.op.bias)
        if self.op.causal:
            order = "mj" if self.op.has_queries_as_rows else "jm"
            query, key = (point.code.index(point.position[axis]) for axis in order)
            score = (key > query).select(-inf, score)
        return vector_math.decay((score - point.floats(self.op.log_sum_exp)).at_most(0.0))

    def _accumulate(
        self, code: Code, rows: Span, block: Span, scratch: Mapping[str, Matrix]
    ) -> None:
        left = LhsRuns(scratch["weights"].address)
        for panel in code.loop(ceil_div(self.domain["n"], self.value_width)):
            sums, terms = (scratch[x].beside(panel * self.value_width) for x in ("sums", "terms"))
            for height in code.cases(rows.count, self._heights()):
                shape = height, self.value_width // self.lanes
                for row, column, new in multiply(code, shape, block.count, left, terms.vector):
                    sums.put(row, column, sums.vector(row, column) + new)
