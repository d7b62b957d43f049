"""Every engine agrees with eager PyTorch on the table of small functions."""

import pytest
import torch

from helpers.torch_cases import CASES
from transroad import Backend


@pytest.mark.parametrize(
    ("engine", "dynamic"),
    [
        pytest.param("native", False, id="native-static", marks=pytest.mark.slow),
        pytest.param("native", True, id="native-dynamic"),
        pytest.param("triton", False, id="triton-static"),
        pytest.param("triton", True, id="triton-dynamic", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_agrees_with_eager(case, engine, dynamic):
    torch.compiler.reset()
    backend = Backend(engine=engine)
    case.check(torch.compile(case.function, backend=backend, dynamic=dynamic))
    assert set(backend.report().fallbacks) == case.fallbacks
