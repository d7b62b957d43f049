"""ONNX Runtime's norms, activations and fused products, against its CPU provider."""

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional

import transroad
from helpers.onnx_nodes import assert_as_runtime, floats, results_of
from transroad.frontends.onnx import microsoft

X, SKIP = floats(2, 3, 8), floats(2, 3, 8, seed=1)
GAMMA, BETA, BIAS = (floats(8, seed=n) for n in range(3))
IDS, SEGMENTS = np.int32([[1, 4, 2], [0, 3, 3]]), np.int32([[0, 0, 1], [0, 1, 1]])
MASK = np.int32([[1, 1, 1], [1, 1, 0]])
TABLES = [floats(5, 8), floats(4, 8), floats(2, 8), GAMMA, BETA]
IMAGE, FILTERS = floats(2, 4, 5, 5), floats(8, 2, 3, 3)


def test_the_schemas_have_all_that_onnx_runtimes_have():
    state = pytest.importorskip("onnxruntime.capi.onnxruntime_pybind11_state")
    real = {x.name: x for x in state.get_all_operator_schema() if x.domain == microsoft.DOMAIN}
    for name, ours in microsoft.SCHEMAS.items():
        theirs = real[name]
        assert (len(ours.inputs), len(ours.outputs)) == (len(theirs.inputs), len(theirs.outputs))
        assert ours.attributes.keys() == theirs.attributes.keys(), name
        for key, attribute in theirs.attributes.items():
            if (default := onnx.AttributeProto.FromString(attribute._default_value)).type:
                values = default, ours.attributes[key].default_value
                assert len({*map(onnx.helper.get_attribute_value, values)}) == 1, (name, key)


@pytest.mark.parametrize(
    ("operator", "inputs", "outputs", "attributes"),
    [
        ("Gelu", [X], "y", {}),
        ("BiasGelu", [X, BIAS], "y", {}),
        ("FastGelu", [X], "y", {}),
        ("FastGelu", [X, BIAS], "y", {}),
        ("QuickGelu", [X], "y", {}),
        ("QuickGelu", [X], "y", {"alpha": 1.0}),
        ("SkipLayerNormalization", [X, SKIP, GAMMA], "y", {}),
        ("SkipLayerNormalization", [X, SKIP[0], GAMMA, BETA, BIAS], "y _ _ s", {"epsilon": 0.1}),
        ("SkipLayerNormalization", [X, SKIP, GAMMA, BETA], "y mean scale s", {}),
        ("SkipSimplifiedLayerNormalization", [X, SKIP[:1], GAMMA, BIAS], "y _ _ s", {}),
        ("SkipSimplifiedLayerNormalization", [X, SKIP, GAMMA], "y mean scale", {"epsilon": 0.1}),
        ("SimplifiedLayerNormalization", [X, GAMMA], "y scale", {"domain": ""}),
        ("SimplifiedLayerNormalization", [X, SKIP[0]], "y", {"domain": "", "axis": 1}),
        ("LayerNormalization", [X, GAMMA, BETA], "y mean scale", {"domain": ""}),
        ("EmbedLayerNormalization", [IDS, SEGMENTS, *TABLES, MASK], "y n s", {}),
        ("EmbedLayerNormalization", [IDS, None, *TABLES[:2], None, GAMMA, BETA], "y n", {}),
        ("EmbedLayerNormalization", [IDS, SEGMENTS, *TABLES, None, IDS[1:]], "y n", {}),
        ("TransposeMatMul", [X, SKIP], "y", {"transA": 1}),
        ("FusedMatMul", [X, SKIP], "y", {"transB": 1, "alpha": 0.5}),
        ("FusedMatMul", [X, GAMMA], "y", {"transB": 1}),
        ("FusedMatMul", [floats(5, 2, 3, 4), floats(2, 3, 4, 6)], "y", {"transBatchA": 1}),
        ("FusedMatMul", [X, SKIP], "y", {"transBatchA": 1, "transBatchB": 1, "transA": 1}),
    ],
)
def test_an_operator(operator, inputs, outputs, attributes):
    assert_as_runtime(operator, inputs, outputs, **attributes)


@pytest.mark.parametrize("operator", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_a_norm_of_float16_does_not_overflow(operator):
    inputs = [np.float16(x) for x in (X * 1000, SKIP, GAMMA)]
    assert_as_runtime(operator, inputs, "y _ _ s", tolerance=2e-3)


@pytest.mark.parametrize("has_segments", [False, True])
def test_quantized_embeddings(has_segments):
    codes = [np.uint8(x * 30 + 128) for x in TABLES]
    scales, zeros = [*np.float32([0.1, 0.2, 0.3, 0.04, 0.05])], [*np.uint8([120, 3, 99, 128, 140])]
    if not has_segments:
        codes[2] = scales[2] = zeros[2] = None
    inputs = [IDS, SEGMENTS if has_segments else None, *codes, MASK, *scales, *zeros]
    assert_as_runtime("QEmbedLayerNormalization", inputs, "y n")


@pytest.mark.parametrize(
    ("activation", "settings"),
    [
        *((name, {}) for name in ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")),
        *((name, {"activation_alpha": 0.3}) for name in ("Elu", "LeakyRelu", "ThresholdedRelu")),
        ("HardSigmoid", {"activation_alpha": 0.3, "activation_beta": 0.4}),
        ("Selu", {"activation_alpha": 0.3, "activation_gamma": 1.5}),
    ],
)
def test_a_fused_gemm(activation, settings):
    inputs = [X[0], floats(8, 8), BIAS]
    assert_as_runtime("FusedGemm", inputs, activation=activation, transB=1, beta=0.5, **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"activation": "Relu"},
        {"activation": "HardSwish"},
        {"activation": "Clip", "activation_params": [0.0, 6.0]},
        {"activation": "HardSigmoid", "activation_params": [0.2, 0.5]},
    ],
)
def test_a_fused_convolution(settings):
    inputs = [IMAGE, FILTERS, BIAS, floats(2, 8, 3, 3)]
    assert_as_runtime("FusedConv", inputs, group=2, pads=[1] * 4, strides=[2, 2], **settings)


def _group_norm(x, weight, bias):
    y = functional.group_norm(x.permute(0, 3, 1, 2), 2, weight, bias)
    return functional.silu(y).permute(0, 2, 3, 1)


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "formula"),
    [
        ("BiasAdd", [X, BIAS, SKIP], {}, lambda x, b, skip: x + b + skip),
        (
            "BiasSplitGelu",
            [X, BIAS],
            {},
            lambda x, b: (x + b)[..., :4] * functional.gelu((x + b)[..., 4:]),
        ),
        (
            "GemmFastGelu",
            [X, floats(8, 8), BIAS],
            {},
            lambda x, w, b: functional.gelu(x @ w + b, approximate="tanh"),
        ),
        (
            "BiasSoftmax",
            [X, floats(2, 1, 8)],
            {"axis": 2, "is_inner_broadcast": 1},
            lambda x, b: (x + b).softmax(2),
        ),
        (
            "BiasSoftmax",
            [X, SKIP[0]],
            {"is_inner_broadcast": 0},
            lambda x, b: (x + b).flatten(1).softmax(1).view_as(x),
        ),
        (
            "GroupNorm",
            [floats(2, 3, 3, 8), GAMMA, BETA],
            {"groups": 2, "activation": 1},
            _group_norm,
        ),
    ],
)
def test_an_operator_that_the_cpu_provider_lacks(operator, inputs, attributes, formula):
    (found,) = results_of(operator, inputs, **attributes)
    np.testing.assert_allclose(found, formula(*map(torch.from_numpy, inputs)), atol=1e-5)


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "message"),
    [
        ("FusedConv", [IMAGE, FILTERS], {"group": 2, "activation": "Odd"}, "activation='Odd'"),
        ("FusedConv", [IMAGE, FILTERS], {"group": 2, "activation": "Clip"}, "takes 2 parameters"),
        ("Gelu", [X], {"approximate": "tanh"}, "unknown attribute 'approximate'"),
        ("SimplifiedLayerNormalization", [X], {"domain": ""}, "lacks its input 'scale'"),
        ("BiasSoftmax", [X, SKIP[0]], {"axis": 2, "is_inner_broadcast": 1}, "does not fit"),
        ("ReorderInput", [IMAGE], {"domain": "com.microsoft.nchwc"}, "ORT_ENABLE_EXTENDED"),
    ],
)
def test_a_refusal_names_its_reason(operator, inputs, attributes, message):
    with pytest.raises(transroad.Error, match=message):
        results_of(operator, inputs, **attributes)
