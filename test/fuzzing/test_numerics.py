"""A seeded share of the numerical properties, and proof that a broken one is noticed."""

import pytest

from fuzzing import numerics
from transroad.dialects import ge
from transroad.dialects.ge import compositions


@pytest.mark.parametrize("kind", numerics.KINDS, ids=lambda kind: kind.__name__)
def test_a_share(kind):
    for number in range(2):
        numerics.check(f"{kind.__name__} {number}", [kind])


def test_a_variance_that_cancels_is_found(monkeypatch):
    def moments(x, over):
        x = compositions.widened(x)
        center = compositions.mean(x, over)
        variance = compositions.mean(x * x, over) - center * center
        return x - center, center, variance.map(ge.MaximumOp, 0)

    monkeypatch.setattr(compositions, "moments", moments)
    with pytest.raises(AssertionError, match="the error is"):
        for seed in range(10):
            numerics.check(seed, [numerics.norm])
