"""Attention with an online softmax: only one tile of scores exists at a time.

An item is a block of queries. It packs a block of keys and values, and for each tile of queries
scores the keys, updates each row's running maximum and sum, and adds the weighted values.
"""

import operator
from collections.abc import Mapping
from math import inf

from transroad.codegen.native import functions
from transroad.codegen.native.code import LANE, Matrix
from transroad.codegen.native.packing import Span, pack
from transroad.codegen.native.point import Point
from transroad.codegen.native.reduction import across_lanes
from transroad.codegen.native.schedule import Schedule, Work
from transroad.codegen.native.tiles import heights, multiply, vectors_for
from transroad.codegen.native.values import F32, Value
from transroad.dialects import kernel
from transroad.support.index import Size, ceil_div, round_up, var, variables
from transroad.support.target import CpuTarget

KEYS = 192
"""Keys in a block: a multiple of every panel width."""

MOST_TILES = 64
"""Tiles of queries in an item."""

_HIGHEST, _TOTAL, _FADE = range(3)
"""The columns of the running state of each query."""


class Attention(Schedule):
    PARAMETERS = ("tiles",)

    def __init__(self, function: kernel.FuncOp, target: CpuTarget):
        super().__init__(function, target)
        (self.op,) = function.find(kernel.AttendOp)
        self.height = target.tile[0]
        self.key_width = vectors_for(self.typical("j"), target) * self.lanes
        self.value_width = vectors_for(self.typical("n"), target) * self.lanes
        self.features = round_up(self.domain["k"], self.lanes)

    def partition(self, extents: Mapping[str, int], threads: int) -> Work:
        batches, total = self.batches(extents), -(-extents["m"] // self.height)
        parts = max(-(-total // MOST_TILES), -(-2 * threads // max(batches, 1)) * (threads > 1), 1)
        tiles = max(-(-total // parts), min(total, 4), 1)
        return Work(batches * -(-total // tiles), {"tiles": tiles})

    def scratch(self) -> Mapping[str, tuple[Size, Size]]:
        rows, columns = var("tiles") * self.height, round_up(self.domain["n"], self.value_width)
        return {
            "queries": (rows + self.lanes, self.features),
            "keys": (KEYS // self.key_width * self.features, self.key_width),
            "values": (KEYS, columns),
            "scores": (self.height, KEYS),
            "sums": (rows, columns),
            "state": (rows, 3),
        }

    def write_item(self, item: Size, origin: Point, scratch: Mapping[str, Matrix]) -> None:
        code, m, step = origin.code, self.domain["m"], var("tiles") * self.height
        high = code.opaque(ceil_div(m, step))
        point = origin.at(**self.unravel(code, code.opaque(item // high), self.batch))
        queries = Span.block(code, "m", m, code.opaque(item % high), step)
        features, columns = (Span(axis, 0, self.domain[axis]) for axis in "kn")
        pack(self, point, self.op.query, queries, features, scratch["queries"])
        for row in code.loop(queries.count):
            scratch["state"].put(row, _HIGHEST, code.number(-inf, F32))
            scratch["state"].put(row, _TOTAL, code.number(0.0, F32))
            for vector in code.loop(scratch["sums"].stride // self.lanes):
                scratch["sums"].put(row, vector * self.lanes, code.floats(0.0))
        visible = self._visible(point, Span("j", 0, self.domain["j"]), queries)
        for block in code.loop(ceil_div(visible.count, KEYS)):
            keys = Span.block(code, "j", visible.count, block, KEYS)
            for panel in code.loop(ceil_div(keys.count, self.key_width)):
                part = keys.part(code, panel, self.key_width)
                into = scratch["keys"].below(panel * self.features)
                pack(self, point, self.op.key, features, part, into)
            pack(self, point, self.op.value, keys, columns, scratch["values"])
            for tile in code.loop(ceil_div(queries.count, self.height)):
                rows = queries.part(code, tile, self.height)
                own = {
                    x: scratch[x].below(tile * self.height) for x in ("queries", "sums", "state")
                }
                self._tile(point, rows, self._visible(point, keys, rows), {**scratch, **own})
        self._finish(point, queries, scratch)

    def _visible(self, point: Point, keys: Span, queries: Span) -> Span:
        if not self.op.causal:
            return keys
        reach = point.code.positive(queries.start + queries.count - keys.start)
        return Span("j", keys.start, point.code.least(keys.count, reach))

    def _tile(self, point: Point, rows: Span, keys: Span, scratch: Mapping[str, Matrix]) -> None:
        code, scores, sums = point.code, scratch["scores"], scratch["sums"]
        choices = heights(self.domain["m"], self.height)
        for panel in code.loop(ceil_div(keys.count, self.key_width)):
            packed = scratch["keys"].below(panel * self.features)
            for height in code.cases(rows.count, choices):
                shape, left = (height, self.key_width // self.lanes), scratch["queries"].scalar
                for row, column, score in multiply(
                    code, shape, self.domain["k"], left, packed.vector
                ):
                    scores.put(row, panel * self.key_width + column, score)
        self._soften(point, rows, keys, scores, scratch["state"])
        for panel in code.loop(ceil_div(self.domain["n"], self.value_width)):
            start = panel * self.value_width
            values = scratch["values"].beside(start)
            for height in code.cases(rows.count, choices):
                shape = height, self.value_width // self.lanes
                for row, column, new in multiply(
                    code, shape, keys.count, scores.scalar, values.vector
                ):
                    old, fade = (
                        sums.vector(row, start + column),
                        scratch["state"].scalar(row, _FADE),
                    )
                    sums.put(row, start + column, old.fma(fade, new))

    def _soften(self, point: Point, rows: Span, keys: Span, scores: Matrix, state: Matrix) -> None:
        """Turns scores into weights, relative to the highest score of their row so far."""
        code = point.code
        for row in code.loop(rows.count):
            before = state.scalar(row, _HIGHEST)
            highest = code.cell(before.spread(self.lanes))
            for column, mask in code.vectors(keys.count):
                here = point.at(mask, m=rows.start + row, j=keys.start + column + LANE)
                score = self._score(here, scores.vector(row, column))
                scores.put(row, column, score)
                highest.set(highest.get().at_least(score))
            state.put(row, _HIGHEST, across_lanes(highest.get(), Value.at_least))
            state.put(row, _FADE, before)
        for row in code.loop(rows.count):
            now = state.scalar(row, _HIGHEST)
            base, total = (now > -inf).select(now, 0.0), code.cell(code.floats(0.0))
            for vector in code.loop(ceil_div(keys.count, self.lanes)):
                weights = functions.decay(scores.vector(row, vector * self.lanes) - base)
                scores.put(row, vector * self.lanes, weights)
                total.set(total.get() + weights)
            fade = functions.decay(state.scalar(row, _FADE) - base)
            added = across_lanes(total.get(), operator.add)
            state.put(row, _TOTAL, state.scalar(row, _TOTAL).fma(fade, added))
            state.put(row, _FADE, fade)

    def _score(self, point: Point, product: Value) -> Value:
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
            line, total = point.at(m=queries.start + row), state.scalar(row, _TOTAL)
            sees_nothing = total.compare("==", 0.0)
            scale = sees_nothing.select(0.0, 1.0 / total)
            if self.op.log_sum_exp:
                log_sum_exp = state.scalar(row, _HIGHEST) + functions.log(total)
                line.given(self.op.log_sum_exp, sees_nothing.select(0.0, log_sum_exp))
            line.hoist((op.value for op in per_row), self.along)
            for column, mask in code.vectors(self.domain["n"]):
                here = line.at(mask, n=column + LANE)
                here.given(self.op.result, scratch["sums"].vector(row, column) * scale)
                here.store([op for op in self.stores if op not in per_row])
            line.store(per_row)
