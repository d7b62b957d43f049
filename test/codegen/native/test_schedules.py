"""Whatever schedule the verifier lets through is right, and stays inside its buffers."""

import random
from dataclasses import fields, replace

import pytest
from xdsl.utils.exceptions import VerifyException

from helpers.graphs import Graph
from transroad.dialects import kernel
from transroad.dialects.ge import compositions, convolving
from transroad.dialects.kernel.cpu_schedules import LhsPacking

NUMBERS = [1, 2, 3, 4, 5, 8, 16, 24, 32, 48, 64, 4096]
OTHERS = {"lhs": [*LhsPacking], "axis": ["d0", "r0"], "transposed": [None, "d0"], "oihw": [None]}
OTHERS["taps"] = ["r0", "r1", "d0"]
OTHERS["jam"] = [None, ("d0",), ("d0", "d1")]


def edited(function, chance):
    """Its schedules after some random edits, each of which the verifier accepts."""
    for _ in range(12):
        before = function.schedules
        position = chance.randrange(len(before))
        name = chance.choice(fields(before[position])).name
        old = getattr(before[position], name)
        choices = [not old] if type(old) is bool else [*NUMBERS, None] if old is None else NUMBERS
        new = replace(before[position], **{name: chance.choice(OTHERS.get(name, choices))})
        function.schedules = (*before[:position], new, *before[position + 1 :])
        try:
            function.verify_()
        except VerifyException:
            function.schedules = before


def kernels_of_each_kind(rows):
    graph = Graph()
    x, w = graph.tensor(rows, 40), graph.variable("w", "float32", (40, 96)).read()
    image, filters = graph.tensor(1, 16, 5, 5), graph.tensor(24, 16, 3, 3)
    return graph.finish(
        x @ w,
        x @ graph.tensor(100, 40).T,
        x @ graph.tensor(40, 50),
        convolving.convolve(image, filters, [1, 24, 5, 5], [[1], [1], [1]]),
        graph.attention(x, graph.tensor(70, 40), graph.tensor(70, 24), None, 0.2, False)[0],
        compositions.softmax(graph.tensor(48, 35), 0),
        graph.max_pool(graph.tensor(1, 6, 7, 20).transpose([0, 3, 1, 2]), 3, 1, 1).transpose(
            [0, 2, 3, 1]
        ),
        graph.tensor(20, 33).T + graph.tensor(33, 20),
    )


@pytest.mark.parametrize("rows", [2, 16, 50])
def test_edited_schedules(engine, check, monkeypatch, rows):
    chance, compile, changes = (
        random.Random(f"{rows} {engine.target.lanes}"),
        engine._kernels_of,
        [],
    )

    def compile_edited(module):
        for function in kernel.kernels(module).values():
            before = function.schedules
            edited(function, chance)
            changes.append(function.schedules != before)
        return compile(module)

    monkeypatch.setattr(engine, "_kernels_of", compile_edited)
    check(kernels_of_each_kind(rows))
    assert sum(changes) >= 7
