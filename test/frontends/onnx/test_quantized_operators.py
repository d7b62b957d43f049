"""Each operator on codes, beside ONNX Runtime."""

import numpy as np
import pytest
from ml_dtypes import int4, uint4
from numpy import float32, int8, uint8

import transroad
from helpers.engines import ENGINES
from helpers.onnx_models import assert_agree, parse_model, runtime

SIGNS = [(uint8, int8), (uint8, uint8), (int8, int8)]


@pytest.fixture(autouse=True)
def seeded():
    np.random.seed(0)


def codes(dtype, *shape):
    """Signed ones have 7 bits: without VNNI, ONNX Runtime's sums of wider ones saturate."""
    least, end = {int8: (-64, 64), uint8: (0, 256), int4: (-8, 8), uint4: (0, 16)}[dtype]
    return np.random.randint(least, end, shape).astype(dtype)


def zeros(dtype, *shape):
    return np.random.randint(1, 6, shape).astype(dtype) + dtype(120 if dtype is uint8 else 0)


def scales(size, *shape):
    return np.random.uniform(size, 2 * size, shape).astype(float32)


def floats(*shape):
    return np.random.randn(*shape).astype(float32)


def model_of(nodes, x, **initializers):
    """From `x`, whose first axis is a symbol, to `y`."""
    type = f"{x.dtype.name.replace('float32', 'float')}[{', '.join(map(str, ['n', *x.shape[1:]]))}]"
    nodes = nodes.replace("ms.", "com.microsoft.")
    return parse_model(f"g ({type} x) => (y) {{{nodes}}}", 21, **initializers)


def check(nodes, x, tolerance=1e-5, engine=("native", "cpu"), **initializers):
    """Codes may differ by one at a near tie. Gives the graph's report."""
    model = model_of(nodes, x, **initializers)
    with transroad.Session(engine[1], engine=engine[0], strict=True) as session:
        graph, peer = session.add_graph(model), runtime(model, optimize=False)
        (expected,) = peer(x=x)
        if expected.dtype in (int8, uint8):
            found = graph(x)[0].cpu().numpy()
            assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
            gaps = np.abs(found.astype(int) - expected)
            assert gaps.max() <= 1
            assert gaps.mean() < 0.01
            assert len(np.unique(expected)) > 4
        else:
            assert_agree(graph, peer, tolerance * (expected.dtype == float32), x=x)
        return graph.explain()


def ir(report):
    return "\n".join(map(str, report.modules))


def assert_packed_once(report, schedule="integer_gemm"):
    assert schedule in ir(report)
    assert "pack_rhs" not in ir(report)


@pytest.mark.parametrize(("left", "right"), SIGNS)
@pytest.mark.parametrize("columns", [(), (20,)], ids=["per tensor", "per channel"])
def test_matmul_integer(left, right, columns):
    weights = {"w": codes(right, 37, 20), "xz": zeros(left), "wz": zeros(right, *columns)}
    assert_packed_once(check("y = MatMulInteger(x, w, xz, wz)", codes(left, 2, 5, 37), **weights))


def test_the_largest_products_do_not_saturate():
    x, w = np.full((3, 64), 255, uint8), np.tile(int8([-128, 127]), (64, 8))
    graph = transroad.Session().add_graph(model_of("y = MatMulInteger(x, w)", x, w=w))
    np.testing.assert_array_equal(graph(x)[0], x.astype(int) @ w)


CONVOLUTIONS = {
    "padded": ("pads=[1, 1, 1, 1]", (8, 6, 3, 3)),
    "strided": ("strides=[2, 2], pads=[0, 1, 2, 0]", (8, 6, 3, 2)),
    "dilated": ("dilations=[2, 1], pads=[2, 0, 2, 0]", (8, 6, 3, 1)),
    "pointwise": ("group=1", (8, 6, 1, 1)),
    "grouped": ('group=2, auto_pad="SAME_UPPER"', (8, 3, 3, 3)),
    "depthwise": ("group=6, pads=[1, 1, 1, 1]", (6, 1, 3, 3)),
}


@pytest.mark.parametrize("name", ["padded", "grouped", "depthwise"])
def test_conv_integer(name):
    attributes, shape = CONVOLUTIONS[name]
    weights = {"w": codes(uint8, *shape), "xz": zeros(uint8), "wz": zeros(uint8)}
    check(f"y = ConvInteger<{attributes}>(x, w, xz, wz)", codes(uint8, 2, 6, 7, 9), **weights)


def product_inputs(left, right, shape, channels):
    """ONNX Runtime wants the same zero point for all filters."""
    return {
        "xs": scales(0.02),
        "xz": zeros(left),
        "ys": scales(0.1),
        "yz": zeros(left),
        "w": codes(right, *shape),
        "ws": scales(0.004, *channels),
        "wz": np.full(channels, zeros(right) if right is uint8 else 0, right),
    }


@pytest.mark.parametrize(
    ("name", "signs"),
    [*zip(CONVOLUTIONS, SIGNS * 2, strict=True), ("depthwise", SIGNS[1])],
)
def test_qlinear_conv(name, signs):
    attributes, shape = CONVOLUTIONS[name]
    inputs = product_inputs(*signs, shape, () if name == "dilated" else shape[:1])
    node = f"y = QLinearConv<{attributes}>(x, xs, xz, w, ws, wz, ys, yz, b)"
    bias = np.random.randint(-9999, 9999, shape[0], np.int32)
    check(node, codes(signs[0], 2, 6, 7, 9), b=bias, **inputs)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_padded_convolution_on_each_engine(engine):
    node = "y = QLinearConv<pads=[1, 1, 1, 1]>(x, xs, xz, w, ws, wz, ys, yz)"
    inputs = product_inputs(uint8, uint8, (8, 4, 3, 3), (8,))
    check(node, codes(uint8, 2, 4, 5, 5), engine=engine, **inputs)


@pytest.mark.parametrize(
    ("node", "signs"),
    [
        ("QLinearMatMul(x, xs, xz, w, ws, wz, ys, yz)", SIGNS[0]),
        ("QLinearMatMul(x, xs, xz, w, ws, wz, ys, yz)", SIGNS[2]),
        ("ms.QGemm<transB=1, alpha=0.5>(x, xs, xz, w, ws, wz, b, ys, yz)", SIGNS[1]),
        ("ms.QGemm(x, xs, xz, w, ws, wz, b)", SIGNS[0]),
        ("ms.MatMulIntegerToFloat(x, w, xs, ws, xz, wz, ws)", SIGNS[1]),
    ],
)
def test_scaled_matmuls(node, signs):
    inputs = product_inputs(*signs, (24, 24), (24,))
    bias = np.random.randint(-9999, 9999, 24, np.int32)
    assert_packed_once(check(f"y = {node}", codes(signs[0], 9, 24), b=bias, **inputs))


@pytest.mark.parametrize(
    "x", [floats(3, 40), 1 + abs(floats(3, 40)), -abs(floats(3, 40)), np.zeros((3, 40), float32)]
)
def test_dynamic_quantization(x):
    weights = {"w": codes(int8, 40, 9), "ws": scales(0.01, 9), "b": floats(9)}
    check("y = ms.DynamicQuantizeMatMul(x, w, ws, , b)", x, **weights)


def test_a_dynamically_quantized_lstm():
    weights = {"w": codes(int8, 2, 6, 16), "r": codes(int8, 2, 4, 16), "b": floats(2, 32)}
    settings = {"s": scales(0.01, 2, 16), "z": np.zeros((2, 16), int8)}
    node = 'ms.DynamicQuantizeLSTM<hidden_size=4, direction="bidirectional">'
    check(f"y = {node}(x, w, r, b, , , , , s, z, s, z)", floats(2, 3, 6), **weights, **settings)


@pytest.mark.parametrize(
    ("node", "dtype"),
    [
        ("QLinearAdd(x, xs, xz, w, ws, wz, ys, yz)", uint8),
        ("QLinearAdd(x, xs, xz, w, ws, wz, ys)", int8),
        ("QLinearMul(x, xs, xz, w, ws, wz, ys, yz)", int8),
        ("QLinearSigmoid(x, xs, xz, step, yz)", uint8),
        ("QLinearLeakyRelu<alpha=0.2>(x, xs, xz, ys, yz)", int8),
        ("QLinearSoftmax<axis=1, opset=13>(x, xs, xz, step, least)", uint8),
        ("QLinearSoftmax<axis=2, opset=11>(x, xs, xz, step, least)", int8),
        ("QLinearAveragePool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(x, xs, xz, ys, yz)", uint8),
        ("QLinearGlobalAveragePool<channels_last=1>(x, xs, xz, step, yz)", int8),
        ("QLinearConcat<axis=1>(ys, yz, x, xs, xz, x, ws, wz)", uint8),
        ("QLinearWhere(c, x, xs, xz, w, ws, wz, ys, yz)", uint8),
    ],
)
def test_operators_between_codes(node, dtype):
    inputs = product_inputs(dtype, dtype, (4, 1, 5), ()) | {"ws": scales(0.02)}
    others = {"c": floats(5) > 0, "step": float32(1 / 256), "least": dtype(np.iinfo(dtype).min)}
    check(f"y = ms.{node}", codes(dtype, 3, 4, 5, 5), **inputs, **others)


@pytest.mark.parametrize("scale", [0.02, -0.02])
def test_pooling_and_moving_dequantized_codes(scale):
    nodes = """f = DequantizeLinear(x, s, z) p = MaxPool<kernel_shape=[2, 2], pads=[1, 1, 0, 0]>(f)
        t = Transpose<perm=[0, 2, 3, 1]>(p) y = QuantizeLinear(t, s, z)"""
    check(nodes, codes(uint8, 2, 3, 5, 5), s=float32(scale), z=zeros(uint8))


@pytest.mark.parametrize(
    ("axis", "product"),
    [(1, "MatMul"), (0, "MatMul"), (0, "Gemm<transB=1>"), (1, "Gemm<transB=1>")],
)
def test_scales_may_vary_along_the_axis_that_is_summed(axis, product):
    nodes = f"""a = DequantizeLinear(x, xs, xz) b = DequantizeLinear<axis={axis}>(w, ws, wz)
        y = {product}(a, b)"""
    inputs = product_inputs(uint8, int8, (16, 16), (16,)) | {"wz": zeros(int8, 16)}
    report = check(nodes, codes(uint8, 4, 16), **inputs)
    assert ("integer_gemm" in ir(report)) == (axis == (product == "MatMul"))


@pytest.mark.parametrize(("dtype", "columns"), [(int4, 16), (uint4, 7), (int8, 16)])
def test_weights_that_are_dequantized_in_blocks(dtype, columns):
    nodes = "b = DequantizeLinear<axis=0, block_size=32>(w, s, z) y = MatMul(x, b)"
    weights = {"w": codes(dtype, 80, columns), "z": codes(dtype, 3, columns)}
    check(nodes, floats(3, 80), s=scales(0.01, 3, columns), **weights)


def n_bits(bits, depth, zero=None, block=32, columns=20, attributes="", inputs=""):
    count = -(-depth // block)
    weights = {"w": codes(uint8, columns, count, block * bits // 8)}
    weights |= {"s": scales(2.0**-bits / 4, columns, count), "b": floats(columns)}
    if zero == "packed":
        weights["z"] = codes(uint8, columns, -(-count * bits // 8))
    elif zero == "floats":
        weights["z"] = 7 + floats(columns, count)
    sizes = f"K={depth}, N={columns}, bits={bits}, block_size={block}{attributes}"
    return f"y = ms.MatMulNBits<{sizes}>(x, w, s, {'z' if zero else ''}{inputs})", weights


@pytest.mark.parametrize(
    ("bits", "depth", "zero"),
    [
        *[(bits, 96, zero) for bits in (2, 4, 8) for zero in (None, "packed")],
        (4, 75, "packed"),
        (4, 64, "floats"),
    ],
)
def test_matmul_n_bits(bits, depth, zero):
    node, weights = n_bits(bits, depth, zero, inputs=", , b")
    report = check(node, floats(2, 3, depth), **weights)
    assert "decoding_gemv" in ir(report)
    assert "quantized_gemm" not in ir(report)


@pytest.mark.parametrize("engine", ENGINES)
def test_matmul_n_bits_on_many_rows(engine):
    node, weights = n_bits(4, 64, "packed", block=16)
    check(node, floats(40, 64), engine=engine, **weights)


@pytest.mark.parametrize(("bits", "zero"), [(4, None), (4, "packed"), (8, "packed"), (4, "floats")])
def test_accuracy_level_4_rounds_activations(bits, zero):
    node, weights = n_bits(bits, 128, zero, attributes=", accuracy_level=4")
    assert_packed_once(check(node, floats(5, 128), 0.05, **weights), "quantized_gemm")


def test_g_idx_must_keep_the_blocks():
    (node, weights), x = n_bits(4, 64, inputs=", g"), floats(2, 64)
    groups = np.arange(64, dtype=np.int32) // 32
    check(node, x, g=groups, **weights)
    with pytest.raises(transroad.Error, match=r"MatMulNBits .* node 'y': .*g_idx.*act_order"):
        transroad.Session().add_graph(model_of(node, x, g=groups[::-1], **weights))(x)


@pytest.mark.parametrize(
    ("dtype", "bits", "has_zero"),
    [(int4, 4, False), (uint4, 4, False), (uint4, 4, True), (uint8, 4, False), (uint8, 8, True)],
)
def test_gather_block_quantized(dtype, bits, has_zero):
    width = 48 * bits // 8 if dtype is uint8 else 48
    table = {"w": codes(dtype, 10, width), "s": scales(0.1, 10, 3), "z": codes(dtype, 10, 3)}
    node = f"y = ms.GatherBlockQuantized<block_size=16, bits={bits}>(w, x, s{', z' * has_zero})"
    report = check(node, np.array([[0, 9, -1], [3, 3, -10]]), **table)
    assert not any(x.derived for x in report.storage if x.name == "w")


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("ms.QOrderedAttention(x)", "it has no lowering"),
        ("ms.QLinearSigmoid(x, s, z)", "lacks its input 'y_scale'"),
        ("ms.QLinearSigmoid<beta=1>(x, s, z, s)", "unknown attribute 'beta'"),
        ("ms.MatMulNBits<K=4, N=4, block_size=16, bits=3>(x, w, s)", "bits=3"),
        ("ms.QLinearSigmoid(x, s, s, s)", "zero point is float32, but its codes are uint8"),
        ("MatMulInteger(x, w, z, w)", "varies along an axis that it sums over"),
    ],
)
def test_refusals(node, message):
    x = codes(uint8, 4, 4)
    model = model_of(f"y = {node}", x, w=x, s=scales(1), z=zeros(uint8))
    with pytest.raises(transroad.Error, match=f"node 'y': .*{message}"):
        transroad.Session().add_graph(model)(x)
