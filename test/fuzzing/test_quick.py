"""A seeded share of `make fuzz`."""

import pytest

from fuzzing import checks, programs

COUNTS = {
    "passes": 13,
    "native": 20,
    "triton": 10,
    "pytorch": 10,
    "ir": 50,
    "layouts": 100,
    "saved": 20,
    "onnx": 25,
    "modules": 13,
    "actions": 6,
    "interrupts": 1,
    "numerics": 2,
    "regions": 5,
    "encodings": 2,
}


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", checks.CHECKS)
def test_a_share(kind, seed):
    checks.run(kind, COUNTS[kind], seed=seed)


@pytest.mark.parametrize(
    ("kind", "seed", "steps"),
    [
        pytest.param("triton", "2.786", [227383861], id="codes that are one constant"),
        pytest.param("saved", "7.25", [0], id="a step's counter that is no scalar"),
        pytest.param("onnx", "18.11437907", [6498], id="an opset far below zero"),
        pytest.param("native", "59.1073741824", [3965, 35, 192], id="products by one number"),
    ],
)
def test_a_rare_case(kind, seed, steps):
    checks.CHECKS[kind](seed, steps)


def test_a_failure_shrinks_to_few_steps(monkeypatch):
    def check(seed, steps):
        assert "zero_" not in programs.Program(seed, steps).text, len(steps)

    monkeypatch.setitem(checks.CHECKS, "pytorch", check)
    with pytest.raises(AssertionError, match=r"^[12]\n"):
        checks.run("pytorch", 100, seed=0)
