"""Attention with an online softmax: only one tile of scores exists at a time.

An item is a block of queries. It packs a block of keys and values, and for each tile of queries
scores the keys, updates each row's running maximum and sum, and adds the weighted values.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from math import inf

from transroad.codegen.native.algorithms.attention_tiles import KEYS, AttentionTiles
from transroad.codegen.native.algorithms.dot_product import dot_block
from transroad.codegen.native.algorithms.microkernel import LhsRuns, heights, multiply
from transroad.codegen.native.algorithms.packing import Span, pack
from transroad.codegen.native.algorithms.point import Point
from transroad.codegen.native.algorithms.reduction import across_lanes
from transroad.codegen.native.llvm import vector_math
from transroad.codegen.native.llvm.builder import Code, Matrix
from transroad.codegen.native.llvm.values import F32, Register
from transroad.dialects import kernel
from transroad.dialects.kernel.access import LANE
from transroad.dialects.kernel.cpu_schedules import DecodeAttention, PackedAttention
from transroad.support.index import Size, ceil_div, round_up, var, variables
from transroad.support.target import CpuTarget

_MAX, _SUM, _RESCALE = range(3)
"""The columns of the running state of each query."""


class AttentionLoops(AttentionTiles):
    def __init__(self, function: kernel.FuncOp, schedule: PackedAttention, target: CpuTarget):
        super().__init__(function, schedule, target)
        (self.op,) = function.find(kernel.AttendOp)

    def scratch(self) -> Mapping[str, tuple[Size, Size]]:
        rows, columns = var("tiles") * self.height, round_up(self.domain["n"], self.value_width)
        return {
            "queries": self._rows_shape("k"),
            "keys": self._panels_shape("k"),
            "values": (KEYS, columns),
            "scores": (self.height, KEYS),
            "sums": (rows, columns),
            "state": (rows, 3),
        }

    def write_item(self, item: Size, origin: Point, scratch: Mapping[str, Matrix]) -> None:
        code, (point, queries) = origin.code, self._place(item, origin)
        self._load_queries(point, queries, scratch)
        for row in code.loop(queries.count):
            scratch["state"].put(row, _MAX, code.number(-inf, F32))
            scratch["state"].put(row, _SUM, code.number(0.0, F32))
            for vector in code.loop(scratch["sums"].stride // self.lanes):
                scratch["sums"].put(row, vector * self.lanes, code.floats(0.0))
        visible = self._visible(point, self._whole("j"), queries)
        visible = self._unmasked(point, self.op.bias, visible, queries)
        for block in code.loop(ceil_div(visible.count, KEYS)):
            keys = Span.block(code, "j", visible.count, block, KEYS)
            self._load_keys(point, keys, scratch)
            for tile in code.loop(ceil_div(queries.count, self.height)):
                rows = queries.part(code, tile, self.height)
                own = {
                    x: scratch[x].below(tile * self.height) for x in ("queries", "sums", "state")
                }
                seen = self._visible(point, keys, rows)
                if self.op.bias and "m" in self.along[self.op.bias]:  # it may be a causal mask
                    seen = self._unmasked(point, self.op.bias, seen, rows)
                self._tile(point, rows, seen, {**scratch, **own})
        self._finish(point, queries, scratch)

    def _visible(self, point: Point, keys: Span, queries: Span) -> Span:
        return self._up_to_diagonal(point.code, keys, queries) if self.op.causal else keys

    def _load_queries(self, point: Point, queries: Span, scratch: Mapping[str, Matrix]) -> None:
        pack(self, point, self.op.query, queries, self._whole("k"), scratch["queries"])

    def _load_keys(self, point: Point, keys: Span, scratch: Mapping[str, Matrix]) -> None:
        self._pack_panels(point, self.op.key, "k", keys, scratch["keys"])
        pack(self, point, self.op.value, keys, self._whole("n"), scratch["values"])

    def _products(
        self, point: Point, rows: Span, keys: Span, scratch: Mapping[str, Matrix]
    ) -> None:
        self._dots("k", rows, keys, scratch["queries"], scratch["keys"], scratch["scores"])

    def _values(
        self, point: Point, keys: Span, start: Size, scratch: Mapping[str, Matrix]
    ) -> Callable[[Size, Size], Register]:
        return scratch["values"].beside(start).vector

    def _tile(self, point: Point, rows: Span, keys: Span, scratch: Mapping[str, Matrix]) -> None:
        code, sums, state = point.code, scratch["sums"], scratch["state"]
        self._products(point, rows, keys, scratch)
        self._online_softmax(point, rows, keys, scratch["scores"], state)
        for panel in code.loop(ceil_div(self.domain["n"], self.value_width)):
            start = panel * self.value_width
            left, right = (
                LhsRuns(scratch["scores"].address),
                self._values(point, keys, start, scratch),
            )
            for height in code.cases(rows.count, self._heights()):
                shape = height, self.value_width // self.lanes
                for row, column, new in multiply(code, shape, keys.count, left, right):
                    old = sums.vector(row, start + column)
                    sums.put(row, start + column, old.fma(state.scalar(row, _RESCALE), new))

    def _online_softmax(
        self, point: Point, rows: Span, keys: Span, scores: Matrix, state: Matrix
    ) -> None:
        """Turns scores into weights, relative to the highest score of their row so far."""
        code = point.code
        for group in self._groups(code, rows):
            maxima = [code.local(state.scalar(row, _MAX).spread(self.lanes)) for row in group]
            for column, mask in code.vectors(keys.count):
                line = point.at(mask, j=keys.start + column + LANE)
                line.hoist(filter(None, [self.op.bias]), self.along)
                for row, maximum in zip(group, maxima, strict=True):
                    score = self._score(line.at(m=rows.start + row), scores.vector(row, column))
                    scores.put(row, column, score)
                    maximum.set(maximum.get().at_least(score))
            peaks = [across_lanes(x.get(), Register.at_least) for x in maxima]
            bases = [(peak > -inf).select(peak, 0.0) for peak in peaks]
            totals = [code.local(code.floats(0.0)) for _ in group]
            for vector in code.loop(ceil_div(keys.count, self.lanes), is_hot=True):
                for row, base, total in zip(group, bases, totals, strict=True):
                    weights = vector_math.decay(scores.vector(row, vector * self.lanes) - base)
                    scores.put(row, vector * self.lanes, weights)
                    total.set(total.get() + weights)
            for row, peak, base, total in zip(group, peaks, bases, totals, strict=True):
                rescale = vector_math.decay(state.scalar(row, _MAX) - base)
                added = across_lanes(total.get(), operator.add)
                state.put(row, _SUM, state.scalar(row, _SUM).fma(rescale, added))
                state.put(row, _RESCALE, rescale)
                state.put(row, _MAX, peak)

    def _groups(self, code: Code, rows: Span) -> Iterator[list[Size]]:
        """A whole tile's rows go side by side, which hides the latency of each one's steps."""
        left = code.index(rows.count)
        if self.height in self._heights():
            with code.when(is_whole := left.compare("==", self.height)):
                yield [*range(self.height)]
            left = is_whole.select(0, left)
        for row in code.loop(code.name(left)):
            yield [row]

    def _score(self, point: Point, product: Register) -> Register:
        score = product * self.op.factor
        if self.op.bias:
            score += point.floats(self.op.bias)
        if self.op.causal:
            query, key = (point.code.index(point.position[axis]) for axis in "mj")
            score = (key > query).select(-inf, score)
        return point.mask.select(score, -inf) if point.mask else score

    def _finish(self, point: Point, queries: Span, scratch: Mapping[str, Matrix]) -> None:
        code, state = point.code, scratch["state"]
        per_row = [
            op for op in self.stores if "n" not in self.along[op.value] | variables(op.offset)
        ]
        for row in code.loop(queries.count):
            line, total = point.at(m=queries.start + row), state.scalar(row, _SUM)
            is_fully_masked = total.compare("==", 0.0)
            scale = is_fully_masked.select(0.0, 1.0 / total)
            if self.op.log_sum_exp:
                log_sum_exp = state.scalar(row, _MAX) + vector_math.log(total)
                line.given(self.op.log_sum_exp, is_fully_masked.select(0.0, log_sum_exp))
            line.hoist((op.value for op in per_row), self.along)
            for column, mask in code.vectors(self.domain["n"]):
                here = line.at(mask, n=column + LANE)
                here.given(self.op.result, scratch["sums"].vector(row, column) * scale)
                here.store([op for op in self.stores if op not in per_row])
            line.store(per_row)


class DecodeAttentionLoops(AttentionLoops):
    """For decoding: to pack keys and values would cost more than to read them in place."""

    schedule: DecodeAttention

    def _heights(self) -> Iterable[int]:
        is_static = isinstance(self.domain["m"], int)
        return heights(self.domain["m"], self.height if is_static else DecodeAttention.MOST_QUERIES)

    def _load_queries(self, point: Point, queries: Span, scratch: Mapping[str, Matrix]) -> None:
        pass

    def _load_keys(self, point: Point, keys: Span, scratch: Mapping[str, Matrix]) -> None:
        pass

    def _products(
        self, point: Point, rows: Span, keys: Span, scratch: Mapping[str, Matrix]
    ) -> None:
        operands, mr = (self.op.query, self.op.key), self.schedule.dot_mr
        dot_block(self, point, operands, rows, keys, mr, scratch["scores"])

    def _values(
        self, point: Point, keys: Span, start: Size, scratch: Mapping[str, Matrix]
    ) -> Callable[[Size, Size], Register]:
        def vector(j: Size, column: Size) -> Register:
            n, first = self.domain["n"], start + column
            mask = None if n % self.value_width == 0 else point.code.mask(n - first)
            return point.at(mask, j=keys.start + j, n=first + LANE).floats(self.op.value)

        return vector
