"""Small models, as ONNX Runtime's quantizer writes them."""

import numpy as np
import onnx
import pytest
import torch

import transroad
from helpers.onnx_models import parse_model, runtime

quantization = pytest.importorskip("onnxruntime.quantization")
QuantFormat, QuantType = quantization.QuantFormat, quantization.QuantType

RESIDUAL_NET = """g (float[n, 3, 12, 12] x) => (y) {
    a = Conv<pads=[1, 1, 1, 1]>(x, stem, bias) r = Relu(a)
    p = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(r)
    b = Conv<pads=[1, 1, 1, 1]>(p, wide) s = Relu(b)
    c = Conv(s, narrow) d = Add(c, p) t = Relu(d)
    m = GlobalAveragePool(t) f = Flatten(m) y = Gemm<transB=1>(f, head, shift)
}"""
RESIDUAL_SHAPES = {"stem": (16, 3, 3, 3), "wide": (16, 16, 3, 3), "narrow": (16, 16, 1, 1)}
RESIDUAL_SHAPES |= {"bias": (16,), "head": (10, 16), "shift": (10,)}

ATTENTION = """g (float[n, 9, 32] x) => (y) {
    q = MatMul(x, query) k = MatMul(x, key) v = MatMul(x, value)
    t = Transpose<perm=[0, 2, 1]>(k) s = MatMul(q, t) p = Softmax(s) h = MatMul(p, v)
    y = MatMul(h, out)
}"""
ATTENTION_SHAPES = dict.fromkeys(["query", "key", "value", "out"], (32, 32))


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, x):
        self.left = [{"x": x}]

    def get_next(self):
        return self.left.pop() if self.left else None


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def quantized(quantize, text, shapes, folder, **settings):
    """With weights of 7 bits, whose sums saturate on no CPU in ONNX Runtime."""
    draw = np.random.default_rng(0).standard_normal
    model = parse_model(text, **{x: draw(y, np.float32) / 6 for x, y in shapes.items()})
    model.opset_import.pop()
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    path = folder / "model.onnx"
    quantize(model, path, per_channel=True, reduce_range=True, **settings)
    return onnx.load(path)


def assert_near(graph, model, x):
    """A code that a near tie sends the other way moves a few results by a step."""
    found, (expected,) = graph(x)[0].numpy(), runtime(model)(x=x)
    assert np.linalg.norm(found - expected) < 0.005 * np.linalg.norm(expected)


def assert_integer_products(report, count):
    (module,) = report.modules
    assert sum(launch.kind == "contraction" for launch in report.launches) == count
    headers = [line for line in str(module).splitlines() if ") contraction [" in line]
    assert headers
    assert all("integer_gemm" in line and "pack_rhs" not in line for line in headers)
    return headers


@pytest.mark.parametrize(
    ("format", "activations"),
    [
        (QuantFormat.QDQ, QuantType.QUInt8),
        (QuantFormat.QDQ, QuantType.QInt8),
        (QuantFormat.QOperator, QuantType.QUInt8),
    ],
    ids=str,
)
def test_activations_stay_bytes_between_convolutions(format, activations, tmp_path):
    x = floats(4, 3, 12, 12)
    settings = {"quant_format": format, "activation_type": activations}
    settings["calibration_data_reader"] = Calibration(x)
    model = quantized(
        quantization.quantize_static, RESIDUAL_NET, RESIDUAL_SHAPES, tmp_path, **settings
    )
    graph = transroad.Session(strict=True).add_graph(model)
    assert_near(graph, model, x)
    report = graph.explain()
    for header in assert_integer_products(report, 4)[:3]:
        results = header.split("->")[1].split(" contraction")[0]
        assert results.count("buffer<") == results.count("buffer<i8") == 1
    # Besides the products: the input's quantization, two paddings and two poolings.
    assert (report.kernels, report.conversions) == (9, 0)


@pytest.mark.parametrize("weights", [QuantType.QInt8, QuantType.QUInt8], ids=str)
def test_dynamic_quantization_keeps_attention_and_writable_codes(weights, tmp_path):
    model = quantized(
        quantization.quantize_dynamic, ATTENTION, ATTENTION_SHAPES, tmp_path, weight_type=weights
    )
    session, x = transroad.Session(strict=True), floats(2, 9, 32)
    graph = session.add_graph(model, name="encoder")
    assert_near(graph, model, x)
    assert "attention" in [launch.kind for launch in graph.explain().launches]
    assert_integer_products(graph.explain(), 4)

    before = graph(x)[0]
    for tensor in model.graph.initializer:
        if tensor.name in ("out_quantized", "value_scale"):
            old, variable = onnx.numpy_helper.to_array(tensor), session.variables[tensor.name]
            np.testing.assert_array_equal(variable.read(), old, strict=True)
            variable.write(torch.tensor(new := old[::-1].copy()))
            tensor.CopyFrom(onnx.numpy_helper.from_array(new, tensor.name))
    assert_near(graph, model, x)
    assert not torch.allclose(graph(x)[0], before, atol=0.1)
    assert graph.explain().builds == 1

    session.save(tmp_path / "saved")
    loaded = transroad.load(tmp_path / "saved")
    torch.testing.assert_close(loaded.state_dict(), session.state_dict(), rtol=0, atol=0)
    assert torch.equal(loaded.graphs["encoder"](x)[0], graph(x)[0])


def test_four_bit_codes_stay_packed_when_written_and_saved(tmp_path):
    node = "com.microsoft.MatMulNBits<K=64, N=16, block_size=32>(x, w, s)"
    text, x = f"g (float[n, 64] x) => (y) {{y = {node}}}", floats(3, 64)
    old, new = np.random.default_rng(0).integers(0, 256, (2, 16, 2, 16), np.uint8)
    session = transroad.Session(strict=True)
    graph = session.add_graph(parse_model(text, w=old, s=floats(16, 2)), name="layer")
    graph(x)
    session.variables["w"].write(torch.tensor(new))
    assert_near(graph, parse_model(text, w=new, s=floats(16, 2)), x)
    assert session.variable_bytes < 2 * new.nbytes
    session.save(tmp_path / "saved")
    loaded = transroad.load(tmp_path / "saved")
    np.testing.assert_array_equal(loaded.variables["w"].read(), new, strict=True)
    assert torch.equal(loaded.graphs["layer"](x)[0], graph(x)[0])
