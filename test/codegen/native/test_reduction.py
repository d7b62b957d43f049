import pytest
import torch

from helpers.engines import small_integers
from helpers.graphs import Graph
from transroad.dialects.ge import compositions
from transroad.support.dtypes import DType

SHAPES = [{"m": m, "n": n} for m, n in ((1, 1), (3, 17), (35, 2100), (2100, 35), (0, 3), (3, 0))]


@pytest.mark.parametrize("axis", [0, 1])
def test_softmax_and_norm(check, axis):
    graph = Graph()
    x = graph.tensor("m", "n")
    normal, *_ = compositions.normalize(x, [axis], 1e-2)
    check(graph.finish(compositions.softmax(x, axis), normal), SHAPES)


@pytest.mark.parametrize("dtype", [DType.bool, DType.uint8, DType.int64, DType.bfloat16], ids=str)
def test_each_combiner_also_of_nothing(check, dtype):
    graph = Graph()
    x = graph.tensor("m", "n", dtype=dtype)
    check(graph.finish(x.sum(1), x.max(1), x.min(1)), SHAPES, fill=small_integers)


@pytest.mark.parametrize("over", [(0, 2), (1,), (0, 1, 2)], ids=str)
def test_axes_that_are_not_neighbours(check, over):
    graph = Graph()
    check(graph.finish(graph.tensor(5, 7, 19).transpose([2, 0, 1]).sum(over)))


def test_nan_propagates_from_any_lane(check):
    graph = Graph()
    x = graph.tensor(19, 19)

    def fill(spec, shape):
        return torch.randn(shape).masked_fill(torch.eye(*shape).bool(), torch.nan)

    check(graph.finish(x.max(0), x.max(1), x.min(0), x.min(1)), fill=fill)


def test_a_long_sum_does_not_drift(check):
    graph = Graph()
    module = graph.finish(graph.tensor(1 << 20).sum())
    check(module, fill=lambda spec, shape: torch.full(shape, 0.1), tolerance=1e-6)


@pytest.mark.parametrize("columns", [32, 96, 128])
def test_columns_that_are_summed_side_by_side(check, columns):
    graph = Graph()
    x = graph.tensor(17, 3, 5, columns)
    check(graph.finish(x - x.sum([1, 2]), x.max([1, 2])), fill=small_integers, tolerance=0)


@pytest.mark.parametrize(
    ("channels", "group", "width", "taps", "stride"),
    [(32, 1, 12, 3, 1), (21, 1, 19, 5, 2), (40, 1, "n", 3, 2), (24, 8, 9, 3, 1), (20, 4, 7, 3, 2)],
)
def test_sliding_windows(check, channels, group, width, taps, stride):
    graph = Graph()
    x = graph.tensor(2, 6, width, channels).transpose([0, 3, 1, 2])
    w = graph.variable("w", "float32", (channels, group, taps, taps)).read()
    y = graph.conv(x, w, stride=stride, padding=taps // 2, groups=channels // group)
    results = graph.relu(y), graph.max_pool(x, taps, stride, taps // 2)
    calls = [{"n": n} for n in (1, 9, 35)] if width == "n" else [{}]
    check(graph.finish(*(y.transpose([0, 2, 3, 1]) for y in results)), calls)


@pytest.mark.parametrize("columns", [37, 70])
def test_a_short_row_is_one_strip_of_many_vectors(check, columns):
    graph = Graph()
    check(graph.finish(graph.tensor(20, 13, columns).sum(1)))
