"""ONNX Runtime's attentions and rotary embeddings, against its CPU provider."""

import numpy as np
import pytest

import transroad
from helpers.onnx_models import assert_agree, runtime
from helpers.onnx_nodes import assert_as_runtime, floats, one_node, results_of

X, WEIGHTS, BIAS = floats(2, 3, 8), floats(8, 24) / 3, floats(24)
Q, K, V = X, floats(2, 5, 8), floats(2, 5, 12)
FLAGS = np.int32([[1, 1, 1, 1, 0], [0, 1, 1, 1, 1]])
LEFT_PADDED = np.int32([[1, 1, 1], [0, 0, 1]])
PAST = floats(2, 2, 2, 2, 4)
COS, SIN = floats(16, 8), floats(16, 8, seed=1)
LOWEST = float(np.finfo(np.float32).min)


@pytest.mark.parametrize(
    ("rest", "attributes"),
    [
        ([], {}),
        ([], {"unidirectional": 1, "scale": 0.3}),
        ([np.int32([3, 2])], {}),
        ([np.int32([3, 2, 1, 0])], {}),
        ([LEFT_PADDED], {"mask_filter_value": -2.0}),
        ([LEFT_PADDED], {"unidirectional": 1, "mask_filter_value": -2.0}),
        ([LEFT_PADDED], {"unidirectional": 1, "mask_filter_value": LOWEST}),
        ([np.int32([[0], [1]])], {}),
        ([np.int32(floats(2, 3, 3) > 0) | np.eye(3, dtype=np.int32)], {}),
        ([FLAGS, PAST], {"unidirectional": 1}),
        ([None, None, floats(1, 2, 3, 3)], {}),
        ([np.int32([3, 2]), None, floats(2, 1, 3, 3)], {"unidirectional": 1}),
    ],
)
def test_attention(rest, attributes):
    inputs = [X, WEIGHTS, BIAS, *rest]
    outputs = "y present" if len(rest) == 2 else "y"
    assert_as_runtime("Attention", inputs, outputs, num_heads=2, **attributes)


def test_attention_with_wider_values():
    assert_as_runtime("Attention", [X, WEIGHTS, BIAS], num_heads=2, qkv_hidden_sizes=[6, 6, 12])


@pytest.mark.parametrize("columns", [(), (24,)])
def test_quantized_attention(columns):
    x, weights = np.uint8(X * 30 + 128), np.int8(WEIGHTS * 50)
    scales = np.float32(0.03), np.float32(0.02 + abs(floats(*columns)) / 100)
    inputs = [x, weights, BIAS, *scales, FLAGS, np.uint8(120), np.ones(columns, np.int8), PAST]
    assert_as_runtime("QAttention", inputs, "y present", num_heads=2, unidirectional=1)


@pytest.mark.parametrize(
    ("inputs", "outputs", "attributes"),
    [
        ([Q, K, V], "y", {}),
        ([Q, -Q, Q], "y", {"unidirectional": 1}),
        ([Q[:, :1], K, V], "y", {"unidirectional": 1}),
        ([Q, K, V, floats(28), FLAGS, floats(1, 2, 3, 5)], "y", {"scale": 0.3}),
        ([Q, K, V, None, np.int32([5, 2])], "y", {}),
        ([Q, K, V, None, np.int32(floats(2, 3, 5) > -1)], "y", {"mask_filter_value": -3.0}),
        ([Q, K, -K, BIAS], "y k v", {}),
        ([Q, floats(2, 2, 5, 4), floats(2, 2, 5, 4, seed=1), BIAS], "y", {}),
        ([Q, -Q, Q * Q, BIAS, FLAGS, None, *PAST], "y k v", {"unidirectional": 1}),
        ([Q[:, :1], Q[:, 1:2], Q[:, 2:], None, None, None, *PAST], "y k v", {}),
    ],
)
def test_multi_head_attention(inputs, outputs, attributes):
    assert_as_runtime("MultiHeadAttention", inputs, outputs, num_heads=2, **attributes)


def test_packed_operands_are_as_separate_ones():
    """The CPU provider takes neither form."""
    parts = [floats(2, 3, 8, seed=n) for n in range(3)]
    packed = np.stack([x.reshape(2, 3, 2, 4) for x in parts], 3)
    expected = results_of("MultiHeadAttention", [*parts, BIAS], num_heads=2)
    for inputs in ([packed, None], [parts[0], packed[:, :, :, 1:].copy()]):
        found = results_of("MultiHeadAttention", [*inputs, None, BIAS], num_heads=2)
        np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(
    ("x", "positions", "attributes"),
    [
        (floats(2, 3, 32), [[0, 1, 2], [9, 4, 15]], {}),
        (floats(2, 2, 3, 16), [5], {}),
        (floats(2, 3, 48), [2], {"num_heads": 2, "rotary_embedding_dim": 16}),
    ],
)
def test_rotary_embedding(x, positions, attributes, interleaved):
    inputs = [x, np.int64(positions), COS, SIN]
    assert_as_runtime("RotaryEmbedding", inputs, interleaved=interleaved, **attributes)


def grouped(length, past, ends, *rest, total=None, depth=16):
    """The inputs for four heads in two groups. `ends` count each row's tokens after the call."""
    batch = len(ends)
    new = [floats(batch, length, n * depth, seed=i) for i, n in enumerate((4, 2, 2))]
    old = [None if past is None else floats(batch, 2, past, depth, seed=i) for i in range(2)]
    return [*new, *old, np.int32(ends) - 1, np.int32(total or max(ends)), *rest]


def packed(inputs):
    return [np.concatenate(inputs[:3], -1), None, None, *inputs[3:]]


GROUPS = {"num_heads": 4, "kv_num_heads": 2}
ROTARY = {"do_rotary": 1}
POSITIONS = np.int64([[3, 9, 4], [7, 1, 2]])
SINK = [None] * 4 + [floats(4)]
GROUPED_CASES = {
    "prompt": (grouped(3, None, [3, 3]), {}),
    "empty past": (grouped(3, 0, [3, 3]), {"scale": 0.1}),
    "padded prompt": (grouped(4, 0, [4, 2], COS, SIN), ROTARY),
    "prompt in a buffer": (grouped(3, 8, [3, 3]), {}),
    "step": (grouped(1, 4, [5, 3], COS, SIN), ROTARY),
    "step in a buffer": (grouped(1, 8, [5, 3], COS, SIN), ROTARY | {"rotary_interleaved": 1}),
    "last step in a buffer": (grouped(1, 8, [8, 3]), {}),
    "chunk": (grouped(3, 4, [7], COS, SIN), ROTARY),
    "packed": (packed(grouped(3, 4, [7], COS, SIN)), ROTARY),
    "partly turned": (grouped(3, 4, [7], COS, SIN, depth=32), ROTARY),
    "window of a prompt": (grouped(6, 0, [6, 6]), {"local_window_size": 2}),
    "window of a step": (grouped(1, 6, [7, 4]), {"local_window_size": 3}),
    "softcap": (grouped(3, 4, [7]), {"softcap": 1.5}),
    "softcap and bias": (grouped(3, 4, [7], *[None] * 3, floats(1, 4, 3, 7)), {"softcap": 1.5}),
    "bias in a buffer": (grouped(1, 8, [5, 3], *[None] * 3, floats(2, 1, 1, 5)), {}),
    "positions of a prompt": (grouped(3, 0, [3, 3], COS, SIN, POSITIONS), ROTARY),
    "positions of a chunk": (grouped(3, 4, [7], COS, SIN, POSITIONS[:1]), ROTARY),
    "positions of a step": (grouped(1, 4, [5, 3], COS, SIN, POSITIONS[:, :1]), ROTARY),
    "sink": (grouped(3, 4, [7], *SINK), {}),
    "smooth": (grouped(3, 4, [7]), {"smooth_softmax": 1}),
    "both ways": (grouped(4, 0, [4, 2]), {"causal": 0}),
}


@pytest.mark.parametrize("case", GROUPED_CASES)
def test_group_query_attention(case):
    inputs, attributes = GROUPED_CASES[case]
    assert_as_runtime("GroupQueryAttention", inputs, "y k v", **GROUPS, **attributes)


@pytest.mark.parametrize("engine", ["native", "triton"])
def test_a_capped_window_with_a_sink_in_kernels(engine):
    settings = GROUPS | {"softcap": 1.5, "local_window_size": 3}
    inputs = grouped(1, 6, [7, 4], *SINK)
    assert_as_runtime("GroupQueryAttention", inputs, "y k v", engine=engine, **settings)


def test_group_query_attention_in_float16():
    inputs = [np.float16(x) if x.dtype == np.float32 else x for x in grouped(3, 4, [7], COS, SIN)]
    assert_as_runtime("GroupQueryAttention", inputs, "y k v", tolerance=1e-2, **GROUPS, **ROTARY)


def test_a_total_that_is_an_input_takes_no_build_for_each_value():
    model, _ = one_node("GroupQueryAttention", grouped(1, 8, [1]), "y k v", **GROUPS)
    with transroad.Session("cpu", engine="reference", strict=True) as session:
        graph, peer = session.add_graph(model), runtime(model)
        for total in (1, 4, 8, 9):  # the last one outgrows the buffer
            _, feed = one_node("GroupQueryAttention", grouped(1, 8, [total]))
            assert_agree(graph, peer, **feed)
        assert graph.explain().builds == 1


def test_padded_chunks():
    """What belongs to padding is unspecified."""
    ends, counts = [7, 3], np.int32([3, 1])
    inputs = grouped(3, 8, ends, COS, SIN, *[None] * 7, counts, total=8)
    node = "GroupQueryAttention", inputs, "y k v"
    model, feed = one_node(*node, **GROUPS, **ROTARY)
    ours, theirs = results_of(*node, **GROUPS, **ROTARY), runtime(model)(**feed)
    for row, lengths in enumerate(zip(counts, ends, ends, strict=True)):
        for x, y, n in zip(ours, theirs, lengths, strict=True):
            np.testing.assert_allclose(x[row, ..., :n, :], y[row, ..., :n, :], atol=2e-5)


@pytest.mark.parametrize(("past", "end", "total"), [(4, 6, 5), (4, 7, 7), (4, -1, 5), (8, 5, 1)])
def test_a_length_that_the_cache_lacks_fails_the_call(past, end, total):
    with pytest.raises(transroad.Error, match="index"):
        results_of("GroupQueryAttention", grouped(1, past, [end], total=total), **GROUPS)


PROMPT = grouped(3, 0, [3])


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "message"),
    [
        ("Attention", [X, WEIGHTS], {"do_rotary": 1}, "do_rotary=1"),
        ("Attention", [X, WEIGHTS], {"past_present_share_buffer": 1}, "past_present_share_buffer"),
        ("Attention", [X, WEIGHTS, BIAS, np.ones(8, np.int32)], {}, "a mask of one axis"),
        ("Attention", [X, WEIGHTS], {"num_heads": 3}, "8 features do not make 3 heads"),
        ("MultiHeadAttention", [Q, K, V, *[None] * 6, FLAGS], {}, "'cache_indirection'"),
        ("MultiHeadAttention", [Q, K, V], {"outputs": "y _ _ scores"}, "'qk'"),
        ("MultiHeadAttention", [Q, K, V], {"unidirectional": 1}, "as many new keys as queries"),
        ("MultiHeadAttention", [Q, Q, Q, None, None, None, *PAST], {}, "must give present_key"),
        ("MultiHeadAttention", [Q, K], {}, "needs a key and a value"),
        ("GroupQueryAttention", [*PROMPT, *[None] * 7, BIAS], GROUPS, "'q_norm_weight'"),
        ("GroupQueryAttention", PROMPT, GROUPS | {"sliding_window_cache": 1}, "sliding_window"),
        ("GroupQueryAttention", PROMPT, GROUPS | ROTARY, "needs cos_cache"),
        ("RotaryEmbedding", [X, np.int64([0]), COS, SIN], {"scale": 2.0}, "scale=2.0"),
    ],
)
def test_a_refusal_names_its_reason(operator, inputs, attributes, message):
    attributes = {"num_heads": 2} | attributes
    with pytest.raises(transroad.Error, match=message):
        results_of(operator, inputs, attributes.pop("outputs", "y"), **attributes)
