"""Looking inside a running graph."""

import json

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import transroad
from helpers.branching_graphs import branching_graph
from helpers.graphs import Graph
from transroad.dialects import ge
from transroad.support.dtypes import DType


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*.pt"))


def layer():
    graph = Graph()
    w = graph.variable("w", DType.float32, (8, 70)).read()
    return graph.finish((graph.tensor(4, 8) @ w).map(ge.TanhOp))


@pytest.mark.parametrize(
    ("engine", "mode"), [("native", "all"), ("triton", "input"), ("reference", "output")]
)
def test_chosen_ops_are_dumped_at_chosen_steps_as_declared(tmp_path, engine, mode):
    dump = transroad.Dump(tmp_path, ["matmul"], "0|2-3", mode)
    session = transroad.Session(engine=engine, dump=dump)
    graph, inputs, w = session.add_graph(layer()), torch.randn(5, 4, 8), torch.randn(8, 70)
    session.variables["w"].write(w)
    assert_close([graph(x)[0] for x in inputs], list((inputs @ w).tanh()))
    assert files(tmp_path) == [f"graph0/step{step}/matmul_0.pt" for step in (0, 2, 3)]
    saved = torch.load(tmp_path / "graph0/step2/matmul_0.pt")
    assert_close(saved["inputs"], [inputs[2], w] * (mode != "output"))
    assert_close(saved["outputs"], [inputs[2] @ w] * (mode != "input"))


def test_a_compiled_model_dumps_both_passes(tmp_path):
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    torch.compile(model, backend="transroad", options={"dump": str(tmp_path)})(x).sum().backward()
    forward, backward = sorted(path.name for path in tmp_path.iterdir())
    assert backward == f"{forward}_backward"
    assert_close(model.weight.grad, x.sum(0).expand(2, 3))


@pytest.mark.parametrize(
    "arguments",
    [
        {"steps": "5-1"},
        {"steps": "a"},
        {"steps": 5},
        {"ops": "matmul"},
        {"ops": None},
        {"mode": "x"},
    ],
    ids=str,
)
def test_a_wrong_dump_is_refused(arguments):
    with pytest.raises(transroad.Error, match="hint"):
        transroad.Dump("out", **arguments)


def test_a_folder_that_cannot_be_written_is_an_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(transroad.Error, match="cannot dump to"):
        transroad.Session(dump=tmp_path / "file").add_graph(layer())(torch.ones(4, 8))
    with pytest.raises(transroad.Error, match="cannot write"):
        transroad.Profile().save(tmp_path / "file/trace.json")


def test_a_profile_has_a_row_for_each_task_with_its_source(tmp_path):
    def model(x):
        return torch.linalg.inv(x.exp() + 1).tanh()

    compiled, x = torch.compile(model, backend="transroad"), torch.eye(3)
    with transroad.profile() as profile:
        assert_close(compiled(x), model(x))
    compiled(x)
    assert [row.kind for row in profile.rows] == ["kernel", "library", "kernel"]
    assert {"ge.exp", "ge.add"} <= set(profile.rows[0].ops) and "ge.tanh" in str(profile)
    assert all("test_dump_and_profile.py" in row.where for row in profile.rows)
    profile.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [(event["ph"], event["name"]) for event in events] == [
        ("X", x.name) for x in profile.rows
    ]


def test_a_profile_keeps_streams_apart_and_changes_no_result():
    inputs = torch.randn(4, 4, 8)
    graphs = [transroad.Session(engine="triton").add_graph(branching_graph(2, 3)) for _ in range(2)]
    with transroad.profile() as profile:
        results = graphs[0](*inputs.clone())
    assert_close(tuple(results), tuple(graphs[1](*inputs)))
    assert len({row.stream for row in profile.rows}) > 1
