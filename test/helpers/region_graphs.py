"""Random graphs with nested branches and loops, which read and assign inside them.

Integers decide every branch and size, since rounding could tip a comparison of floats.
"""

import random
from functools import partial

from helpers.graphs import Graph
from transroad.dialects import ge
from transroad.dialects.ge import compositions, convolving, selecting
from transroad.support.dtypes import DType

SIDE = 8
SHAPE = (SIDE, SIDE)


def region_graph(seed):
    writer = _Writer(random.Random(seed))
    values = writer.statements([writer.graph.tensor(*SHAPE) for _ in range(2)], 5, depth=2)
    return writer.graph.finish(*values[-2:], *writer.ragged[-1:])


class _Writer:
    def __init__(self, chance):
        self.chance, self.graph = chance, Graph()
        self.argument = self.graph.mutable_input("r", DType.float32, SHAPE)
        self.counters = []
        """Those of the loops around."""
        self.ragged = []
        """The values in scope whose number of rows data has decided."""

    def ref(self, names):
        """A variable's is made where it is used, so that some exist only inside a region."""
        name = self.chance.choice(names)
        return self.argument if name == "r" else self.graph.variable(name, DType.float32, SHAPE)

    def statements(self, values, count, depth):
        values = list(values)
        plain = [self.product, self.derived, self.exchange, self.rows, self.look_up, self.convolve]
        plain += [self.exchange, self.select, self.prefix, self.reuse]
        for _ in range(count):
            x, y = self.chance.choice(values), self.chance.choice(values)
            if depth and self.chance.random() < 0.4:
                kind = self.chance.choice([self.branch, self.loop, self.scan])
                values += kind(values, x, y, depth - 1)
            else:
                values.append(self.chance.choice(plain)(x, y).map(ge.TanhOp))
        return values

    def region(self, values, depth, counter=None):
        """Gives the last of some statements. Their sizes from data end with them."""
        outer = self.ragged, self.counters
        self.ragged, self.counters = (
            [*self.ragged],
            [*self.counters, *[counter] * (counter is not None)],
        )
        last = self.statements(values, 2, depth)[-1]
        self.ragged, self.counters = outer
        return last

    def integers(self, *shape):
        """From -3 to 3, but for the rounds of the loops around."""
        return sum(self.counters, self.graph.tensor(*shape, dtype=DType.int64))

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

    def select(self, x, y):
        mask = self.integers(SIDE) > self.chance.choice([0, 2])
        places = selecting.nonzero(mask, partial(self.graph.bind, typical=4))
        self.ragged.append(compositions.take(x, 0, places))
        return y + self.ragged[-1].sum(0) / SIDE

    def prefix(self, x, _):
        count = self.graph.bind(self.integers().map(ge.MaximumOp, 0).map(ge.MinimumOp, SIDE), 4)
        self.ragged.append(x.narrow(0, 0, count))
        (ref := self.ref("wr"))[:count].assign(self.ragged[-1])
        return ref.read()

    def reuse(self, x, y):
        rows = self.chance.choice([x, *self.ragged])
        return rows.T @ self.product(rows, y) / SIDE

    def branch(self, values, x, y, depth):
        known = self.graph.full([], self.chance.random() < 0.5, DType.bool)
        condition = known if self.chance.random() < 0.2 else self.integers() > 0
        sides = [lambda: [self.region(values, depth), x], lambda: [y, self.region(values, depth)]]
        return self.graph.cond(condition, *sides)

    def loop(self, values, x, y, depth):
        def body(left, a, b):
            return [left - 1, self.region([*values, a, b], depth, left), a]

        rounds = self.integers().map(ge.MinimumOp, 3)
        return self.graph.while_loop(lambda left, *_: left > 0, body, [rounds, x, y])[1:]

    def scan(self, values, x, y, depth):
        rows = self.chance.choice([y.narrow(0, 0, 2), *self.ragged])

        def step(at, state):
            new = self.region([*values, state[0] + compositions.take(rows, 0, at)], depth, at)
            return [new], [new.sum(0).reshape([SIDE]) / SIDE]

        state, stacks = self.graph.scan(rows.shape[0], [x], step, self.chance.random() < 0.5)
        self.ragged += stacks
        return [state[0].map(ge.TanhOp)]
