"""The front end and the evaluator, against eager PyTorch."""

import pytest

from helpers.evaluating import Evaluating
from helpers.torch_cases import CASES


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dynamic", [False, True])
def test_agrees_with_eager(name, dynamic):
    case, backend = CASES[name], Evaluating()
    case.check(backend.compile(case.function, fullgraph=True, dynamic=dynamic))
    assert [
        (f.operator, f.reason)
        for g in backend.graphs
        for f in g.fallbacks
        if f.operator not in case.fallbacks
    ] == []
    assert backend.fallbacks == case.fallbacks
