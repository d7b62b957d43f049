"""Branches, loops and sizes that data decides, beside ONNX Runtime."""

import numpy as np
import pytest
import torch

import transroad
from helpers.engines import ENGINES
from helpers.onnx_models import assert_agree, parse_model, runtime

CONSTANTS = {"zero": np.float32(0), "half": np.float32(0.5), "yes": np.array(True)}
CONSTANTS |= {"first": np.array([0]), "one": np.array([1]), "end": np.array([2**63 - 1])}
CONSTANTS |= {"most": np.array(2**63 - 1), "none": np.array(0), "unit": np.array(1)}
CONSTANTS |= {"w": np.linspace(-1, 1, 9, dtype=np.float32).reshape(3, 3)}

POSITIVE = "s = ReduceSum<keepdims=0>(x) c = Greater(s, zero)"
MODELS = {
    "branch": f"""{POSITIVE} y = If(c) <
        then_branch = t () => (float[n,3] a) {{ a = MatMul(x, w) }},
        else_branch = e () => (float[n,3] b) {{ b = Neg(x) }}>""",
    "branches of other sizes": f"""{POSITIVE} z = If(c) <
        then_branch = t () => (float[?] a) {{
            r = Reshape(x, flat) m = Greater(r, half) a = Compress(x, m) }},
        else_branch = e () => (float[?] b) {{ b = ReduceMax<keepdims=0>(x, first) }}>
        y = Add(z, z)""",
    "loop that data ends": f"""{POSITIVE} last, y = Loop(most, c, x) <
        body = b (int64 i, bool go, float[n,3] v) => (bool more, float[n,3] next, float[n,3] row) {{
            next = Mul(v, half) top = ReduceMax<keepdims=0>(next) more = Greater(top, half)
            row = MatMul(next, w) }}>""",
    "loop over a size": """n = Size(x) last, y = Loop(n, yes, zero) <
        body = b (int64 i, bool go, float sum) => (bool more, float next, float row) {
            r = Reshape(x, flat) e = Gather(r, i) next = Add(sum, e) row = Identity(next)
            more = Identity(go) }>""",
    "scan": """start = ReduceMax<keepdims=0>(x, first) last, y = Scan(start, x) <
        num_scan_inputs = 1, scan_input_directions = [1], scan_output_axes = [1],
        body = b (float[3] h, float[3] row) => (float[3] next, float[3] out) {
            p = MatMul(h, w) q = Add(p, row) next = Tanh(q) out = Neg(next) }>""",
    "mask": """m = Greater(x, zero) at = NonZero(m) pairs = Transpose(at)
        picked = GatherND(x, pairs) rest = Slice(picked, one, end)
        size = Shape(rest) shaped = Reshape(rest, size)
        y = Exp(shaped)""",
    "length": """r = Relu(x) s = ReduceSum<keepdims=0>(r) n = Cast<to=7>(s)
        steps = Range(none, n, unit) f = Cast<to=1>(steps) y = Sin(f)""",
    "unique": "r = Round(x) y = Unique<sorted=0, axis=0>(r)",
}


def model_of(name):
    text = f"g (float[n,3] x) => (y) {{ {MODELS[name]} }}"
    return parse_model(text, 18, flat=np.array([-1]), **CONSTANTS)


def samples():
    random = np.random.default_rng(0)
    for rows, shift in ((20, 2), (20, -9), (7, 0.1), (33, 1)):
        yield (3 * random.standard_normal((rows, 3)) + shift).astype(np.float32).clip(-20, 9)


@pytest.mark.parametrize("name", MODELS)
def test_one_build_serves_all_data_and_is_saved(name, tmp_path):
    session, peer = transroad.Session(), runtime(model := model_of(name), optimize=False)
    graph = session.add_graph(model)
    for x in samples():
        if name == "loop that data ends" and x.sum() <= 0:  # its shape is then the runtime's choice
            assert graph(x)[0].shape == (0, *x.shape)
        else:
            assert_agree(graph, peer, 1e-4, x=x)
    assert graph.explain().builds == 1
    session.save(tmp_path / "saved")
    assert_agree(transroad.load(tmp_path / "saved").graphs[graph.name], peer, 1e-4, x=x)


@pytest.mark.parametrize("where", ENGINES[1:])
@pytest.mark.parametrize("name", ["branches of other sizes", "loop that data ends"])
def test_on_triton(name, where):
    engine, device = where
    graph = transroad.Session(device, engine=engine).add_graph(model := model_of(name))
    assert_agree(graph, runtime(model, optimize=False), 1e-4, x=next(samples()))


def test_a_loop_whose_shapes_grow_is_unrolled():
    text = """g (float[2] x) => (y) { y = Loop(three, yes, x) <
        body = b (int64 i, bool go, float[?] v) => (bool more, float[?] next) {
            next = Concat<axis=0>(v, x) more = Identity(go) }> }"""
    graph = transroad.Session().add_graph(parse_model(text, three=np.array(3), **CONSTANTS))
    assert graph(torch.tensor([1.0, 2]))[0].tolist() == [1, 2] * 4


def test_a_negative_size_is_an_error():
    text = "g (float[20] x) => (y) { s = ReduceSum(x) n = Cast<to=7>(s) y = ConstantOfShape(n) }"
    graph = transroad.Session().add_graph(parse_model(text))
    assert graph(torch.ones(20))[0].shape == (20,)
    with pytest.raises(transroad.Error, match="the data gives a size of -20"):
        graph(-torch.ones(20))


@pytest.mark.parametrize(("kind", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_a_recurrent_layer_takes_any_length(kind, gates):
    random = np.random.default_rng(0)
    w, r = (random.standard_normal((2, gates * 5, n), np.float32) / 2 for n in (3, 5))
    text = f"""g (float[t,2,3] x, int32[2] lengths) => (y, h) {{
        y, h = {kind}<hidden_size=5, direction="bidirectional">(x, w, r, "", lengths) }}"""
    graph = transroad.Session().add_graph(model := parse_model(text, w=w, r=r))
    for steps in (6, 2, 1100):
        x, lengths = random.standard_normal((steps, 2, 3), np.float32), np.int32([steps, steps - 1])
        assert_agree(graph, runtime(model), 1e-4, x=x, lengths=lengths)
    assert graph.explain().builds == 1


def test_suppression_of_many_boxes():
    text = """g (float[2,n,4] boxes, float[2,3,n] scores) => (y) {
        y = NonMaxSuppression(boxes, scores, most, overlap, least) }"""
    settings = {"most": np.array([9]), "overlap": np.float32([0.2]), "least": np.float32([0.5])}
    graph = transroad.Session().add_graph(model := parse_model(text, **settings))
    random = np.random.default_rng(0)
    for count, best in ((300, 1), (40, 0.4), (5, 1)):
        boxes, scores = (random.random(x, np.float32) for x in ((2, count, 4), (2, 3, count)))
        assert_agree(graph, runtime(model), boxes=boxes, scores=scores * np.float32(best))


def test_random_numbers_differ_between_rounds_and_calls():
    text = """g (float[4000] x) => (y, u) { u = RandomUniformLike<low=2.0, high=4.0>(x)
        y = Loop(three, yes) < body = b (int64 i, bool go) => (bool more, float[4000] row) {
            row = RandomNormalLike<mean=1.0, scale=2.0>(x) more = Identity(go) }> }"""
    graph = transroad.Session().add_graph(parse_model(text, three=np.array(3), **CONSTANTS))
    draws = []
    for seed in (0, 1, 0):
        torch.manual_seed(seed)
        draws.append(graph(torch.zeros(4000)))
    (normal, uniform), other, again = draws
    assert torch.equal(normal, again[0])
    rows = torch.cat([normal, other[0], uniform[None]])
    torch.testing.assert_close(rows.corrcoef(), torch.eye(7), atol=0.06, rtol=0)
    torch.testing.assert_close(
        torch.std_mean(normal), (torch.tensor(2.0), torch.tensor(1.0)), atol=0.06, rtol=0
    )
    assert 2 <= uniform.min() < 2.01 and 3.99 < uniform.max() < 4


def test_choices_follow_their_chances():
    text = """g (float[n,3] p) => (coins, classes) { coins = Bernoulli(p)
        logits = Log(p) classes = Multinomial<sample_size=2>(logits) }"""
    chances = torch.tensor([0.1, 0.0, 0.9])
    coins, classes = transroad.Session().add_graph(parse_model(text))(chances.expand(4000, 3))
    for found in (coins.mean(0), classes.flatten().bincount() / classes.numel()):
        torch.testing.assert_close(found, chances, atol=0.02, rtol=0)
