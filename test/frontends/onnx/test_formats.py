"""Wide unsigned integers, float8 and types under 8 bits, against NumPy and `ml_dtypes`."""

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator

import transroad
from helpers.engines import ENGINES
from helpers.onnx_models import assert_agree, parse_model, runtime

ALL = [pytest.param(("reference", "cpu"), id="reference"), *ENGINES]
MINIFLOATS = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float4_e2m1fn"]
STACKED = """Loop<body = b (int64 round, bool c) => (bool d, uint32[2] q) {
    d = Less(round, round) q = Mul(x, x) }>(two, "")"""


def slow(*values):
    return [pytest.param(x, marks=pytest.mark.slow) for x in values]


def code(dtype):
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def model_of(body, inputs, outputs="y", **weights):
    """Its inputs have the types of these arrays."""
    model = parse_model(f"g () => ({outputs}) {{ {body} }}", 26, **weights)
    model.graph.input.extend(
        onnx.helper.make_tensor_value_info(name, code(x.dtype), x.shape)
        for name, x in inputs.items()
    )
    return model


def run(body, outputs="y", engine=("reference", "cpu"), **inputs):
    model = model_of(body, inputs, outputs)
    return transroad.onnx.run_model(model, inputs, engine[1], engine=engine[0])


def assert_same(found, expected):
    """With the signs of zeros, but not of NaNs."""
    assert found.dtype == expected.dtype
    if "int" not in found.dtype.name:
        found, expected = np.float64(found), np.float64(expected)
        assert (np.signbit(found) == np.signbit(expected))[expected == 0].all()
    np.testing.assert_array_equal(found, expected, strict=True)


def every(name):
    dtype = getattr(ml_dtypes, name)
    return np.arange(1 << ml_dtypes.finfo(dtype).bits, dtype=np.uint8).view(dtype)


@pytest.mark.parametrize("engine", ALL)
@pytest.mark.parametrize("name", [MINIFLOATS[0], *slow(*MINIFLOATS[1:])])
def test_every_code_and_every_tie_of_a_narrow_float(name, engine):
    codes = every(name)
    values = np.unique(np.float32(codes)[np.isfinite(np.float32(codes))])
    beyond = 2 * values[-1] - values[-2]
    ties = np.convolve([-beyond, *values, beyond], [0.5, 0.5], "valid").astype(np.float32)
    odd = np.float32([-0.0, 1e-40, -1e-40, 3e38, np.inf, -np.inf, *[np.nan] * ("8" in name)])
    x = np.concatenate([values, ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties), odd])
    to = code(codes.dtype)
    body = f"a = Cast<to=1>(codes) b = Cast<to={to}>(x) c = Cast<to={to}, saturate=0>(x)"
    decoded, saturated, rounded = run(body, "a, b, c", engine, codes=codes, x=x)
    assert_same(decoded, np.float32(codes))
    assert_same(saturated, x.clip(values[0], values[-1]).astype(codes.dtype))
    assert_same(rounded, x.astype(codes.dtype))


@pytest.mark.parametrize("engine", ALL)
def test_powers_of_two(engine):
    codes, to = every("float8_e8m0fnu"), onnx.TensorProto.FLOAT8E8M0
    x = np.float32([0, 2.0**-130, 2.0**-127, 1, 1.25, 1.5, 2.0**127, 3e38, np.inf, np.nan])
    body = f"""a = Cast<to=1>(codes) b = Cast<to={to}>(x) c = Cast<to={to}, round_mode="down">(x)
        d = Cast<to={to}, round_mode="nearest", saturate=0>(x)"""
    decoded, *found = run(body, "a, b, c, d", engine, codes=codes, x=x)
    assert_same(decoded, np.float32(codes))
    assert [y.view(np.uint8).tolist() for y in found] == [
        [0, 0, 0, 127, 128, 128, 254, 254, 254, 255],
        [0, 0, 0, 127, 127, 127, 254, 254, 254, 255],
        [255, 255, 0, 127, 127, 128, 254, 255, 255, 255],
    ]


@pytest.mark.parametrize("engine", ALL)
@pytest.mark.parametrize("dtype", [*slow(np.uint16, np.uint32), np.uint64])
def test_unsigned_integers_use_their_top_bit(dtype, engine):
    most, bits = int(np.iinfo(dtype).max), np.iinfo(dtype).bits
    half, tie = most // 2 + 1, 1 << max(bits - 25, 0)
    edges = np.array([1, 2, 3, 7, bits - 1, bits, half - 1, half, half + tie + 1, most], dtype)
    x, y = np.append(edges, dtype(0))[:, None], edges
    floats = np.float64([0, 1.9, half, 1.5 * half])
    expected = {
        "Add(x, y)": x + y,
        "Mul(x, y)": x * y,
        "Div(x, y)": x // y,
        "Mod(x, y)": x % y,
        "Less(x, y)": x < y,
        "Max(x, y)": np.maximum(x, y),
        "Abs(x)": x,
        "ArgMax(x)": np.array([[9]]),
        'BitShift<direction="RIGHT">(x, y)': x >> y,
        'BitShift<direction="LEFT">(x, y)': x << y,
        "Cast<to=1>(x)": x.astype(np.float32),
        "Cast<to=11>(x)": x.astype(np.float64),
        "Cast<to=13>(x)": x.astype(np.uint64),
        "CastLike(f, x)": floats.astype(dtype),
        "Pow(minus, y)": np.where(y % 2, -1, 1),
    }
    names = [f"r{i}" for i in range(len(expected))]
    body = " ".join(f"{name} = {node}" for name, node in zip(names, expected, strict=True))
    found = run(body, ", ".join(names), engine, x=x, y=y, f=floats, minus=np.array(-1))
    for ours, (node, theirs) in zip(found, expected.items(), strict=True):
        np.testing.assert_array_equal(ours, theirs, node, strict=True)


@pytest.mark.parametrize("name", ["uint32", "float8_e5m2", "float4_e2m1fn", "int4", "uint2"])
def test_movement_keeps_a_type(name):
    x = np.float32([[0, 1, 3], [2, 3, 1]]).astype(name)
    model = model_of("t = Transpose(w) c = Concat<axis=0>(x, t) y = Gather(c, at)", {"x": x})
    weights = {"w": x.T[:, :1].copy(), "at": np.array([2, 1])}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in weights.items())
    assert_same(transroad.onnx.run_model(model, x, engine="reference")[0], x)


@pytest.mark.parametrize(
    "name", ["float8_e4m3fn", "int2", *slow("uint16", "float4_e2m1fn", "uint2")]
)
@pytest.mark.parametrize("width", [*slow(8), 7])
def test_codes_are_variables_that_a_file_keeps(name, width, tmp_path):
    rng = np.random.default_rng(0)
    most = 60000 if name == "uint16" else 4
    w = rng.integers(-2 * (name[0] != "u"), most - 2 * (name == "int2"), (4, width)).astype(name)
    x, scales = rng.standard_normal((3, 4), np.float32), rng.random((2, width), np.float32)
    body = "d = DequantizeLinear<axis=0, block_size=2>(w, s) y = MatMul(x, d)"
    model, path = model_of(body, {"x": x}, w=w, s=scales), tmp_path / "model.onnx"
    (expected,) = ReferenceEvaluator(model).run(None, {"x": x})
    onnx.save(model, path, save_as_external_data=True, size_threshold=0)
    session = transroad.Session()
    np.testing.assert_allclose(session.add_graph(path, name="g")(x)[0], expected, 1e-4, 1e-5)
    assert set(session.variables) == {"w", "s"}
    session.save(tmp_path / "saved")
    loaded = transroad.load(tmp_path / "saved")
    np.testing.assert_allclose(loaded.graphs["g"](x)[0], expected, 1e-4, 1e-5)


def test_16_bit_activations_are_onnx_runtimes():
    x = np.linspace(-500, 500, 1001, dtype=np.float32)
    body = "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)"
    model = model_of(body, {"x": x}, "q, y", s=np.float32(0.01), z=np.uint16(40000))
    assert_agree(transroad.Session().add_graph(model), runtime(model), x=x)


def test_a_session_takes_and_gives_torchs_dtypes():
    model = model_of("y = Cast<to=17>(x)", {"x": np.zeros(2, np.uint16)})
    session = transroad.Session(engine="reference")
    graph = session.add_graph(model)
    y = graph(torch.tensor([3, 65535], dtype=torch.uint16))["y"]
    assert (y.dtype, y.float().tolist()) == (torch.float8_e4m3fn, [3, 448])
    with pytest.raises(transroad.Error, match=r"cannot be int16\[2\]"):
        graph(torch.tensor([3, -1], dtype=torch.int16))


@pytest.mark.parametrize(("given", "to"), [(np.uint32, 1), (np.float32, 12)])
def test_a_file_cannot_have_such_inputs_or_outputs(given, to, tmp_path):
    session = transroad.Session(engine="reference")
    session.add_graph(model_of(f"y = Cast<to={to}>(x)", {"x": np.zeros(2, given)}))
    with pytest.raises(transroad.Error, match=r"cannot save .* no dtype"):
        session.save(tmp_path / "saved")


def test_a_tensor_for_4_bits_must_have_their_values():
    model = model_of("y = Identity(x)", {"x": np.zeros(2, ml_dtypes.int4)})
    graph = transroad.Session(engine="reference").add_graph(model)
    assert graph(torch.tensor([-8, 7], dtype=torch.int8))[0].tolist() == [-8, 7]
    with pytest.raises(transroad.Error, match="a number that is no int4"):
        graph(torch.tensor([0, 8], dtype=torch.int8))


@pytest.mark.parametrize(
    ("node", "name", "message"),
    [
        ("Add(x, x)", "float8_e4m3fn", "does not take float8_e4m3fn"),
        ("Add(x, x)", "int4", "does not take int4"),
        ("ReduceMean(x)", "uint32", "does not take uint32"),
        ('ScatterElements<reduction="max">(x, i, x)', "uint16", "does not take uint16"),
        ("Add(x, i)", "uint64", "input 1 cannot be int64"),
        ("Gather(i, x)", "uint32", "input 0 cannot be int64"),
        (STACKED, "uint32", "does not take uint32"),
        ("BitCast<to=1>(x)", "uint32", "bits of uint32 as float32"),
    ],
)
def test_no_operator_computes_on_bits(node, name, message):
    with pytest.raises(transroad.Error, match=message):
        run(
            f"two = Constant<value_int=2>() y = {node}",
            x=np.zeros(2, name),
            i=np.zeros(2, np.int64),
        )
