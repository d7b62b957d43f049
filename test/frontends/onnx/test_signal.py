"""Fourier transforms against NumPy's in float64, and against ONNX Runtime."""

import numpy as np
import pytest
import torch

import transroad
from helpers.onnx_models import assert_agree, parse_model, runtime
from transroad.frontends.onnx.model import Model


def graph_of(model, engine="reference"):
    return transroad.Session(engine=engine).add_graph(model)


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def as_complex(x):
    x = np.asarray(x, np.float64)
    return x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0]


def assert_near(found, expected):
    assert found.shape[:-1] == expected.shape
    np.testing.assert_allclose(as_complex(found), expected, atol=2e-6 * abs(expected).max())


TRANSFORMS = [
    ("inverse=0", 1, np.fft.fft),
    ("inverse=1", 2, np.fft.ifft),
    ("onesided=1", 1, np.fft.rfft),
    ("inverse=1, onesided=1", 2, np.fft.irfft),
]


@pytest.mark.parametrize(("attributes", "parts", "function"), TRANSFORMS)
@pytest.mark.parametrize(("given", "n"), [(9, 1), (9, 7), (9, 20), (700, 1000), (600, 521)])
def test_a_signal_is_cut_or_padded_and_transformed(attributes, parts, function, given, n):
    text = f"g (float[2, {given}, 3, {parts}] x) => (y) {{ y = DFT<{attributes}>(x, n, axis) }}"
    x = noise(2, given, 3, parts)
    (y,) = graph_of(parse_model(text, n=n, axis=1))(x)
    assert_near(y, function(as_complex(x), n, 1))


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["reference", "native"])
@pytest.mark.parametrize(("attributes", "parts", "function"), TRANSFORMS)
def test_a_length_may_be_symbolic(attributes, parts, function, engine):
    text = f"g (float[2, n, {parts}] x) => (y) {{ y = DFT<{attributes}>(x) }}"
    graph = graph_of(parse_model(text), engine)
    for n in (10, 7, 600, 1000, 1025, 20011):
        assert_near(graph(x := noise(2, n, parts))[0], function(as_complex(x)))


@pytest.mark.parametrize("engine", ["native", "triton"])
def test_one_trace_of_a_short_time_transform_serves_all_lengths(engine):
    text = "g (float[1, samples] x) => (y) { y = STFT(x, hop, window, n) }"
    model = parse_model(text, hop=5, n=20, window=np.hanning(20).astype(np.float32))
    graph, peer = graph_of(model, engine), runtime(model)
    for samples in (203, 64, 20):
        assert_agree(graph, peer, 1e-4, x=noise(1, samples))
    assert graph.source.standalone_traces()[0].guard.accepts([torch.empty(1, 77)])
    with pytest.raises(transroad.Error, match="shorter than a frame"):
        graph(noise(1, 19))


def test_the_phases_of_a_silent_frame_are_near_onnx_runtimes():
    """All but two of its bins are zero in exact arithmetic, yet vocoders read their phases."""
    text = "g (float[1, 40] x) => (y) { y = STFT(x, hop, window, n) }"
    model = parse_model(text, hop=5, n=20, window=np.hanning(21)[:20].astype(np.float32))
    x = np.full((1, 40), -0.03, np.float32)
    ours, theirs = graph_of(model)(x)[0], runtime(model)(x=x)[0]
    turns = np.angle(as_complex(ours) / as_complex(theirs))
    assert np.median(abs(turns[..., 2:])) < 0.3


def test_mel_filters_are_onnx_runtimes():
    text = "g () => (y) { y = MelWeightMatrix(count, n, rate, low, high) }"
    model = parse_model(text, count=80, n=400, rate=16000, low=np.float32(0), high=np.float32(7600))
    assert_agree(graph_of(model), runtime(model))


def test_the_weights_that_predict_a_size_stay_variables():
    text = """g (float[2, 2] x) => (y) {
        h = MatMul(x, w) a = Mul(h, table) b = ReduceMax<keepdims=0>(a) c = Mul(b, rate)
        y = Range(b, c, rate) }"""
    weights = {"w": noise(2, 1), "table": noise(100), "rate": np.float32(2)}
    model = parse_model(text, **weights)
    declared = Model(model).take_weights(model)
    assert [x.name for x in declared] == ["w", "table"]
