import pytest
import torch

from helpers.engines import small_integers
from helpers.graphs import Graph
from transroad.dialects import ge
from transroad.dialects.ge import compositions
from transroad.support.dtypes import DType


def test_tails_and_long_rows(check):
    graph = Graph()
    y = graph.tensor("m", "n") * graph.tensor("n") + graph.tensor("m", 1)
    shapes = (1, 1), (3, 15), (2, 16), (70, 1025), (1, 50_001), (0, 3), (3, 0)
    check(graph.finish(y), [{"m": m, "n": n} for m, n in shapes])


@pytest.mark.parametrize("dtype", [DType.float32, DType.bfloat16, DType.int8], ids=str)
def test_a_transposed_operand(check, dtype):
    graph = Graph()
    y = graph.tensor(2, "n", "m", dtype=dtype).T + graph.tensor(2, "m", "n", dtype=dtype)
    calls = [{"m": m, "n": n} for m, n in ((1, 1), (17, 65), (130, 7))]
    check(graph.finish(y), calls, fill=small_integers)


def test_every_dtype_converts_to_every_other(check):
    graph = Graph()
    sources = [abs(graph.tensor(19, dtype=dtype)) for dtype in DType]
    results = [graph.concat([x.cast(dtype) for x in sources], 0) for dtype in DType]
    check(graph.finish(*results), fill=small_integers)


def test_narrow_floats_round_to_nearest_even(check):
    graph = Graph()
    x = graph.tensor(6)
    ties = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11, torch.nan, 3.4e38]
    module = graph.finish(x.cast(DType.bfloat16), x.cast(DType.float16))
    check(module, fill=lambda spec, shape: torch.tensor(ties), tolerance=0)


def test_integer_division_never_traps(check):
    graph = Graph()
    x = graph.tensor(5, dtype=DType.int32)
    row, column = x.reshape([1, 5]), x.reshape([5, 1])
    values = torch.tensor([-(1 << 31), -1, -7, 2, 7])
    module = graph.finish(row / column, row.map(ge.RemOp, column))
    check(module, fill=lambda spec, shape: values.expand(shape))


@pytest.mark.parametrize("dtype", [DType.float32, DType.int64, DType.float64], ids=str)
@pytest.mark.parametrize("width", [4, 8, 19])
def test_a_concat_reads_each_part_only_where_it_lies(check, width, dtype):
    graph = Graph()
    parts = [graph.tensor(rows, width, dtype=dtype) for rows in (2, 4)]
    whole = graph.concat(parts, 0)
    clamped = whole.cast(DType.float32).map(ge.MinimumOp, 2).map(ge.MaximumOp, -2)
    check(graph.finish(whole - graph.tensor(6, width, dtype=dtype), clamped), fill=small_integers)


def test_gathers_of_rows_and_of_elements(check):
    graph = Graph()
    table, ids = graph.tensor(4, 4), abs(graph.tensor("n", dtype=DType.int64))
    module = graph.finish(*(compositions.take(table, axis, ids) for axis in (0, 1)))
    check(module, [{"n": 1}, {"n": 37}], fill=small_integers)


def test_padding_is_neither_read_nor_written(check):
    graph = Graph()
    layout = graph.tensor(1, 19, 2, 3).transdata("NC1HWC0").spec.layout
    ref = graph.mutable_input("ref", DType.float32, (1, 19, 2, 3), layout)
    ref.assign(ref.read() + graph.tensor(1, 19, 2, 3, layout=layout) + 1)
    check(graph.finish())


def test_a_narrowed_tail_of_one_element(check):
    graph = Graph()
    parts = [graph.tensor(width, 8, dtype=DType.bfloat16).T for width in (6, 11)]
    check(graph.finish(graph.concat(parts, 1)))


@pytest.mark.parametrize(
    ("channels", "dtype"), [(2, DType.uint8), (3, DType.float32), (4, DType.bfloat16)], ids=str
)
def test_a_few_channels_are_interleaved(check, channels, dtype):
    graph = Graph()
    x = graph.tensor(2, channels, "n", dtype=dtype)
    y = compositions.pad(x.transpose([0, 2, 1]), 1, 2, 1)
    check(graph.finish(y), [{"n": n} for n in (0, 1, 13, 29, 2100)], fill=small_integers)
