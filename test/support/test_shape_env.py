"""An answer about sizes is proved, or holds wherever its guards do."""

import operator
from itertools import product

import pytest

from transroad.support.index import evaluate
from transroad.support.shape_env import ShapeEnv, SymbolInfo


def test_what_the_ranges_prove_needs_no_guard():
    sizes = ShapeEnv()
    n = sizes.declare("n", SymbolInfo(hint=5, least=2))
    assert sizes.holds(n - 2) and not sizes.holds(1 - n) and sizes.hint(2 * n) == 10
    assert sizes.guards == ()
    assert sizes.holds(n - 3)
    assert sizes.guards == (n - 3,)


@pytest.mark.parametrize(
    ("question", "truth"),
    [
        (ShapeEnv.equal, operator.eq),
        (ShapeEnv.minimum, min),
        (ShapeEnv.maximum, max),
        (lambda sizes, a, b: sizes.holds(a - b), operator.ge),
        (lambda sizes, a, b: sizes.constant(a * b), operator.mul),
    ],
)
def test_an_answer_is_right_wherever_its_guards_hold(question, truth):
    points = [{"a": a, "b": b} for a, b in product(range(1, 5), repeat=2)]
    for hints in points:
        sizes = ShapeEnv()
        symbols = [sizes.declare(name, SymbolInfo(hint, 1)) for name, hint in hints.items()]
        answer = question(sizes, *symbols)
        served = [x for x in points if all(evaluate(guard, x) >= 0 for guard in sizes.guards)]
        assert hints in served
        assert all(evaluate(answer, x) == truth(*x.values()) for x in served)
