"""PyTorch's operators between segments of kernels."""

import weakref

import pytest
import torch
from torch.testing import assert_close

from helpers.engines import ENGINES, Comparison, main
from helpers.graphs import Graph
from helpers.random_graphs import library_call
from transroad.support.dtypes import DType
from transroad.support.errors import Error


@pytest.fixture
def define():
    """Makes a Python function an operator from a tensor to a tensor, and gives its name."""
    with torch.library._scoped_library("transroad_test", "DEF") as library:

        def define(function):
            library.define("op(Tensor x) -> Tensor")
            library.impl("op", function, "CompositeExplicitAutograd")
            return "transroad_test.op.default"

        yield define


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("operator", ["aten.sinh.default", "aten.alias.default", "aten.t.default"])
def test_a_result_outlives_the_memory_of_its_operand(engine, operator):
    graph = Graph()
    x = graph.tensor("n", "n")
    first = library_call(-x, operator)
    second = library_call(first * 0.5, operator)
    comparison = Comparison(graph.finish(first + second, second), *engine)
    for n in (3, 1, 0):
        comparison.check(n=n)


def test_a_result_is_never_an_input_or_a_variable():
    graph, variables = Graph(), {"w": torch.ones(3)}
    operands = graph.tensor(3), graph.variable("w", DType.float32, (3,)).read()
    module = graph.finish(*(library_call(x, "aten.alias.default") for x in operands))
    x = torch.ones(3)
    for result in main(module, variables=variables)([x]):
        result.zero_()
    assert x.all() and variables["w"].all()


def test_a_result_is_dropped_once_it_is_used(define):
    made, alive = [], []

    def record(x):
        alive.append(sum(tensor() is not None for tensor in made))
        made.append(weakref.ref(result := x + 1))
        return result

    graph, operator = Graph(), define(record)
    y = graph.tensor(3)
    for _ in range(6):
        y = -library_call(y, operator)
    assert_close(main(graph.finish(y))([torch.ones(3)]), [torch.ones(3)])
    assert max(alive) <= 1
    assert not any(tensor() is not None for tensor in made)


def test_a_failure_spoils_no_later_call(define):
    def picky(x):
        if x.isnan().any():
            raise ValueError("no NaN, please")
        return x + 1

    graph = Graph()
    function = main(graph.finish(-library_call(-graph.tensor(1), define(picky))))
    with pytest.raises(ValueError, match="no NaN"):
        function([torch.tensor([torch.nan])])
    assert function([torch.tensor([3.0])])[0].item() == 2


def test_a_result_of_the_wrong_shape_is_refused(define):
    graph = Graph()
    function = main(graph.finish(-library_call(graph.tensor(3), define(lambda x: x[:2] + 1))))
    with pytest.raises(Error, match=r"op.default gave torch.float32\[2\]"):
        function([torch.ones(3)])


def test_an_operator_may_call_the_function_that_called_it(define):
    def recurse(x):
        return function([x])[0] if x.item() < 3 else x.clone()

    graph = Graph()
    y = graph.tensor(1) + 1
    function = main(graph.finish(library_call(y, define(recurse)) + y))
    assert function([torch.zeros(1)])[0].item() == 3 + 3 + 2 + 1
