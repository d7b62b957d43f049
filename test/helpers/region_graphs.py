"""Random graphs with nested branches and loops, which read and assign inside them."""

import random
from contextlib import contextmanager

from xdsl.builder import Builder as Inserter
from xdsl.ir import Block, Region
from xdsl.rewriter import InsertPoint

from helpers.graphs import Graph
from transroad.dialects import ge
from transroad.dialects.ge import compositions, convolving
from transroad.support.dtypes import DType

SIDE = 8
SHAPE = (SIDE, SIDE)


def region_graph(seed):
    writer = _Writer(random.Random(seed))
    values = writer.statements([writer.graph.tensor(*SHAPE) for _ in range(2)], 6, depth=2)
    return writer.graph.finish(*values[-2:])


class _Writer:
    def __init__(self, chance):
        self.chance, self.graph = chance, Graph()
        self.argument = self.graph.mutable_input("r", DType.float32, SHAPE)

    def ref(self, names):
        """A variable's is made where it is used, so that some exist only inside a region."""
        name = self.chance.choice(names)
        return self.argument if name == "r" else self.graph.variable(name, DType.float32, SHAPE)

    def statements(self, values, count, depth):
        values = list(values)
        plain = [self.product, self.derived, self.exchange, self.rows, self.look_up, self.convolve]
        for _ in range(count):
            x, y = self.chance.choice(values), self.chance.choice(values)
            if depth and self.chance.random() < 0.4:
                values += self.chance.choice([self.branch, self.loop])(values, x, y, depth - 1)
            else:
                values.append(self.chance.choice(plain)(x, y).map(ge.TanhOp))
        return values

    def product(self, x, _):
        return x @ self.ref("uvw").read().T

    def derived(self, x, _):
        return x + self.ref("uv").read().map(ge.SinOp)

    def exchange(self, x, _):
        old = (ref := self.ref("vwr")).read()
        ref.assign(x)
        return old

    def rows(self, x, _):
        (ref := self.ref("wr"))[2:5].assign(x.narrow(0, 0, 3))
        return ref.read()

    def look_up(self, x, y):
        index = self.graph.index([SIDE], 3).cast(DType.int32).cast(DType.int64)
        return compositions.take(x, 0, index) + compositions.softmax(y, 1)

    def convolve(self, x, _):
        filters = self.ref("u").read().reshape([SIDE, SIDE, 1])
        steps = [[1], [0], [1]]
        return convolving.convolve(x.reshape([1, *SHAPE]), filters, [1, *SHAPE], steps).reshape(
            SHAPE
        )

    @contextmanager
    def inside(self, regions, like=()):
        block, outer = Block(arg_types=[x.ssa.type for x in like]), self.graph.point
        regions.append(Region(block))
        self.graph.point = Inserter(InsertPoint.at_end(block))
        yield [*map(self.graph.wrap, block.args)]
        self.graph.point = outer

    def give(self, *values):
        self.graph.insert(ge.YieldOp.of([x.ssa for x in values]))

    def add(self, kind, operands, like, regions):
        types = [x.ssa.type for x in like]
        op = kind.create(operands=[x.ssa for x in operands], result_types=types, regions=regions)
        return [*map(self.graph.wrap, self.graph.insert(op).results)]

    def branch(self, values, x, y, depth):
        """An integer decides, since rounding could tip a comparison of floats."""
        known = self.graph.full([], self.chance.random() < 0.5, DType.bool)
        unknown = self.graph.tensor(dtype=DType.int64) > 0
        regions = []
        for _ in range(2):
            with self.inside(regions):
                self.give(self.statements(values, 2, depth)[-1])
        return self.add(ge.IfOp, [self.chance.choice([known, unknown, unknown])], [x], regions)

    def loop(self, values, x, y, depth):
        carried, regions = [self.graph.full([], self.chance.randrange(3), DType.int64), x, y], []
        with self.inside(regions, carried) as (left, _, _):
            self.give(left > 0)
        with self.inside(regions, carried) as (left, a, b):
            self.give(left - 1, self.statements([*values, a, b], 2, depth)[-1], a)
        return self.add(ge.WhileOp, carried, carried, regions)[1:]
