"""A seeded share of `make fuzz`."""

import pytest

from fuzzing import checks, programs

COUNTS = {
    "passes": 25,
    "native": 40,
    "triton": 10,
    "pytorch": 10,
    "ir": 100,
    "layouts": 100,
    "saved": 40,
    "onnx": 50,
    "modules": 25,
    "actions": 12,
    "interrupts": 2,
    "numerics": 3,
    "encodings": 3,
}


@pytest.mark.parametrize("kind", checks.CHECKS)
def test_a_share(kind):
    checks.run(kind, COUNTS[kind], seed=0)


def test_a_failure_shrinks_to_few_steps(monkeypatch):
    def check(seed, steps):
        assert "zero_" not in programs.Program(seed, steps).text, len(steps)

    monkeypatch.setitem(checks.CHECKS, "pytorch", check)
    with pytest.raises(AssertionError, match=r"^[12]\n"):
        checks.run("pytorch", 100, seed=0)
