"""Every engine agrees with eager PyTorch on the table of small functions."""

import pytest
import torch

from helpers.torch_cases import CASES
from transroad import Backend


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("engine", ["native", "triton"])
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_agrees_with_eager(case, engine, dynamic):
    torch.compiler.reset()
    backend = Backend(engine=engine)
    case.check(torch.compile(case.function, backend=backend, dynamic=dynamic))
    assert set(backend.report().fallbacks) == case.fallbacks
