"""Whole models: symbols, variables, files and refusals."""

import numpy as np
import onnx
import pytest
import torch
import transformers
from torch.export import Dim

import transroad
from helpers.engines import ENGINES
from helpers.onnx_models import assert_agree, parse_model, runtime
from helpers.training import cnn

LINEAR = "g (float[n, 2] x) => (y) <float[2, 2] w = {1, 2, 3, 4}> {y = MatMul(x, w)}"


@pytest.fixture
def session():
    torch.manual_seed(0)
    with transroad.Session(strict=True) as session:
        yield session


@pytest.fixture(scope="module")
def bert():
    sizes = {"hidden_size": 24, "intermediate_size": 40, "num_attention_heads": 2}
    model = transformers.BertModel(
        transformers.BertConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    )
    axes = {0: Dim("batch"), 1: Dim("length", max=512)}
    inputs = tokens(2, 5)
    settings = {"dynamic_shapes": dict.fromkeys(inputs, axes), "verbose": False}
    return torch.onnx.export(model.eval(), kwargs=inputs, **settings).model_proto


def tokens(batch, length):
    mask = torch.arange(length) < torch.randint(1, length + 1, (batch, 1))
    return {"input_ids": torch.randint(50, (batch, length)), "attention_mask": mask.long()}


@pytest.mark.parametrize("engine", ENGINES)
def test_an_exported_encoder_serves_all_shapes_in_one_build(bert, engine):
    with transroad.Session(engine[1], engine=engine[0], strict=True) as session:
        graph, peer = session.add_graph(bert), runtime(bert)
        for shape in ((3, 7), (2, 18)):
            assert_agree(graph, peer, **{x: y.numpy() for x, y in tokens(*shape).items()})
        report = graph.explain()
        assert report.builds == 1
        assert "attention" in [launch.kind for launch in report.launches]


def test_an_exported_cnn(session):
    x = torch.randn(2, 3, 8, 8)
    model = torch.onnx.export(cnn().eval(), (x,), input_names=["x"], verbose=False).model_proto
    assert_agree(session.add_graph(model), runtime(model), x=x)


@pytest.mark.parametrize(
    ("nodes", "builds"),
    [
        ("s = Shape(x) t = Gather(s, i) u = Concat<axis=0>(t, rest) y = Reshape(x, u)", 1),
        ("y = Slice(x, i, five, two)", 2),
        ("y = Slice(x, rest, far, two, rest)", 1),
        ("y = MaxPool<kernel_shape=[3], strides=[2], pads=[1, 1]>(x)", 1),
        ("y = AveragePool<kernel_shape=[2], strides=[2], ceil_mode=1>(x)", 2),
        ('y = Resize<mode="linear">(x, , scales)', 1),
        ("z = Slice(x, i, far2, two) y = Concat<axis=2>(z, x)", 1),
        (
            "s = Shape<start=2>(x) c = Greater(s, five) y = If(c) "
            "<then_branch = a () => (float[?,?,?] p) {p = Neg(x)}, "
            "else_branch = b () => (float[?,?,?] q) {q = Abs(x)}>",
            2,
        ),
    ],
)
def test_a_trace_serves_the_sizes_that_it_holds_for(session, nodes, builds):
    numbers = {"i": 1, "two": 2, "five": 5, "rest": -1, "far": -(2**63) + 1, "far2": 2**63 - 1}
    constants = ", ".join(f"int64[1] {name} = {{{x}}}" for name, x in numbers.items())
    model = parse_model(
        f"g (float[n, 2, m] x) => (y) <{constants}, float[3] scales = {{1, 1, 2}}> {{{nodes}}}"
    )
    graph, peer = session.add_graph(model), runtime(model)
    for shape in ((3, 2, 7), (1, 2, 4), (2, 2, 9), (4, 2, 3)):
        assert_agree(graph, peer, x=torch.randn(shape))
    assert graph.explain().builds <= builds
    assert list(session.variables) == ([] if "scales" in nodes else ["scales"])


@pytest.mark.parametrize(("scale", "builds"), [(0.5, 1), (1.5, 1), (0.6, 2), (1.2, 2)])
def test_a_fractional_scale_picks_the_same_neighbours(session, scale, builds):
    node = 'Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, , s)'
    model = parse_model(f"g (float[n] x) => (y) <float[1] s = {{{scale}}}> {{y = {node}}}")
    graph, peer = session.add_graph(model), runtime(model)
    for length in (20, 33):
        assert_agree(graph, peer, x=torch.randn(length))
    assert graph.explain().builds == builds


def test_unnamed_dimensions_may_be_equal_or_one(session):
    model = parse_model("g (float[?, ?] a, float[?] b) => (y) {y = Add(a, b)}")
    graph, peer = session.add_graph(model), runtime(model)
    for a, b in (((2, 3), 3), ((4, 5), 5), ((2, 3), 1), ((2, 1), 4), ((0, 3), 3)):
        assert_agree(graph, peer, a=torch.randn(a), b=torch.randn(b))
    with pytest.raises(transroad.Error, match=r"Add \(opset 20\) at node 'y': .* does not fit"):
        graph(torch.randn(2, 3), torch.randn(4))


def test_an_input_that_decides_a_shape_is_specialised_on(session):
    graph = session.add_graph(parse_model("g (float[6] x, int64[2] s) => (y) {y = Reshape(x, s)}"))
    for shape in ([2, 3], [3, 2], [2, 3]):
        assert [*graph(torch.zeros(6), np.array(shape))["y"].shape] == shape
    assert graph.explain().builds == 2


def test_an_initializer_swap_shows_with_no_build(session):
    text = "g (float[n] x) => (y) <float e = {2}, float[1] w = {3}> {p = Pow(x, e) y = Mul(p, w)}"
    graph, x = session.add_graph(parse_model(text), prefix="m."), torch.tensor([1.0, 4.0])
    assert graph(x)[0].tolist() == [3, 48]
    session.load_state_dict({"m.e": torch.tensor(0.5), "m.w": torch.tensor([2.0])})
    assert (graph(x)[0].tolist(), graph.explain().builds) == ([2, 4], 1)


def test_a_models_own_functions_expand(session):
    function = '<domain: "own", opset_import: ["": 20]> Leak <a> (x) => (y) '
    function += "{y = LeakyRelu<alpha: float = @a>(x)}"
    model = parse_model(f"g (float[2] x) => (y) {{y = own.Leak<a=0.5>(x)}} {function}")
    assert session.add_graph(model)(torch.tensor([-2.0, 2.0]))[0].tolist() == [-1, 2]


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_recurrent_layers_stop_at_each_length(session, kind):
    rows = 3 * {"RNN": 1, "GRU": 3, "LSTM": 4}[kind]
    shapes = {"x": [4, 2, 5], "w": [2, rows, 5], "r": [2, rows, 3], "b": [2, 2 * rows]}
    inputs = ", ".join(f"float{shape} {name}" for name, shape in shapes.items())
    node = f'y, h = {kind}<hidden_size=3, direction="bidirectional">(x, w, r, b, n)'
    model = parse_model(f"g ({inputs}, int32[2] n) => (y, h) {{{node}}}")
    tensors = {name: torch.randn(shape) for name, shape in shapes.items()}
    assert_agree(session.add_graph(model), runtime(model), n=np.int32([4, 2]), **tensors)


def test_external_data_loads_from_the_models_folder_only(session, tmp_path):
    model, path = parse_model(LINEAR), tmp_path / "inner" / "é model.ONNX"
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.eye(2, dtype="f"), "w"))
    path.parent.mkdir()
    onnx.save(
        model, path, "protobuf", save_as_external_data=True, location="data", size_threshold=0
    )
    assert session.add_graph(path)(torch.ones(1, 2))[0].tolist() == [[1, 1]]
    with pytest.raises(transroad.Error, match="has no folder"):
        session.add_graph(model)
    (tmp_path / "outer").write_bytes(bytes(16))
    path.with_name("link").symlink_to(tmp_path / "outer")
    path.with_name("short").write_bytes(bytes(15))
    outside = dict.fromkeys(["../outer", str(tmp_path / "outer"), "link"], "outside the model's")
    for location, message in (outside | {"short": "too short", "none": "no file"}).items():
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(transroad.Error, match=message):
            session.add_graph(path, prefix="other.")


@pytest.mark.parametrize("name", ["rows", "given", "result", "weight", "inner", "label"])
def test_only_inner_names_may_be_in_another_encoding(session, tmp_path, name):
    model = parse_model(
        "g (float[rows, 2] given) => (result) <float[2] weight = {1, 2}>"
        "{[label] inner = Neg(given) result = Mul(inner, weight)}"
    )
    old, path = name.encode(), tmp_path / "latin.onnx"
    data = model.SerializeToString()
    assert old in data
    path.write_bytes(data.replace(old, old[:-1] + b"\xe9"))
    if name in ("inner", "label"):
        assert session.add_graph(path)(torch.ones(1, 2))[0].tolist() == [[-1, -2]]
    else:
        with pytest.raises(transroad.Error, match="is not UTF-8"):
            session.add_graph(path)


def test_unsupported_operators_are_refused_together(session):
    model = parse_model("g (float[n] x) => (y) {[first] a = Det(x) [second] y = own.Odd(a)}")
    with pytest.raises(transroad.Error) as refusal:
        session.add_graph(model)
    for line in ("Det (opset 20) at node 'first'", "own.Odd (opset 1) at node 'second'"):
        assert line in str(refusal.value)
    assert not transroad.onnx.is_compatible(model)


def test_a_wrong_input_lists_the_right_ones(session):
    graph = session.add_graph(parse_model(LINEAR))
    for call in ([], [torch.ones(2, 3)], [torch.ones(2, 2).double()], ["text"]):
        with pytest.raises(transroad.Error, match=r"x: float32\[n, 2\]"):
            graph(*call)


def test_the_backend_module():
    x = np.ones((1, 2), "f")
    for inputs in (x, [x], {"x": x}):
        assert transroad.onnx.prepare(parse_model(LINEAR), "CPU").run(inputs)["y"].tolist() == [
            [4, 6]
        ]
    assert isinstance(transroad.onnx.run_model(parse_model(LINEAR), [x])[0], np.ndarray)
    node = onnx.helper.make_node("Neg", ["x"], ["y"])
    assert transroad.onnx.run_node(node, [x])[0].tolist() == [[-1, -1]]
    assert transroad.onnx.supports_device("CPU")
