"""The properties of the compositions that a tolerance does not see, on each engine."""

import pytest
import torch

from helpers.engines import ENGINES, main
from helpers.graphs import Graph
from transroad.dialects import ge
from transroad.dialects.ge import compositions


@pytest.fixture(params=[*ENGINES, pytest.param(("reference", "cpu"), id="reference")])
def run(request):
    """`formula` of a tensor, whose last axis may be a symbol."""

    def run(formula, x, is_symbolic=False):
        graph = Graph()
        shape = *x.shape[:-1], "n" if is_symbolic else x.shape[-1]
        module = graph.finish(formula(graph.tensor(*shape, dtype=x.dtype)))
        sizes = {"n": x.shape[-1]} if is_symbolic else {}
        return main(module, *request.param)([x.to(request.param[1])], sizes)[0].cpu()

    torch.manual_seed(0)
    return run


@pytest.mark.parametrize("is_symbolic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_running_sum_moves_only_as_its_terms_do(run, sign, is_symbolic):
    x = sign * (6 * torch.randn(2, 2100)).exp() * (torch.rand(2, 2100) < 0.5)
    sums = run(lambda x: compositions.scan(x, ge.SumOp, -1), x, is_symbolic)
    assert (sign * sums.diff() >= 0).all()
    assert not sums.diff()[x[:, 1:] == 0].any()
    torch.testing.assert_close(sums, x.cumsum(-1))


def test_a_running_product_of_probabilities_never_rises(run):
    x = 1 - (4 * torch.randn(2, 2100)).softmax(-1)
    products = run(lambda x: compositions.scan(x, ge.ProductOp, -1), x)
    assert (products.diff() <= 0).all()
    torch.testing.assert_close(products, x.cumprod(-1))


def test_a_running_sum_is_finite_until_a_term_is_not(run):
    x = torch.randn(3, 100)
    x[0, 40], x[1, 40], x[2, 10], x[2, 50] = torch.nan, torch.inf, -torch.inf, torch.inf
    sums = run(lambda x: compositions.scan(x, ge.SumOp, -1), x)
    torch.testing.assert_close(sums, x.cumsum(-1), equal_nan=True)


@pytest.mark.parametrize("length", [7, 1000, 40_000])
def test_equal_numbers_have_their_mean_and_no_variance(run, length):
    x = torch.tensor([[0.1], [-4321.123], [3e7]]).repeat(1, length)
    assert torch.equal(run(lambda x: compositions.mean(x, [1]), x), x[:, :1])
    assert not run(lambda x: compositions.moments(x, [1])[2], x).any()
    assert not run(lambda x: compositions.normalize(x, [1], 1e-5)[0], x).any()


def test_a_variance_below_the_rounding_of_its_mean(run):
    x = torch.tensor([[1e8, 1e8 + 8]]).repeat(1, 50)
    assert run(lambda x: compositions.moments(x, [1])[2], x).item() == 16


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        (lambda x: compositions.mean(x, [1]), lambda x: x.mean(1, keepdim=True)),
        (lambda x: compositions.softmax(x * 0, 1), lambda x: (x * 0).softmax(1)),
        (lambda x: compositions.log_softmax(x * 0, 1), lambda x: (x * 0).log_softmax(1)),
        (
            lambda x: compositions.normalize(x, [1], 1e-5)[0],
            lambda x: torch.layer_norm(x, x.shape[1:]),
        ),
    ],
    ids=["mean", "softmax", "log_softmax", "normalize"],
)
def test_float16_is_summed_in_float32(run, formula, expected):
    x = (1000 * torch.rand(1, 70_000)).half()
    torch.testing.assert_close(run(formula, x), expected(x.float()).half(), rtol=2e-3, atol=1e-6)
