"""Sums in 16 bits, variances, and the corners in which ONNX's text and its tools differ."""

import pytest
import torch
import torch.nn.functional as F
from onnx.reference import ReferenceEvaluator

import transroad
from helpers.onnx_models import parse_model


def run(text, *inputs, opset=20):
    return transroad.Session().add_graph(parse_model(text, opset))(*inputs)[0]


IN_PARTS = {
    "root mean square": (
        """p = Mul(x, x) m = ReduceMean(p, last) s = Sqrt(m) r = Reciprocal(s) y = Mul(x, r)""",
        lambda x: F.rms_norm(x, x.shape[1:]),
    ),
    "unit length": (
        """n = ReduceSumSquare<keepdims=0>(x, last) u = Unsqueeze(n, last) s = Sqrt(u)
        y = Div(x, s)""",
        F.normalize,
    ),
    "mean": (
        """a = Abs(x) total = ReduceSum(a, last) y = Div(a, total)""",
        lambda x: F.normalize(x.abs(), 1),
    ),
    "softmax": ("z = Sub(x, x) y = Softmax(z)", lambda x: (x - x).softmax(1)),
    "softmax in parts": (
        "z = Sub(x, x) e = Exp(z) total = ReduceSum(e, last) y = Div(e, total)",
        lambda x: (x - x).softmax(1),
    ),
}


@pytest.mark.parametrize("name", IN_PARTS)
def test_float16_overflows_in_no_square_and_no_sum(name):
    body, expected = IN_PARTS[name]
    x = (300 * torch.randn(2, 70_000)).half()
    y = run(f"g (float16[2, n] x) => (y) <int64[1] last = {{1}}> {{ {body} }}", x)
    torch.testing.assert_close(y, expected(x.float()).half(), rtol=2e-3, atol=1e-7)


def test_a_cast_still_rounds():
    text = "g (float16[1] x) => (y) { p = Mul(x, x) h = Cast<to=1>(p) y = Sqrt(h) }"
    assert run(text, torch.tensor([300.0]).half()).isinf()


def test_group_norm_of_a_large_mean():
    x, w = 500 + torch.randn(2, 6, 40) / 10, torch.randn(6)
    text = "g (float[n,6,40] x, float[6] w) => (y) {y = GroupNormalization<num_groups=2>(x, w, w)}"
    expected = F.group_norm(x.double(), 2, w.double(), w.double()).float()
    torch.testing.assert_close(run(text, x, w, opset=21), expected, rtol=0, atol=2e-3)


@pytest.mark.parametrize(
    "body",
    [
        "y = MeanVarianceNormalization<axes=[2]>(x)",
        "m = ReduceMean(x, last) y = Sub(x, m)",
        "y = InstanceNormalization(x, one, zero)",
    ],
)
def test_equal_numbers_normalise_to_zero(body):
    constants = "<int64[1] last = {2}, float[1] one = {1}, float[1] zero = {0}>"
    x = torch.tensor([0.1, 987.654]).view(2, 1, 1).repeat(1, 1, 1000)
    assert not run(f"g (float[2, 1, 1000] x) => (y) {constants} {{ {body} }}", x).any()


@pytest.mark.parametrize("stride", [2, 4])
@pytest.mark.parametrize(
    "how", ['auto_pad="SAME_UPPER"', 'auto_pad="SAME_LOWER"', "output_shape=[{}]"]
)
def test_a_transposed_convolution_that_is_too_short(how, stride):
    text = f"""g (float[1, 1, 3] x, float[1, 1, 1] w) => (y) {{
        y = ConvTranspose<{how.format(3 * stride)}, strides=[{stride}]>(x, w) }}"""
    x, w = torch.randn(1, 1, 3), torch.randn(1, 1, 1)
    (expected,) = ReferenceEvaluator(parse_model(text)).run(None, {"x": x.numpy(), "w": w.numpy()})
    torch.testing.assert_close(run(text, x, w), torch.from_numpy(expected))


def test_nodes_may_come_in_any_order():
    text = """g (float[2] x) => (y) <bool yes = {1}> {
        y = If<then_branch = a () => (float[2] c) { c = Neg(b) b = Add(late, x) },
               else_branch = b () => (float[2] d) { d = Neg(x) }>(yes)
        late = Mul(early, early)
        early = Abs(x) }"""
    assert run(text, torch.tensor([2.0, -3.0])).tolist() == [-6, -6]


def test_a_cycle_is_refused():
    with pytest.raises(transroad.Error, match="no earlier node gives 'y'"):
        run("g (float[2] x) => (y) { z = Add(x, y) y = Neg(z) }", torch.ones(2))
