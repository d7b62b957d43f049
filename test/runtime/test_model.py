"""What a caller of a built function may do, and what it gets."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from helpers.engines import ENGINES, main
from helpers.graphs import Graph
from helpers.random_graphs import library_call
from transroad.dialects.ge import compositions
from transroad.dialects.text import parse
from transroad.support.dtypes import DType
from transroad.support.errors import DivisionByZero, Error, IndexOutOfRange


@pytest.fixture(params=ENGINES)
def engine(request):
    """Tensors are made where the engine runs."""
    with torch.device(request.param[1]):
        yield request.param


def mlp(*engine):
    """Two kernels, with a temporary between them."""
    graph = Graph()
    x = graph.input("x", DType.float32, (graph.symbol("n", 8, least=1, most=1000), 4))
    w = graph.input("w", DType.float32, (4, 4))
    return main(graph.finish(compositions.relu(x @ w) @ w), *engine)


def eager_mlp(x, w):
    return [(x @ w).relu() @ w]


W = torch.ones(4, 4)


@pytest.mark.parametrize("name", ["native", "reference"])
@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([W], r"expected 2 inputs \(x, w\), not 1"),
        ([W, W, W], "expected 2 inputs"),
        ([W, None], r"'w' must be float32\[4, 4\], not NoneType"),
        ([W.numpy(), W], "'x' must be .*, not ndarray"),
        ([W, W.numpy()], "'w' must be .*, not ndarray"),
        ([W, W.double()], r"'w' must be float32\[4, 4\], not float64\[4, 4\]"),
        ([W[0], W], r"'x' must be float32\[n, 4\], not float32\[4\]"),
        ([W[:, :3], W], r"which here is \[4, 4\], not float32\[4, 3\]"),
        ([W, W.to_sparse()], "not a sparse or nested tensor"),
        ([W, W.to("meta")], "'w' is on meta, and the graph on cpu"),
        ([W[:0], W], "the size n is 0, but must be from 1 to 1000"),
        ([torch.ones(1001, 4), W], "the size n is 1001"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_inputs_are_refused_before_and_after_a_good_call(name, inputs, message):
    function = mlp(name)
    for _ in range(2):
        with pytest.raises(Error, match=message):
            function(inputs)
        assert_close(function([W, W]), eager_mlp(W, W))


def test_a_slice_that_does_not_fit_names_its_line():
    source = """ge.symbol "n" typical 8
    func.func @main(%x: tensor<?xf32, #ge.sizes<n>>) -> tensor<3xf32> {
      %0 = ge.slice %x starts [1] steps [1] : tensor<?xf32, #ge.sizes<n>> to tensor<3xf32>
      func.return %0 : tensor<3xf32>
    }"""
    function = main(parse(source, "model.mlir"))
    with pytest.raises(Error, match=r"model.mlir:3:7: .* operands do not fit"):
        function([torch.ones(3)])
    assert_close(function([torch.arange(4.0)]), [torch.arange(1.0, 4.0)])


def test_a_size_is_solved_for_or_given():
    graph = Graph()
    n, extra = graph.symbol("n", 8), graph.symbol("extra", 8)
    graph.input("x", DType.float32, (2 * n + 1,))
    function = main(graph.finish(graph.index((), 10 * n + extra)))
    assert function([torch.ones(7)], {"extra": 4})[0].item() == 34
    with pytest.raises(Error, match="the inputs do not decide the size extra"):
        function([torch.ones(7)])
    with pytest.raises(Error, match=r"must be float32\[2\*n \+ 1\]"):
        function([torch.ones(8)], {"extra": 4})


def test_inputs_may_have_any_strides(engine):
    function, big = mlp(*engine), torch.randn(9, 9)
    views = big[:4, :4].T, big[:8:2, 1::2], big[0, :4].expand(4, 4), big.flatten()[1:17].view(4, 4)
    for x in (*views, torch._neg_view(torch.randn(4, 4))):
        assert_close(function([x, x]), eager_mlp(x, x), rtol=1e-4, atol=1e-4)


def test_a_mutated_input_is_written_where_it_lies(engine):
    graph = Graph()
    ref = graph.mutable_input("ref", DType.float32, (2, 3))
    ref.assign((old := ref.read()) + 1)
    function = main(graph.finish(old), *engine)
    memory, expected = torch.zeros(4, 3), torch.zeros(4, 3)
    for view in (lambda x: x[1:3], lambda x: x[::2], lambda x: x[:3, :2].T):
        assert_close(function([view(memory)]), [view(expected)])
        view(expected).add_(1)
        assert_close(memory, expected)


def test_an_input_may_overlap_a_mutated_one(engine):
    graph = Graph()
    graph.mutable_input("ref", DType.float32, (99,)).assign(-graph.tensor(99))
    memory = torch.arange(100.0)
    main(graph.finish(), *engine)([memory[1:], memory[:-1]])
    assert_close(memory[1:], -torch.arange(99.0))


FAULTY = """\
func.func @main(%table: tensor<3xi32>, %ids: tensor<2xi64>, %by: tensor<2xi32>) -> tensor<2xi32> {
  %0 = ge.gather %table, %ids at [i0] : (tensor<3xi32>, tensor<2xi64>) -> tensor<2xi32>
  %1 = ge.div %0, %by : tensor<2xi32>
  func.return %1 : tensor<2xi32>
}"""


def look_up_and_divide(function, ids, by):
    table, by = torch.arange(3, dtype=torch.int32), torch.full([2], by, dtype=torch.int32)
    return function([table, torch.tensor(ids), by])[0].tolist()


def test_a_fault_names_its_line_and_spoils_no_later_call(engine):
    function = main(parse(FAULTY, "model.mlir"), *engine)
    for ids in ([1, 3], [-1, 1], [1, 1 << 40]):
        with pytest.raises(IndexOutOfRange, match=r"model\.mlir:2:3: "):
            look_up_and_divide(function, ids, 1)
    with pytest.raises(DivisionByZero, match=r"model\.mlir:3:3: "):
        look_up_and_divide(function, [2, 1], 0)
    assert look_up_and_divide(function, [2, 1], 2) == [1, 0]


def test_a_fault_is_not_hidden_by_one_that_it_causes():
    function = main(parse(FAULTY.replace("%0, %by", "%by, %0")))
    with pytest.raises(IndexOutOfRange):
        look_up_and_divide(function, [1, 3], 1)


def test_results_are_never_overwritten(engine):
    function, w = mlp(*engine), torch.randn(4, 4)
    inputs = [torch.randn(5, 4) for _ in range(3)]
    results = [function([x, w]) for x in inputs]
    assert_close(results, [eager_mlp(x, w) for x in inputs], rtol=1e-4, atol=1e-4)


def test_many_shapes_growing_and_recurring():
    function, w = mlp(), torch.randn(4, 4)
    for rows in [*range(1, 100), 1000, *range(1, 100, 7)]:
        x = torch.randn(rows, 4)
        assert_close(function([x, w]), eager_mlp(x, w), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("name", "calls"), [("native", 400), ("triton", 12)])
def test_many_threads_share_a_function(name, calls):
    function, w = mlp(name), torch.randn(4, 4)
    inputs = [torch.randn([calls, 7, 1][call % 3], 4) for call in range(calls)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda x: function([x, w]), inputs))
    assert_close(results, [eager_mlp(x, w) for x in inputs], rtol=1e-4, atol=1e-4)


def test_inference_mode_may_come_and_go():
    graph = Graph()
    function = main(graph.finish(library_call(-graph.tensor(3), "aten.sinh.default") + 1))
    x = torch.randn(3)
    for mode in (True, False, True):
        with torch.inference_mode(mode):
            assert_close(function([x]), [(-x).sinh() + 1])


def test_a_call_keeps_no_tensor_alive():
    function, x = mlp(), torch.randn(3, 4)
    tensors = [weakref.ref(tensor) for tensor in (x, *function([x, W]))]
    del x
    assert [tensor() for tensor in tensors] == [None, None]


def test_shapes_that_come_once_share_a_binding_and_those_that_return_keep_one(engine):
    function, w = mlp(*engine), torch.ones(4, 4)
    for rows in (64, 9, 10, 11, 9, 12, 9, 13):
        x = torch.randn(rows, 4)
        assert_close(function([x, w]), eager_mlp(x, w))
    ((frame,),) = function._idle.values()
    assert sorted(frame.bindings) == [(9,), (13,)]
