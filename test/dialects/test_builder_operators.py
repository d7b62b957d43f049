"""Python's operators on the builder's values work on elements, or are errors."""

import operator

import numpy as np
import pytest
import torch

import transroad

X = torch.tensor([2, 0, 3])


@pytest.mark.parametrize(
    "name", ["eq", "ne", "lt", "ge", "and_", "or_", "xor", "add", "sub", "mul"]
)
def test_an_operand_on_either_side(name):
    function, builder = getattr(operator, name), transroad.GraphBuilder()
    size = builder.symbol("n", typical=3)
    x = builder.input("x", torch.int64, (size,))
    others = [3, np.int64(3), size, builder.full((), 3, torch.int64)]
    results = [y for other in others for y in (function(x, other), function(other, x))]
    graph = transroad.Session(engine="reference").add_graph(builder.finish(*results))
    torch.testing.assert_close([*graph(X)], [function(X, 3), function(3, X)] * len(others))


@pytest.mark.parametrize(
    "use",
    [
        lambda x, ref: bool(x),
        lambda x, ref: 0 < x < 1,
        lambda x, ref: max(x, 0),
        lambda x, ref: x in [0, 1],
        lambda x, ref: x == ref,
        lambda x, ref: bool(ref),
        lambda x, ref: ref == 0,
        lambda x, ref: ref != 0,
    ],
)
def test_what_only_a_call_could_answer_is_an_error(use):
    builder = transroad.GraphBuilder()
    x, ref = builder.input("x", torch.float32, (3,)), builder.variable("v", torch.float32, (3,))
    with pytest.raises(transroad.Error, match="hint"):
        use(x, ref)
    assert len({x, ref, x, ref}) == 2
