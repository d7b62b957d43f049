"""Models of opsets 7 to 10, against ONNX Runtime on the same model."""

import numpy as np
import onnx
import pytest

import transroad
from helpers.onnx_models import assert_agree, parse_model, runtime

X = np.random.default_rng(0).standard_normal((2, 2, 3, 4), np.float32)
WEIGHTS = {"s": np.float32([1, 1, 2, 1.5]), "c": np.float32([0.5, 2]), "w": X[:, :, :2, :2]}
BRANCHES = """k = Constant<value=bool {0}>() y = If<
    then_branch = a () => (float[a, b, c, d] p) { p = Pad<pads=[0, 0, 2, 2, 0, 0, 0, 0]>(x) },
    else_branch = b () => (float[a, b, c, d] q) { q = Pad<pads=[0, 0, 1, 1, 0, 0, 1, 1]>(x) }>(k)"""


def model_of(body, opset):
    return parse_model(f"g (float[n, 2, 3, 4] x) => (y) {{ {body} }}", opset, **WEIGHTS)


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, 'y = Upsample<mode="linear", scales=[1.0, 1.0, 2.0, 2.0]>(x)'),
        (7, "h = Conv(x, w) y = BatchNormalization<spatial=1>(h, c, c, c, c)"),
        (8, "h = Pad<pads=[0, 0, 1, 1, 0, 0, 1, 1], value=2.0>(x) y = Clip<min=0.0>(h)"),
        (8, "h = Dropout(x) y = Softmax<axis=2>(h)"),
        (9, "y = Upsample(x, s)"),
        (9, "h = Slice<starts=[1], ends=[9], axes=[3]>(x) y, i = TopK<k=2>(h)"),
        (9, "i = ArgMax<axis=1>(x) u = ReduceSum<axes=[1]>(x) y = Scatter<axis=1>(x, i, u)"),
        (9, "h = Cast<to=11>(x) y = Pad<pads=[0, 0, 0, 1, 0, 0, 0, 0], value=2.0>(h)"),
        (9, BRANCHES),
        (10, 'y = Resize<mode="linear">(x, s)'),
    ],
)
def test_an_operator_keeps_its_old_meaning(opset, body):
    model = model_of(body, opset)
    before = model.SerializeToString()
    assert_agree(transroad.Session(engine="reference").add_graph(model), runtime(model), x=X)
    assert model.SerializeToString() == before


def test_external_data_is_still_found(tmp_path):
    model = model_of("k = Constant<value=float[1] {0}>() h = Conv(x, w) y = Add(h, k)", 9)
    model.graph.node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(X[0, 0, 0, :3], "k"))
    peer, path = runtime(model), tmp_path / "old.onnx"
    onnx.save(model, path, save_as_external_data=True, size_threshold=0, convert_attribute=True)
    session = transroad.Session(engine="reference")
    assert_agree(session.add_graph(path), peer, x=X)
    assert set(session.variables) == set(WEIGHTS)


@pytest.mark.parametrize(
    ("opset", "body", "message"),
    [
        (7, "y = BatchNormalization<spatial=0>(x, c, c, c, c)", "from opset 7 to 11: .*spatial"),
        (9, "y = Upsample(x)", r"Upsample \(opset 9\) at node 'y'"),
        (9, "y = Add(x, missing)", "missing"),
        (9, "h, y = Dropout(x)", "its mask is read"),
        (6, "y = Add(x, x)", "changed before opset 11"),
    ],
)
def test_what_cannot_be_converted_is_refused(opset, body, message):
    with pytest.raises(transroad.Error, match=message):
        transroad.Session().add_graph(model_of(body, opset))
