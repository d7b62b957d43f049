"""Random graphs with many small kernels, of which some can run side by side."""

import random
from contextlib import nullcontext

from helpers.graphs import Graph
from helpers.random_graphs import library_call
from transroad.dialects import ge
from transroad.support.dtypes import DType


def branching_graph(seed, steps=9):
    """For an odd seed, the number of rows is the symbol `n`."""
    choose, graph = random.Random(seed), Graph()
    rows = graph.symbol("n", 4) if seed % 2 else 4
    refs = [graph.mutable_input("r", DType.float32, (rows, 8)) for _ in range(2)]
    weights = [graph.variable(name, DType.float32, (8, 8)) for name in "vw"]

    def product(x, _):
        return (x @ choose.choice(weights).read()).map(ge.TanhOp)

    def center(x, y):
        return x - y.max(choose.randrange(2))

    def exchange(x, _):
        old = (ref := choose.choice(refs)).read()
        ref.assign(x)
        return old

    def learn(x, y):
        choose.choice(weights).assign((x.T @ y).map(ge.TanhOp))
        return x + y

    def library(x, _):
        return library_call(x, "aten.alias.default")

    values = [product(graph.tensor(rows, 8), None) for _ in range(2)]
    for _ in range(steps):
        step = choose.choice([*[product] * 3, *[center] * 2, exchange, exchange, learn, library])
        with graph.on_stream(choose.choice("ab")) if choose.random() < 0.15 else nullcontext():
            values.append(step(choose.choice(values), choose.choice(values)))
    return graph.finish(*(x for x in values if not x.ssa.uses))
