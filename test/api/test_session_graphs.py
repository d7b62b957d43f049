"""A Session's graph is called as its source is."""

import gc
import runpy
import weakref
from enum import Enum
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import transroad
from helpers.sessions import Model, reader

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_nested_arguments_keywords_and_results(session):
    def function(self, pair, *, extra):
        return {"y": [self.fc(pair[0]) * pair[1], None], "z": (extra["x"] + 1, "text")}

    model, x = Model(function), torch.randn(3, 8)
    graph = session.add_graph(model)
    for scale in (2, 3.5, 2):
        found, expected = (f([x, scale], extra={"x": x.T}) for f in (graph, model))
        assert_close((found["y"], found["z"][0]), (expected["y"], expected["z"][0]))
        assert found["z"][1] == "text"
    assert graph.explain().builds == 2
    assert graph.outputs == ["y.0", "y.1", "z.0", "z.1"]


def test_enums_and_dtypes_are_specialised_on(session):
    scales, x = Enum("Scale", "one two"), torch.randn(3)
    graph = session.add_graph(Model(lambda _, x, scale, dtype: x.to(dtype) * scale.value))
    assert_close(graph(x, scales.one, dtype=torch.float16), x.half())
    assert_close(graph(x, scales.two, dtype=torch.float16), x.half() * 2)


def test_a_size_that_varies_costs_one_more_build(session):
    graph = session.add_graph(model := nn.Linear(8, 8))
    for rows in (3, 4, 9, 3, 50):
        assert_close(graph(x := torch.randn(rows, 8)), model(x))
    assert graph.explain().builds == 2


@pytest.mark.parametrize(("sizes", "builds"), [((3, 4, 9), 1), ((1, 4, 9), 2)])
def test_dynamic_shapes(session, sizes, builds):
    graph = session.add_graph(model := nn.Linear(8, 8), dynamic_shapes=({0: Dim("rows")},))
    for rows in sizes:
        assert_close(graph(x := torch.randn(rows, 8)), model(x))
    assert graph.explain().builds == builds


def test_mutated_arguments(session):
    graph = session.add_graph(Model(lambda _, x, y: x.add_(y)))
    for x in (torch.zeros(2, 3), torch.zeros(3, 2).T, torch.zeros(2, 6)[:, ::2]):
        assert graph(x, torch.ones(2, 3)) is x
        assert x.eq(1).all()
    with pytest.raises(transroad.Error, match="shares memory with another"):
        graph(x, x)
    with pytest.raises(transroad.Error, match="whose elements share memory"):
        graph(torch.zeros(3).expand(2, 3), x)


def test_results_are_never_what_the_graph_keeps(session):
    model = Model(lambda self: (self.fc.bias, self.fc.weight[1], self.table))
    model.table = torch.zeros(2)
    graph = session.add_graph(model)
    for result in graph():
        result.add_(1)
    assert_close(graph(), model())


def test_attributes_are_the_graphs_own_once_it_is_added(session):
    def function(self, x):
        self.calls += 1
        return x * self.calls

    model = Model(function)
    model.calls = 0
    graph = session.add_graph(model)
    model.calls = 10
    assert [graph(torch.ones(n))[0] for n in (2, 3)] == [1, 2] and model.calls == 10


def test_the_module_is_neither_changed_nor_kept_alive(session):
    model = Model(lambda self, x: self.fc(x) + self.count.add_(1), count=torch.zeros(()))
    session.add_graph(model)(torch.randn(3, 8))
    assert (model.count, session.variables["count"].read()) == (0, 1)
    watched = [weakref.ref(x) for x in (model, model.fc.weight, model.count.untyped_storage())]
    del model
    gc.collect()
    assert [ref() for ref in watched] == [None] * 3


def test_a_closure_over_a_weight_means_its_variable(session):
    model = Model(lambda _, x: model.fc(x) + bias)
    bias, x = model.fc.bias, torch.zeros(8)
    graph = session.add_graph(model)
    session.variables["fc.bias"].write(torch.ones(8))
    assert graph(x).eq(2).all()


def test_batch_norm_in_train_mode_beside_a_fallback(session):
    def function(self, x):
        return self.norm(torch.linalg.solve(self.fc.weight, self.fc(x).T).T)

    model = Model(function)
    model.norm = nn.BatchNorm1d(8)
    graph = session.add_graph(model)
    for _ in range(2):
        assert_close(graph(x := torch.randn(5, 8)), model(x), atol=1e-3, rtol=0)
        assert_close(session.state_dict(), model.state_dict(), atol=1e-3, rtol=0)
    assert graph.explain().fallbacks
    assert session.variables["norm.running_mean"].version == 2
    assert session.variables["norm.weight"].version == 0


def test_a_dtype_that_only_pytorch_has(session):
    model = Model(lambda self, x: (self.z.mul_(2) * x).imag, z=torch.randn(8, dtype=torch.cfloat))
    graph, x = session.add_graph(model), torch.randn(8)
    assert_close([graph(x), graph(x)], [model(x), model(x)])
    assert_close(session.state_dict(), model.state_dict())


def test_what_inference_mode_makes_serves_outside_it(session):
    model, x = Model(lambda self, x: self.fc(x) * self.n.add_(1), n=torch.ones(())), torch.ones(8)
    with torch.inference_mode():
        graph = session.add_graph(model)
        assert_close(graph(x.clone()), model(x))
    session.load_state_dict(model.state_dict())
    assert_close(graph(x), model(x))


@pytest.mark.parametrize("is_saved", [False, True])
def test_an_exported_program(session, is_saved, tmp_path):
    class Counting(nn.Linear):
        def forward(self, x, *, shift):
            return super().forward(x) * self.count.add_(1) + shift

    model, shift = Counting(8, 8), torch.randn(8)
    model.register_buffer("count", torch.ones(()), persistent=False)
    dynamic = {"x": {0: Dim("rows", max=9)}, "shift": None}
    program = torch.export.export(
        model, (torch.ones(3, 8),), {"shift": shift}, dynamic_shapes=dynamic
    )
    if is_saved:
        torch.export.save(program, tmp_path / "model.pt2")
        program = torch.export.load(tmp_path / "model.pt2")
    graph = session.add_graph(program)
    for rows in (2, 9):
        assert_close(graph(x := torch.randn(rows, 8), shift=shift), model(x, shift=shift))
    assert graph.explain().builds == 1
    assert list(session.state_dict()) == ["weight", "bias"]
    with pytest.raises(transroad.Error, match="does not take these inputs"):
        graph(torch.randn(10, 8), shift=shift)


def test_ir_that_ties_variables_is_refused(session, tmp_path):
    (path := tmp_path / "marked.mlir").write_text("""
        ge.variable @a : tensor<4xf32>
        ge.variable @b : tensor<4xf32> tied @a
        func.func @main() { func.return }""")
    with pytest.raises(transroad.Error, match="@b is marked `tied`"):
        session.add_graph(path)


def test_a_file_of_ir_takes_arrays_by_position_or_name(session):
    graph = session.add_graph(EXAMPLES / "variables.mlir")
    assert (graph.inputs, graph.outputs) == (["x", "delta"], ["y"])
    x, delta = np.ones((8, 64), np.float32), np.ones((32, 64), np.float32).T[::-1]
    assert graph(x, delta)[0].eq(0).all()
    assert graph(delta=delta, x=torch.from_numpy(x))["y"].eq(-64).all()
    assert session.variables["steps"].read() == 2
    for arguments, keywords, message in [
        ((x,), {}, "'delta' is missing"),
        ((x, delta), {"x": x}, "'x' is given twice"),
        ((x, x), {}, r"'delta' must be float32\[64, 32\]"),
        ((x, "delta"), {}, "not str"),
    ]:
        with pytest.raises(transroad.Error, match=message):
            graph(*arguments, **keywords)
    assert session.variables["steps"].version == 2


def test_ir_writes_to_an_array_only_where_it_lies(session):
    builder = transroad.GraphBuilder()
    total = builder.mutable_input("total", torch.float32, (3,))
    total.assign(total.read() + 1)
    graph, array = session.add_graph(builder.finish()), np.zeros(6, np.float32)
    graph(array[::2])
    assert array.tolist() == [1, 0] * 3
    for unwritable in (array[2::-1], np.float32(0), torch.zeros(()).expand(3)):
        with pytest.raises(transroad.Error, match="'total'"):
            graph(unwritable)


def test_a_size_that_shrinks_as_a_symbol_grows(session):
    builder = transroad.GraphBuilder()
    used = builder.symbol("used", typical=4)
    past, x = builder.input("past", torch.float32, (used,)), builder.input("x", "float32", (64, 8))
    rest, square = x.narrow(0, used, 64 - used) @ x.T, x @ x.T
    graph = session.add_graph(builder.finish(rest.T @ rest, square @ x, past))
    x = torch.ones(64, 8)
    assert_close(graph(torch.ones(60), x)[:2], (torch.full((64, 64), 256.0), x * 512))
    assert graph.explain().workspace_bytes >= 64 * 64 * 4


def test_wrong_calls_of_a_module(session):
    graph, x = session.add_graph(nn.Linear(8, 8)), torch.randn(3, 8)
    graph(x)
    for arguments, message in [
        ((), "missing a required argument"),
        ((x.numpy(),), "cannot take a ndarray"),
        ((x.to_sparse(),), "sparse"),
        ((x.double(),), "dtype"),
    ]:
        with pytest.raises(transroad.Error, match=message):
            graph(*arguments)


def test_names_of_graphs_and_their_end(session):
    first, second = session.add_graph(reader()), session.add_graph(reader(w=None))
    assert dict(session.graphs) == {"graph0": first, "graph1": second}
    with pytest.raises(transroad.Error, match="'graph0' already"):
        session.add_graph(reader(), name="graph0")
    session.remove_graph(first)
    for action in (first, lambda: session.remove_graph(first), lambda: session.graphs["graph0"]):
        with pytest.raises(transroad.Error, match="graph0"):
            action()
    variable = session.variables["w"]
    session.close()
    for action in (second, variable.read, session.state_dict, lambda: session.add_graph(reader())):
        with pytest.raises(transroad.Error, match="closed"):
            action()
    assert session.variable_bytes == 0


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (torch.relu, {}, "cannot make a graph of"),
        ("absent.mlir", {}, "cannot read"),
        (nn.LazyLinear(2), {}, "no shape yet"),
        (nn.Linear(2, 2, device="meta"), {}, "no plain data"),
        (nn.Linear(2, 2), {"example": (torch.ones(2),)}, "a pair of arguments and keywords"),
        (reader(), {"dynamic_shapes": {}}, "takes dynamic_shapes"),
    ],
)
def test_wrong_sources(session, source, options, message):
    with pytest.raises(transroad.Error, match=message):
        session.add_graph(source, **options)
    assert not session.graphs and not session.variables


@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("swap_weights", "Builds: 1"),
        ("merge_lora", "conversions 0"),
        ("shared_variable", "60 writes"),
        ("two_fine_tunes", "With tone"),
    ],
)
def test_examples(name, says, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"))
    assert says in capsys.readouterr().out


def test_a_size_that_cannot_be_a_symbol_gets_a_trace_of_its_own(session):
    def u_net(self, x):
        small = torch.nn.functional.max_pool2d(x[..., ::2, ::2], 2)
        return torch.cat([torch.nn.functional.interpolate(small, scale_factor=4.0), x], 1)

    graph = session.add_graph(model := Model(u_net))
    for shape in ((2, 3, 8, 12), (2, 3, 16, 20)):
        torch.testing.assert_close(graph(x := torch.randn(shape)), model(x))


def test_a_program_may_be_the_first_to_need_tqdms_lock(session, monkeypatch):
    std = pytest.importorskip("tqdm.std")
    model, x = nn.Linear(2, 2), torch.ones(2)
    program = torch.export.export(model, (x,))
    monkeypatch.delattr(std.tqdm, "_lock", raising=False)
    monkeypatch.delattr(std.TqdmDefaultWriteLock, "mp_lock", raising=False)
    torch.testing.assert_close(session.add_graph(program)(x), model(x))


def test_keywords_in_any_order_share_one_build(session):
    class Difference(nn.Module):
        def forward(self, x, y, *, z, **rest):
            return x - 2 * y + 4 * z - 8 * rest["w"]

    graph, (x, y, z, w) = session.add_graph(Difference()), torch.randn(4, 3)
    expected = Difference()(x, y, z=z, w=w)
    for _ in range(2):
        torch.testing.assert_close(graph(x, y, z=z, w=w), expected)
        torch.testing.assert_close(graph(x, w=w, z=z, y=y), expected)
        torch.testing.assert_close(graph(z=z, y=y, w=w, x=x), expected)
    assert graph.explain().builds == 1
