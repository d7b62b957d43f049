"""What ge ops mean, in the corners that the PyTorch front end does not reach."""

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from transroad.dialects import ge
from transroad.dialects.ge.graph import GraphBuilder
from transroad.dialects.text import parse
from transroad.engine.evaluators.graphs import ELEMENTWISE
from transroad.engine.evaluators.tasks import evaluate
from transroad.runtime.tensors.forms import dtype_of
from transroad.support.dtypes import DType
from transroad.support.errors import DivisionByZero, Error, IndexOutOfRange
from transroad.support.index import axes
from transroad.support.layout import Tiling


def run(build, *tensors):
    graph = GraphBuilder()
    inputs = [graph.input("x", dtype_of(x), x.shape) for x in tensors]
    return evaluate(graph.finish(*build(*inputs)), "main", tensors, {}, {})


def test_every_elementwise_op_has_a_meaning():
    assert set(ELEMENTWISE) == {op for op in ge.GE.operations if issubclass(op, ge.ElementwiseOp)}


def test_a_read_is_not_changed_by_a_later_assign():
    graph = GraphBuilder()
    variable = graph.variable("w", DType.float32, [2])
    argument = graph.mutable_input("x", DType.float32, [2])
    old = variable.read()
    variable.assign(argument.read())
    argument.assign(old)
    w, x = tensor([1.0, 2]), tensor([3.0, 4])
    results = evaluate(graph.finish(old, variable.read()), "main", [x], {}, {"w": w})
    assert [t.tolist() for t in (*results, w, x)] == [[1, 2], [3, 4], [3, 4], [1, 2]]


def test_results_are_new_tensors_with_the_strides_of_their_types():
    x = torch.randn(2, 3)
    results = run(
        lambda x: [x, x, x.transdata(Tiling.of_order([1, 0])), x.transdata("FRACTAL_NZ")], x
    )
    assert_close(results, [x] * 4)
    assert [result.stride() for result in results] == [(3, 1), (3, 1), (1, 2), (3, 1)]
    assert len({t.data_ptr() for t in (x, *results)}) == 5


def test_an_index_is_an_expression_of_the_position_and_the_sizes():
    graph = GraphBuilder()
    n, (row, column) = graph.symbol("n", 4), axes(2)
    module = graph.finish(graph.index([2, n], (row * n + column) // 2 - column % 2))
    assert evaluate(module, "main", [], {"n": 3}, {})[0].tolist() == [[0, -1, 1], [1, 1, 2]]


def test_narrow_floats_round_after_each_op():
    [result] = run(lambda x: [x + 1 + 1], tensor([256.0], dtype=torch.bfloat16))
    assert result.tolist() == [256]


def test_integer_division_rounds_towards_zero_and_wraps():
    least = torch.iinfo(torch.int64).min
    results = run(
        lambda x, y: [x / y, x.map(ge.RemOp, y)], tensor([-7, 7, least]), tensor([2, -2, -1])
    )
    assert [result.tolist() for result in results] == [[-3, -3, least], [-1, 1, 0]]


def test_an_empty_reduction_gives_its_identity():
    results = run(lambda x: [x.sum(), x.max(), x.min(), x.cast(DType.int8).max()], torch.empty(0))
    assert [result.item() for result in results] == [0, -torch.inf, torch.inf, -128]


def test_a_query_that_sees_no_key_gives_zeros():
    x, bias = torch.ones(2, 1), tensor([[-torch.inf, 0], [0, 0]])
    result, log_sum_exp = run(lambda x, b: x.builder.attention(x, x, x, b, 0.0, True), x, bias)
    assert_close((result, log_sum_exp), (tensor([[0.0], [1]]), tensor([1, 2]).log()))


FAULTY = """
ge.symbol "n" typical 4
func.func @divide(%x: tensor<2xi64>, %y: tensor<2xi64>) -> tensor<2xi64> {
  %z = ge.div %x, %y : tensor<2xi64>
  func.return %z : tensor<2xi64>
}
func.func @gather(%x: tensor<2xi64>, %y: tensor<2xi64>) -> tensor<2xi64> {
  %z = ge.gather %x, %y at [i0] : tensor<2xi64>
  func.return %z : tensor<2xi64>
}
func.func @slice(%x: tensor<2xi64>, %y: tensor<2xi64>) -> tensor<1xi64> {
  %z = ge.slice %x starts [n] steps [1] : tensor<2xi64> to tensor<1xi64>
  func.return %z : tensor<1xi64>
}
func.func @require(%x: tensor<2xi64>, %y: tensor<2xi64>) {
  ge.require [n - 3]
  func.return
}
"""


@pytest.mark.parametrize(
    ("function", "y", "error", "message"),
    [
        ("divide", [1, 0], DivisionByZero, "faulty.mlir:4:3: integer division by zero"),
        ("gather", [1, 2], IndexOutOfRange, "faulty.mlir:8:3: index 2 is out of range"),
        ("gather", [-1, 0], IndexOutOfRange, "faulty.mlir:8:3: index -1 is out of range"),
        ("slice", [0, 0], Error, "faulty.mlir:12:3: ge.slice needs 1 - n >= 0"),
        ("require", [0, 0], Error, "faulty.mlir:16:3: ge.require needs n - 3 >= 0"),
        ("divid", [1, 1], Error, "did you mean 'divide'"),
    ],
)
def test_a_fault_is_reported_with_its_line(function, y, error, message):
    with pytest.raises(error, match=message):
        evaluate(parse(FAULTY, "faulty.mlir"), function, [tensor([5, 6]), tensor(y)], {"n": 2}, {})
