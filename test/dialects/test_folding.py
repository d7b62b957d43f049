"""Folding gives what the ops mean."""

import pytest
import torch

from transroad.dialects.ge.folding import ElementFolder, NotFoldable, fold
from transroad.dialects.ge.graph import GraphBuilder
from transroad.support.dtypes import DType
from transroad.support.index import axes
from transroad.support.shape_env import ShapeEnv, SymbolInfo


def test_both_ways_of_folding_agree():
    build = GraphBuilder()
    (position,) = axes(1)
    doubled = build.index([3], position) * build.full([3], 2, DType.int64)
    assert fold(doubled.ssa.owner) == 2 * position
    assert ElementFolder(ShapeEnv(), None).elements(doubled.ssa) == [0, 2, 4]


def test_elements_may_be_sizes_and_leave_guards():
    build, sizes = GraphBuilder(), ShapeEnv()
    n = build.symbol("n", 5, 1)
    sizes.declare("n", SymbolInfo(5, 1))
    length, folder = build.full([], n, DType.int64), ElementFolder(sizes, None)
    assert folder.elements((length + 1).ssa) == [n + 1] and not sizes.guards
    assert folder.elements((length < 8).ssa) == [1] and sizes.guards == (7 - n,)


def test_a_variable_is_never_folded():
    weight = GraphBuilder().variable("w", "float32", [2]).read()
    with pytest.raises(NotFoldable):
        ElementFolder(ShapeEnv(), None).elements((weight + 1).ssa)


@pytest.mark.parametrize("dtype", [DType.float16, DType.bfloat16, DType.float32])
def test_floats_are_rounded_to_their_dtype(dtype):
    ties = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11]
    numbers = torch.tensor([*ties, -0.1, 1e-40, 3.4e38, 7e4, torch.inf, torch.nan])
    x = GraphBuilder().input("x", "float32", [len(numbers)]).cast(dtype)
    found = ElementFolder(ShapeEnv(), lambda _: numbers.numpy()).elements(x.ssa)
    expected = numbers.to(getattr(torch, dtype.name)).float()
    torch.testing.assert_close(torch.tensor(found), expected, rtol=0, atol=0, equal_nan=True)
