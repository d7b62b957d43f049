"""Whole models of ONNX Runtime's own operators: one build for all lengths, and saved files."""

import numpy as np
import onnx
import pytest

import transroad
from helpers.onnx_models import assert_agree, parse_model, runtime
from helpers.onnx_nodes import floats

DECODER = """g (
    int64[batch, length] ids, int64[batch, total] mask,
    float[batch, 2, past, 16] past_key, float[batch, 2, past, 16] past_value
) => (logits, key, value) <int64[1] one = {1}, int64 second = {1}> {
    ends = ReduceSum(mask, one) last = Sub(ends, one) seqlens = Cast<to=6>(last)
    SIZE total = Cast<to=6>(size)
    x = Gather(table, ids) n = SimplifiedLayerNormalization(x, gamma) qkv = MatMul(n, inward)
    a, key, value = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2, do_rotary=1>(
        qkv, , , past_key, past_value, seqlens, total, cos, sin)
    o = MatMul(a, outward) h = com.microsoft.SkipSimplifiedLayerNormalization(o, x, gamma)
    logits = com.microsoft.FusedMatMul<transB=1>(h, table)
}"""
DECODER_SHAPES = {"table": (20, 32), "gamma": (32,), "inward": (32, 128), "outward": (64, 32)}
SIZES = {
    "shape": "shape = Shape(mask) size = Gather(shape, second)",
    "data": "size = ReduceMax<keepdims=0>(ends)",
}
"""The ways in which exporters take the total length from the mask."""

CAUSAL = """g (float[batch, length, 8] x, int32[batch, total] mask, float[2, batch, 2, n, 4] past)
=> (y, present) {
    y, present = com.microsoft.Attention<num_heads=2, unidirectional=1>(x, w, b, mask, past)
}"""


def decoder(size):
    angles = np.float32(np.outer(np.arange(32), 0.5 ** np.arange(8)))
    weights = {name: floats(*shape) / 3 for name, shape in DECODER_SHAPES.items()}
    return parse_model(
        DECODER.replace("SIZE", SIZES[size]), cos=np.cos(angles), sin=np.sin(angles), **weights
    )


def decode(graph, peer, lengths, slots):
    """Greedily, after prompts of these lengths. Each side keeps its own cache."""
    lengths, total = np.array(lengths), max(lengths)
    ids = np.random.default_rng(0).integers(20, size=(len(lengths), total))
    empty = np.zeros((len(lengths), 2, slots, 16), np.float32)
    ours = theirs = empty, empty
    for step in range(6):
        feed = {"ids": ids, "mask": np.int64(np.arange(total + step) < lengths[:, None] + step)}
        found, *ours = graph(**feed, past_key=ours[0], past_value=ours[1])
        expected, *theirs = peer(**feed, past_key=theirs[0], past_value=theirs[1])
        for x, y in zip((found, *ours), (expected, *theirs), strict=True):
            np.testing.assert_allclose(x, y, atol=2e-5, strict=True)
        ids = expected[:, -1:].argmax(-1)


@pytest.mark.parametrize(
    ("engine", "size"),
    [
        ("native", "shape"),
        ("reference", "data"),
        pytest.param("native", "data", marks=pytest.mark.slow),
        *(pytest.param("triton", size, marks=pytest.mark.slow) for size in SIZES),
    ],
)
@pytest.mark.parametrize(("slots", "builds"), [(0, 2), (12, 1)], ids=["growing", "buffer"])
def test_a_decoder_takes_no_build_for_a_step(engine, size, slots, builds, tmp_path):
    model, path = decoder(size), tmp_path / "decoder.transroad"
    with transroad.Session("cpu", engine=engine, strict=True) as session:
        graph, peer = session.add_graph(model), runtime(model)
        for lengths in ([5, 3], [7]):
            decode(graph, peer, lengths, slots)
        assert graph.explain().builds == builds
        session.save(path)
    with transroad.load(path, device="cpu", engine="reference") as session:
        decode(*session.graphs.values(), peer, [2, 4, 1], slots)


def test_an_attention_with_a_past_serves_all_lengths():
    model = parse_model(CAUSAL, w=floats(8, 24) / 3, b=floats(24))
    with transroad.Session("cpu", engine="reference", strict=True) as session:
        graph, peer = session.add_graph(model), runtime(model)
        for batch, length, past in ((2, 3, 0), (1, 1, 3), (3, 2, 5), (1, 4, 0), (2, 1, 9)):
            mask = np.ones((batch, past + length), np.int32)
            mask[0, 1] = 0
            feed = {"x": floats(batch, length, 8), "past": floats(2, batch, 2, past, 4)}
            assert_agree(graph, peer, mask=mask, **feed)
        assert graph.explain().builds == 2


def padded_tokens(batch, length):
    draw = np.random.default_rng(length).integers
    ids = draw(1000, 20000, (batch, length), np.int32)
    mask = np.int32(np.arange(length) < draw(length // 2, length + 1, (batch, 1)))
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}


@pytest.mark.slow
@pytest.mark.parametrize("is_quantized", [False, True])
def test_an_optimised_minilm(is_quantized, tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    optimizer = pytest.importorskip("onnxruntime.transformers.optimizer")
    quantization = pytest.importorskip("onnxruntime.quantization")
    source = hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    optimised = optimizer.optimize_model(onnx.load(source), "bert", 12, 384, opt_level=0)
    optimised.change_graph_inputs_to_int32()
    model = optimised.model
    exact = runtime(model)
    if is_quantized:
        model.opset_import.add(domain="com.microsoft", version=1)
        path, options = tmp_path / "model.onnx", {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantization.quantize_dynamic(model, path, reduce_range=True, extra_options=options)
        model = onnx.load(path)
    assert ("QAttention" if is_quantized else "Attention") in [x.op_type for x in model.graph.node]
    peer = runtime(model)

    def assert_near(graph, *shape):
        """A code that a near tie sends the other way moves many in later layers."""
        feed = padded_tokens(*shape)
        (found,), (expected,), (unrounded,) = (run(**feed) for run in (graph, peer, exact))
        allowed = 1e-5 * np.linalg.norm(expected) + np.linalg.norm(expected - unrounded) / 2
        assert np.linalg.norm(found.numpy() - expected) < allowed

    with transroad.Session("cpu", strict=True) as session:
        graph = session.add_graph(model)
        for shape in ((3, 17), (1, 5), (4, 64)):
            assert_near(graph, *shape)
        assert graph.explain().builds == 1
        session.save(tmp_path / "model.transroad")
    with transroad.load(tmp_path / "model.transroad", device="cpu") as session:
        assert_near(*session.graphs.values(), 2, 9)
