"""Names, roads, derived variables and state."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import transroad
from helpers.sessions import SIDE, Model, integers, reader, roads
from transroad.runtime.variables.variable import Derived

NZ, ZZ = "FRACTAL_NZ", "FRACTAL_ZZ"
PADDED_BYTES = 32 * 32 * 4


def tied():
    model = nn.Sequential(nn.Embedding(32, 8), nn.Linear(8, 32, bias=False))
    model[1].weight = model[0].weight
    return model


def declaring(*names, shape=(32, 8)):
    builder = transroad.GraphBuilder()
    for name in names:
        builder.variable(name, torch.float32, shape)
    return builder.finish()


def test_tied_weights_are_stored_once(session):
    graph, ids = session.add_graph(tied()), torch.tensor([1, 31])
    weight = integers(32, 8)
    assert session.load_state_dict({"1.weight": weight}) == ([], [])
    assert_close(graph(ids), weight[ids] @ weight.T)
    assert session.variables["0.weight"].road
    assert session.variable_bytes == weight.nbytes
    with pytest.raises(transroad.Error, match="one variable, with two values"):
        session.load_state_dict({"0.weight": weight, "1.weight": -weight})


def test_a_tie_to_a_taken_name_holds(session):
    session.add_graph(declaring("1.weight"))
    session.add_graph(model := tied())
    assert_close(session.state_dict(), model.state_dict())
    assert session.variable_bytes == model[0].weight.nbytes


def test_two_variables_cannot_be_tied_later(session):
    session.add_graph(declaring("0.weight", "1.weight"), name="apart")
    with pytest.raises(transroad.Error, match=r"'tied' ties '1\.weight' to '0\.weight'.*'apart'"):
        session.add_graph(tied(), name="tied", share=True)


def test_a_tensor_that_was_taken_keeps_the_sessions_value(session):
    session.add_graph(model := nn.Linear(8, 8))
    session.variables["bias"].write(torch.ones(8))
    session.add_graph(model)
    session.add_graph(model, prefix="again.")
    assert session.variables["again.bias"].read().eq(1).all()
    assert session.variable_bytes == (64 + 8) * 4


def test_another_tensor_under_a_taken_name(session):
    session.add_graph(first := nn.Linear(8, 8), name="first")
    second = nn.Linear(8, 8)
    with pytest.raises(transroad.Error, match=r"(?s)'second'.*'weight'.*'first'.*prefix"):
        session.add_graph(second, name="second")
    with pytest.raises(transroad.Error, match=r"'wider'.*\[9, 8\].*'first'.*\[8, 8\]"):
        session.add_graph(nn.Linear(8, 9), name="wider", share=True)
    session.add_graph(second, prefix="second.")
    assert_close(session.state_dict("second."), second.state_dict())
    assert_close(session.add_graph(second, share=True)(x := torch.randn(8)), first(x))


@pytest.mark.parametrize("layout", [None, NZ])
def test_reads_and_writes_are_in_the_declared_form(session, layout):
    session.add_graph(reader(w=layout))
    variable, expected = session.variables["w"], integers()
    variable.write(expected.T.double().contiguous().T)
    variable[3:19][-4:].write(rows := integers(4, SIDE).numpy())
    variable[5:5].write(torch.empty(0, SIDE))
    expected[15:19] = torch.from_numpy(rows)
    variable.read().zero_()
    assert_close((variable.read(), variable[14:].read()), (expected, expected[14:]))
    assert (variable.version, bool(variable.road)) == (3, bool(layout))
    for action in (
        lambda: variable.write(integers(SIDE)),
        lambda: variable.write(expected.long()),
        lambda: variable.write(expected.tolist()),
        lambda: variable[2:4].write(expected),
        lambda: variable[2:99],
        lambda: variable[::2],
        lambda: variable[0],
    ):
        with pytest.raises(transroad.Error, match="'w'"):
            action()
    assert variable.version == 3


def test_load_state_dict_behaves_as_pytorchs(session):
    session.add_graph(nn.Linear(1, 1), prefix="fc.")
    state = {"bias": torch.ones(2, dtype=torch.half)[::2], "extra": torch.ones(1)}
    with pytest.raises(RuntimeError, match="missing keys: 'weight'; unexpected keys: 'extra'"):
        session.load_state_dict(state, prefix="fc.")
    with pytest.raises(transroad.Error, match="no key"):
        session.load_state_dict(state, strict=False)
    assert session.variables["fc.bias"].version == 0
    keys = session.load_state_dict(state, strict=False, prefix="fc.")
    assert (keys.missing_keys, keys.unexpected_keys) == (["weight"], ["extra"])
    assert_close(session.variables["fc.bias"].read(), torch.ones(1))


def test_reset_gives_transient_buffers_their_first_values(session):
    def function(self, x):
        return self.cache.add_(x) * self.position.add_(1)

    model = Model(function, persistent=False, cache=torch.zeros(8), position=torch.tensor(5))
    graph, x = session.add_graph(model), torch.ones(8)
    first = graph(x)
    assert_close(graph(x), x * 14)
    session.reset()
    assert_close(graph(x), first)
    assert list(session.state_dict()) == ["fc.weight", "fc.bias"]


def test_a_buffer_that_is_transient_under_only_one_name(session):
    table = torch.ones(3)
    session.add_graph(Model(None, table=table), prefix="kept.")
    session.add_graph(Model(None, persistent=False, table=table), prefix="passing.")
    session.reset("passing.")
    assert_close(session.variables["kept.table"].read(), table)


def test_a_new_road_converts_the_data_and_other_graphs_build_again(session):
    plain = session.add_graph(reader(w=None))
    session.variables["w"].write(w := integers())
    packed, x = session.add_graph(reader(w=NZ)), integers()
    assert roads(session) == {"w": "[transdata(FRACTAL_NZ)]"}
    assert_close((plain(x)[0], packed(x)[0]), (x + w, x @ w))
    assert (plain.explain().builds, packed.explain().builds) == (2, 1)
    assert session.variable_bytes == PADDED_BYTES


def test_a_road_is_kept_until_its_graph_goes(session):
    first, second = session.add_graph(reader(w=NZ)), session.add_graph(reader(w=ZZ))
    assert roads(session) == {"w": "[transdata(FRACTAL_NZ)]"}
    assert "the road is fixed" in str(second.explain())
    session.remove_graph(first)
    session.add_graph(reader(w=ZZ))
    assert roads(session) == {"w": "[transdata(FRACTAL_ZZ)]"}


def test_a_stale_graph_keeps_its_roads(session):
    first = session.add_graph(reader(a=NZ, b=None))
    session.add_graph(reader(b=NZ))
    session.add_graph(reader(a=ZZ))
    first(integers())
    assert roads(session)["a"] == "[transdata(FRACTAL_NZ)]"


@pytest.mark.parametrize("options", [{}, {"variable_fusion": False}, {"engine": "reference"}])
def test_a_variable_that_is_declared_with_a_layout(options, tmp_path):
    (path := tmp_path / "graph.mlir").write_text("""
        !nz = tensor<20x20xf32, #ge.layout<FRACTAL_NZ>>
        ge.variable @w : !nz
        func.func @main() -> tensor<20x20xf32> {
          %ref = ge.ref @w : !ge.ref<!nz>
          %w = ge.read %ref : !nz
          %y = ge.neg %w : (!nz) -> tensor<20x20xf32>
          func.return %y : tensor<20x20xf32>
        }""")
    with transroad.Session(**options) as session:
        graph = session.add_graph(path)
        session.variables["w"].write(w := integers())
        assert_close(graph()[0], -w)


def test_a_derived_variable_is_shared_refreshed_when_stale_and_freed(session, monkeypatch):
    refreshes, make = [], Derived.__init__

    def counting(self, tensor, sources, compute):
        make(self, tensor, sources, lambda tensors: refreshes.append(compute(tensors)))

    monkeypatch.setattr(Derived, "__init__", counting)
    session.add_graph(reader(other=None))
    graphs = [session.add_graph(reader(torch.bfloat16, w=NZ)) for _ in range(2)]
    primary, x = PADDED_BYTES + SIDE * SIDE * 4, torch.eye(SIDE).bfloat16()
    assert session.variable_bytes == primary + PADDED_BYTES // 2
    for writes in (1, 2):
        session.variables["w"].write(w := torch.randn(SIDE, SIDE))
        for graph in graphs * 2:
            assert_close(graph(x)[0], w.bfloat16())
            session.variables["other"].write(w)
        assert len(refreshes) == writes
        assert torch.equal(session.variables["w"].read(), w)
    session.remove_graph(graphs[0])
    assert session.variable_bytes > primary
    session.remove_graph(graphs[1])
    assert session.variable_bytes == primary


def test_one_weight_serves_a_whole_batch(session):
    builder = transroad.GraphBuilder()
    weight = builder.variable("w", torch.float32, (64, 64)).read()
    graph = session.add_graph(builder.finish(builder.input("x", "float32", (9, 4, 64)) @ weight))
    session.variables["w"].write(w := integers(64, 64))
    assert_close(graph(x := integers(9, 4, 64))[0], x @ w)
    assert session.variables["w"].road
    assert session.variable_bytes == w.nbytes


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda builder, x, w: x + w, r"read\(\)"),
        (lambda builder, x, w: x @ w, r"read\(\)"),
        (lambda builder, x, w: builder.finish(w), r"read\(\)"),
        (lambda builder, x, w: x * torch.ones(2, 2), "not Tensor"),
        (lambda builder, x, w: w.assign(0), "not int"),
        (lambda builder, x, w: w[2:1], "is negative"),
        (lambda builder, x, w: (x < 0).select(1.5, 2), "decide no dtype"),
        (lambda builder, x, w: builder.concat([], 0), "nothing to concatenate"),
        (lambda builder, x, w: builder.input("y", torch.float32, 3), "not a shape"),
        (lambda builder, x, w: x + builder.full((2, 2), 1, torch.int32), "cast first"),
    ],
)
def test_mistakes_with_the_builder(mistake, message):
    builder = transroad.GraphBuilder()
    x, w = builder.input("x", torch.float32, (2, 2)), builder.variable("w", torch.float32, (2, 2))
    with pytest.raises(transroad.Error, match=message):
        mistake(builder, x, w)
