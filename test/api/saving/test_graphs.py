"""A loaded Session answers as the saved one did."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import transroad
from helpers.engines import ENGINES
from helpers.onnx_models import parse_model
from helpers.sessions import Model
from helpers.training import Transformer, cnn, mlp
from transroad.frontends.torch.internals import FakeTensorMode, pytree

NAME = '</script><b>"x\\é\n'


@pytest.fixture
def reopen(session, tmp_path):
    def reopen(device="cpu", **options):
        session.save(tmp_path / "a model é.bin")
        return transroad.load(tmp_path / "a model é.bin", device, **options)

    return reopen


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.mark.parametrize("engine", [*ENGINES, pytest.param(("reference", "cpu"), id="reference")])
def test_symbols_serve_new_shapes_on_any_engine(session, reopen, engine):
    model, ids = Transformer().eval(), torch.randint(37, (3, 7))
    sizes = {"ids": {0: Dim("batch"), 1: Dim("length", max=20)}}
    session.add_graph(model, "m", example=((ids,), {}), dynamic_shapes=sizes)
    graph = reopen(engine[1], engine=engine[0], strict=True).graphs["m"]
    assert (graph.inputs, graph.outputs) == (["ids"], ["output0"])
    for shape in ((5, 20), (1, 4)) if engine[0] == "native" else [(2, 3)]:
        ids = torch.randint(37, shape)
        assert_close(graph(ids=ids.numpy())["output0"].cpu(), model(ids), atol=1e-4, rtol=0)
    for shape in ((2, 21), (1, 21)):
        with pytest.raises(transroad.Error, match=r"out of range(.|\n)*2 <= \w+ <= 20"):
            graph(torch.zeros(shape, dtype=torch.int64, device=engine[1]))


def test_a_size_that_varied_is_a_symbol_and_a_branch_keeps_its_condition(session, reopen):
    def function(x):
        return (x[:5] * 2 if x.shape[0] % 2 else x[3:].cumsum(0)), x.shape[0]

    graph = session.add_graph(Function(function))
    for size in (9, 7):
        graph(torch.randn(size))
    loaded = reopen().graphs["graph0"]
    for size in (11, 7, 5):
        x = torch.randn(size)
        assert_close(loaded(x)[0], function(x)[0])
        assert loaded(x)[1] == size
    with pytest.raises(transroad.Error, match="out of range"):
        loaded(torch.randn(8))


def test_variables_keep_their_names_ties_roles_and_bits(session, reopen):
    model = Transformer().eval()
    model.register_buffer("cache", torch.arange(3.0), persistent=False)
    model.register_buffer("nothing", torch.zeros(0, 2, dtype=torch.bfloat16))
    model.register_buffer("flag", torch.tensor(True))
    model.register_parameter(NAME, model.head.bias)
    session.add_graph(model, NAME, prefix=NAME, example=((torch.randint(37, (2, 5)),), {}))
    session.variables[f"{NAME}cache"].write(torch.ones(3))
    loaded = reopen()
    assert list(loaded.variables) == list(session.variables)
    assert list(loaded.graphs) == [NAME]
    assert_close(loaded.state_dict(), session.state_dict(), atol=0, rtol=0)
    assert loaded.variables[f"{NAME}cache"].read().tolist() == [0, 1, 2]
    loaded.variables[f"{NAME}cache"].write(torch.ones(3))
    loaded.reset()
    assert loaded.variables[f"{NAME}cache"].read().tolist() == [0, 1, 2]
    loaded.variables[f"{NAME}head.weight"].write(torch.zeros(37, 24))
    assert not loaded.variables[f"{NAME}embedding.weight"].read().any()


def test_graphs_share_what_they_shared_and_can_be_saved_again(session, reopen, tmp_path):
    model, x = cnn().train(), torch.randn(4, 3, 8, 8)
    session.add_graph(model, "learn", example=((x,), {}))
    session.add_graph(model.eval(), "use", example=((x,), {}))
    reopen().save(tmp_path / "again")
    loaded = transroad.load(tmp_path / "again")
    for each in (session, loaded):
        each.graphs["learn"](x)
    assert_close(loaded.graphs["use"](x)[0], session.graphs["use"](x))


def test_containers_constants_mutation_and_python_values(session, reopen):
    table = torch.tensor([3.0, 1.0, 2.0])

    def function(batch, total, twice=False):
        total.add_(batch["a"] * table + torch.tensor([1.0, 2.0, 4.0]))
        return {"sum": total * (2 if twice else 1), "none": None, "b": batch["b"].T}

    graph = session.add_graph(Function(function))
    batch = {"a": torch.randn(3), "b": torch.randn(2, 4)}
    for twice in (False, True):
        graph(batch, torch.zeros(3), twice)
    loaded, totals = reopen().graphs["graph0"], [torch.ones(3), torch.ones(3)]
    found, expected = (
        loaded(dict(reversed(batch.items())), totals[0], True),
        function(batch, totals[1], True),
    )
    assert_close([*found, totals[0]], [expected["sum"], expected["b"], totals[1]])
    assert loaded.outputs == ["sum", "b"]
    assert_close(
        loaded(*pytree.tree_leaves(batch), totals[0])[0], function(batch, totals[1])["sum"]
    )
    with pytest.raises(transroad.Error, match="twice was"):
        loaded(batch, totals[0], twice=3)


def test_a_fallback_is_kept_and_strict_refuses_it(session, reopen):
    x = torch.randn(3, 3)
    session.add_graph(Function(lambda x: x.lgamma() + 1), example=((x,), {}))
    graph = reopen().graphs["graph0"]
    assert_close(graph(x)[0], x.lgamma() + 1)
    assert graph.explain().fallbacks == ["aten.lgamma.default"]
    with pytest.raises(transroad.Error, match="lgamma"):
        reopen(strict=True)


def test_programs_and_onnx_models_need_no_call(session, reopen):
    model, x = mlp(), torch.randn(5, 12)
    program = torch.export.export(model, (torch.randn(3, 12),), dynamic_shapes=({0: Dim("n")},))
    session.add_graph(program, "program")
    text = "g (float[n, 2] x) => (y) <float[2] w = {2, 3}, int64[2] i = {1, 0}>"
    text += "{z = Mul(x, w) y = Gather<axis=1>(z, i)}"
    session.add_graph(parse_model(text), "onnx")
    graphs = reopen().graphs
    assert_close(graphs["program"](x)[0], model(x))
    assert graphs["onnx"](torch.ones(1, 2))["y"].tolist() == [[3, 2]]


@pytest.mark.parametrize(
    "tail",
    [
        nn.Upsample(scale_factor=2),
        nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True),
        Function(lambda x: x * x.shape[2] ** -0.5 * (x.shape[2] > 3) + (7 - x.shape[2])),
    ],
)
@pytest.mark.skipif(torch.__version__ < "2.13", reason="its guards on pooling are narrower")
def test_numbers_that_follow_from_sizes_are_saved(session, reopen, tail):
    model, x = nn.Sequential(nn.MaxPool2d(2), tail), torch.randn(1, 2, 19, 6)
    graph = session.add_graph(model)
    for height in (8, 12):
        graph(torch.randn(1, 2, height, 6))
    assert_close(reopen().graphs["graph0"](x)[0], model(x))


def test_sizes_of_one_are_tried_quietly(session, reopen, logged):
    records = logged(FakeTensorMode.__module__)
    graph = session.add_graph(nn.MaxPool2d(2))
    for height in (8, 12):
        graph(torch.randn(1, 2, height, 6))
    reopen()
    assert not any("failed while attempting" in x.getMessage() for x in records)


def test_an_onnx_cache_may_be_empty(session, reopen):
    text = "g (float[p, 2] past, float[n, 2] x) => (y) {y = Concat<axis=0>(past, x)}"
    session.add_graph(parse_model(text))
    assert reopen().graphs["graph0"](torch.ones(0, 2), torch.ones(1, 2))[0].tolist() == [[1, 1]]


def test_an_input_that_decides_a_shape_keeps_its_values(session, reopen):
    graph = session.add_graph(parse_model("g (float[6] x, int64[2] s) => (y) {y = Reshape(x, s)}"))
    graph(torch.zeros(6), torch.tensor([2, 3]))
    loaded = reopen().graphs["graph0"]
    assert loaded(torch.zeros(6), torch.tensor([2, 3]))[0].shape == (2, 3)
    with pytest.raises(transroad.Error, match=r"s = \[2, 3\]"):
        loaded(torch.zeros(6), torch.tensor([3, 2]))


def branch_of_two_sizes(x):
    return torch.cond(x.sum() > 0, lambda y: y[:2] + 1, torch.neg, (x,))


@pytest.mark.parametrize(
    ("function", "calls", "message"),
    [(lambda x: x + 1, 0, "no call has shown"), (branch_of_two_sizes, 1, "needs Python")],
)
def test_what_cannot_be_saved_leaves_the_old_file(session, tmp_path, function, calls, message):
    (path := tmp_path / "old").write_text("old")
    graph = session.add_graph(Function(function), "mine")
    for _ in range(calls):
        graph(torch.randn(4))
    with pytest.raises(transroad.Error, match=f"cannot save the graph 'mine': .*{message}"):
        session.save(path)
    assert (path.read_text(), [*tmp_path.iterdir()]) == ("old", [path])


def test_a_file_of_version_1_opens():
    """It has `y = x @ w.T + b` with `w = [[1, 2], [3, 4]]`, `b = [5, 6]`, and a step of SGD."""
    with transroad.load(Path(__file__).with_name("version1.transroad")) as session:
        assert session.graphs["predict"](torch.ones(3, 2))[0].tolist() == [[8, 13]] * 3
        assert session.graphs["train"](torch.ones(2, 2)).item() == 42
        assert session.variables["bias"].read().tolist() == [3.5, 4.5]


def test_a_call_that_would_mean_another_is_refused(session, reopen):
    def function(x, mask=None, bias=None, scale=1.0, notes=()):
        return x.reshape(-1).add_(1).sum() * scale + bias

    x = torch.ones(2, 2)
    session.add_graph(Function(function))(x.clone(), bias=x, scale=2.0)
    loaded = reopen().graphs["graph0"]
    assert loaded(x.clone(), bias=x, scale=2.0)[0].eq(17).all()
    calls = {
        "not its default": lambda: loaded(x.clone(), bias=x),
        "so give bias by name": lambda: loaded(x.clone(), x, scale=2.0),
        "can tell strides": lambda: loaded(x.clone().T, bias=x, scale=2.0),
    }
    for message, call in calls.items():
        with pytest.raises(transroad.Error, match=message):
            call()


def test_a_file_names_no_folder(session, tmp_path):
    session.add_graph(cnn(), example=((torch.randn(4, 3, 8, 8),), {}))
    session.save(tmp_path / "saved")
    text = (tmp_path / "saved").read_bytes()
    assert b'"conv.py"' in text and b"site-packages" not in text


def test_a_cache_is_saved_empty_and_a_table_as_it_is(session, reopen):
    def function(self, x):
        return self.cache.add_(x) * self.table

    model = Model(function, persistent=False, cache=torch.zeros(2), table=torch.ones(2))
    session.add_graph(model)(torch.ones(2))
    session.variables["table"].write(torch.full((2,), 3.0))
    assert reopen().graphs["graph0"](torch.ones(2))[0].tolist() == [3, 3]
