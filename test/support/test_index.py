"""Index expressions against Python's integers, on seeded random expressions."""

import itertools
import operator
import random

import pytest
from xdsl.context import Context
from xdsl.parser import Parser

from transroad.dialects.attributes import parse_size
from transroad.support import index
from transroad.support.index import (
    evaluate,
    flatten,
    round_up,
    simplify,
    unflatten,
    upper_envelope,
    var,
)

i, j, n = map(var, "ijn")
EXTENTS = {"i": 6, "j": n}
POINTS = [{"i": a, "j": b, "n": size} for size in (1, 2, 5) for a in range(6) for b in range(size)]


def random_formula(rng, depth=4):
    """A function that works on expressions and on integers alike."""
    if not depth or rng.random() < 0.15:
        leaf = rng.choice(["i", "i", "j", "j", "n", rng.randint(-3, 9)])
        return lambda values: values.get(leaf, leaf)
    left, right = random_formula(rng, depth - 1), random_formula(rng, depth - 1)
    if rng.random() < 0.55:
        combine = rng.choice([operator.add, operator.add, operator.sub, operator.mul])
        return lambda values: combine(left(values), right(values))
    divide = rng.choice([operator.floordiv, operator.mod])
    scale, slope, rest = rng.choice([1, 2, 3, 4, 6]), *rng.choice([(0, 1), (0, 1), (1, 0), (1, 1)])
    return lambda values: divide(left(values), scale * (slope * values["n"] + rest))


def samples(seed):
    """Expressions, each with its true value at every point."""
    rng = random.Random(seed)
    for formula in (random_formula(rng) for _ in range(100)):
        yield formula({"i": i, "j": j, "n": n}), [*map(formula, POINTS)]


@pytest.mark.parametrize("seed", range(3))
def test_building_and_simplifying_keep_the_value(seed):
    for size, expected in samples(seed):
        for form in (size, simplify(size, EXTENTS)):
            assert [evaluate(form, point) for point in POINTS] == expected, (size, form)


@pytest.mark.parametrize("seed", range(3))
def test_what_is_proved_is_true(seed):
    for size, expected in samples(seed):
        assert min(expected) >= 0 or not index.is_nonnegative(size, EXTENTS), size
        assert set(expected) <= set(range(8)) or not index.is_within(size, 8, EXTENTS), size


def test_printing_then_parsing_keeps_the_value():
    for size, expected in samples(3):
        parsed = parse_size(Parser(Context(), str(size)))
        assert [evaluate(parsed, point) for point in POINTS] == expected, size


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ((6 * j + i) // 6, j),
        ((6 * j + i) % 6, i),
        ((n * i + j) // n, i),
        (4 * (j // 4) + j % 4, j),
        (j // 2 // 3, j // 6),
        (i // 8, 0),
    ],
)
def test_ranges_remove_divisions(size, expected):
    assert simplify(size, EXTENTS) == expected


def test_unflatten_inverts_flatten():
    shape = (6, n, 3)
    at = index.axes(3)
    restored = unflatten(flatten(at, shape), shape)
    assert tuple(simplify(size, index.by_axis(shape)) for size in restored) == at
    everywhere = list(itertools.product(range(2), range(3), range(4)))
    assert [unflatten(position, (2, 3, 4)) for position in range(24)] == everywhere


def test_the_upper_envelope_bounds_each_size():
    assert index.upper_envelope([2 * n + 1, n * n, 5]) == n * n + 2 * n + 5


def test_an_envelope_holds_where_a_size_shrinks_as_its_symbol_grows():
    n = var("n")
    left = round_up(12 * (40 - n), 64)
    sizes = [left, 256, n * left, round_up(left // 3 + n, 64), 2 * round_up(40 - n, 64) + n]
    for a in sizes:
        for b in sizes:
            envelope = upper_envelope([a, b])
            assert index.is_at_least(envelope, a)
            assert index.is_at_least(envelope, b)
            for at in ({"n": value} for value in range(41)):
                assert evaluate(envelope, at) >= max(evaluate(a, at), evaluate(b, at))
