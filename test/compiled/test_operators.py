"""The table of small functions, as compiled, agrees with eager PyTorch."""

import pytest
import torch
from compiled.engine import checked_engine

from helpers.torch_cases import CASES
from transroad import Backend


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_agrees_with_eager(case):
    case.check(torch.compile(case.function, backend=Backend(engine=checked_engine())))
