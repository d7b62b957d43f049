"""The front end and the evaluator, against eager PyTorch."""

import pytest

from helpers.evaluating import Evaluating
from helpers.torch_cases import CASES

# Symbolic tracing is slow, so only the cases that do arithmetic on sizes run that way too.
DYNAMIC = [
    "advanced_indexing",
    "channel_norms",
    "complex_numbers_in_between",
    "convolution_with_settings_from_sizes",
    "factories",
    "grouped_causal_attention",
    "outputs_that_alias",
    "padding",
    "python_numbers",
    "sizes_that_are_equal_by_a_guard",
    "slices",
    "strided_inputs",
    "windows",
    "writes_to_slices",
]


@pytest.mark.parametrize(
    ("name", "dynamic"), [*((name, False) for name in CASES), *((name, True) for name in DYNAMIC)]
)
def test_agrees_with_eager(name, dynamic):
    case, backend = CASES[name], Evaluating()
    case.check(backend.compile(case.function, fullgraph=True, dynamic=dynamic))
    assert backend.fallbacks == case.fallbacks
