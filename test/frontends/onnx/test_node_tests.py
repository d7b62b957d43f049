"""A seeded sample of ONNX's own tests. `make onnx-tests` runs them all."""

import random

import pytest

from helpers.engines import ENGINES
from helpers.onnx_cases import cases, outcome


@pytest.mark.parametrize("engine", ENGINES)
def test_a_sample_passes_or_is_refused(engine):
    names = random.Random(0).sample(sorted(cases()), 120 if engine[0] == "native" else 60)
    found = {name: outcome(cases()[name], engine=engine[0], device=engine[1]) for name in names}
    assert {name: x for name, x in found.items() if x[0] in ("wrong", "crashed")} == {}
    assert sum(verdict == "passed" for verdict, _ in found.values()) >= 0.7 * len(names)
