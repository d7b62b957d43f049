"""Small PyTorch functions with inputs, on which every engine must agree with eager PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import randn
from torch.utils._pytree import tree_leaves

TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class Case:
    name: str
    function: Callable
    make_inputs: Callable[[], tuple]
    fallbacks: frozenset[str]
    """The operators that PyTorch is expected to run."""

    def inputs(self, device="cpu"):
        """The same tensors each time, with the same strides on every device."""

        def moved(x):
            if not isinstance(x, torch.Tensor) or x.device == torch.device(device):
                return x
            storage = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage()).to(device)
            return storage.as_strided(x.shape, x.stride(), x.storage_offset())

        torch.manual_seed(0)
        return tuple(map(moved, self.make_inputs()))

    def check(self, compiled, device="cpu"):
        """Compare the results, their strides, what they share memory with, and the inputs after."""

        def observe(function):
            inputs = self.inputs(device)
            return tree_leaves((function(*inputs), inputs))

        actual, expected = observe(compiled), observe(self.function)
        for number, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
            tolerance = TOLERANCES.get(getattr(theirs, "dtype", None), 0)
            torch.testing.assert_close(
                ours,
                theirs,
                rtol=tolerance,
                atol=tolerance,
                equal_nan=True,
                msg=lambda text, number=number: f"{self.name}, value {number}: {text}",
            )
        assert _memory(actual) == _memory(expected)


def _memory(values):
    """For each tensor, the first one in the same storage, and the strides that matter."""
    tensors = [x for x in values if isinstance(x, torch.Tensor) and x.numel()]
    storages = [x.untyped_storage().data_ptr() for x in tensors]
    strides = [[s for s, n in zip(x.stride(), x.shape, strict=True) if n > 1] for x in tensors]
    return [*zip(map(storages.index, storages), strides, strict=True)]


CASES: dict[str, Case] = {}


def case(make_inputs, fallbacks=()):
    def add(function):
        name = function.__name__
        CASES[name] = Case(name, function, make_inputs, frozenset(fallbacks))
        return function

    return add


def floats(*shapes, dtype=torch.float32):
    return lambda: tuple(randn(shape).to(dtype) for shape in shapes)


def specials():
    inf = torch.inf
    return torch.tensor([0.0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, 30, -30, 89, inf, -inf, torch.nan])


def integers(*shape, dtype=torch.int64):
    return torch.randint(-20, 20, shape).to(dtype)


# Elementwise


@case(floats((3, 1, 7), (5, 7), ()))
def broadcasting(x, y, z):
    return torch.add(x, y, alpha=2) * z - y / (x.abs() + 1), 1 - x


@case(lambda: (specials(),))
def exponentials(x):
    return x.exp(), x.expm1(), x.log(), x.log1p(), x.sqrt(), x.rsqrt(), x.log2(), x.reciprocal()


@case(lambda: (specials(),))
def trigonometry(x):
    return x.sin(), x.cos(), x.tan(), x.sinh(), x.cosh(), x.asinh(), x.acosh(), x.atanh()


@case(lambda: (specials()[:, None], specials()))
def inverse_trigonometry(x, y):
    return y.asin(), y.acos(), y.atan(), x.atan2(y), x.hypot(y)


@case(lambda: (integers(7, 1), torch.tensor([0, 1, 5, 7, 33, 63, 64])))
def shifts(x, count):
    return x << count, x >> count, x.to(torch.int8) << 5, x.to(torch.uint8) >> 3


@case(lambda: (specials(),))
def activations(x):
    return x.relu(), x.sigmoid(), x.tanh(), x.erf(), F.elu(x), F.leaky_relu(x), F.hardtanh(x)


@case(floats((4, 33)))
def gated_activations(x):
    return F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.softplus(x), F.hardswish(x)


@case(lambda: (specials(),))
def rounding(x):
    return x.floor(), x.ceil(), x.trunc(), x.round(), x.sign(), x.isnan(), x.isinf()


@case(lambda: (specials()[:, None], specials()))
def nan_in_comparisons(x, y):
    return x.maximum(y), x.minimum(y), x.fmax(y), x.clamp(-1, 2), x < y, x >= y, x != y


@case(lambda: (randn(4, 5), integers(4, 5)))
def powers(x, n):
    return x**2, x**3, x**-1, x.abs() ** 0.5, x.abs() ** 1.7, x**4, 2**x, n**5, x**0


@case(lambda: (integers(6, 1), torch.tensor([-7, -2, -1, 1, 3, 5])))
def integer_division(x, y):
    return x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc"), x / y


@case(lambda: (integers(6, 1) / 4, torch.tensor([-1.5, -0.25, 0.0, 0.75, 2.0])))
def float_division(x, y):
    return x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc")


@case(lambda: (integers(9, dtype=torch.int8), integers(9, dtype=torch.uint8), randn(9) > 0))
def narrow_integers(a, b, flag):
    return a * a * 3, b + 250, b > 100, a + b, ~a ^ a & 6 | 1, ~flag, flag + flag, flag * b, b // 3


@case(lambda: (integers(5, dtype=torch.int32), randn(5).half(), randn(()).double(), randn(5) > 0))
def promotion(n, half, scalar, flag):
    chosen = torch.where(flag, n, half)
    return n + half, n * 0.5, half * scalar, n + scalar, n > 0.5, chosen, n.logical_and(half)


@case(lambda: (randn(7, 13) * 5,))
def casts_round(x):
    lost = x - x.half().float(), x - x.bfloat16().float()
    return lost[0] * 1024, lost[1] * 128, x.int(), x.bool(), x.double()


@case(floats((5, 19), (19,), dtype=torch.bfloat16))
def bfloat16_arithmetic(x, y):
    return x * 0.1 + y, F.gelu(x), x.sum(1), x.softmax(-1), x > 0.1


@case(floats((5, 6), dtype=torch.float64))
def float64_arithmetic(x):
    return x.exp() + x.tanh() * 0.1, x.erf(), x.abs().log().mean(0)


# Creation and movement


@case(floats((3, 5)))
def factories(x):
    n, options = x.shape[1], {"device": x.device}
    counts = torch.arange(n, **options), torch.arange(7, -3, -2, **options)
    fractions = torch.arange(0, 1, 0.125, **options)
    return *counts, fractions, torch.full_like(x, n), x.new_zeros(2, n), torch.eye(n, **options)


@case(floats((4, 6, 5)))
def reshapes(x):
    moved = x.permute(2, 0, 1).reshape(10, -1)
    return moved + 1, x.flatten(1).unsqueeze(0) * 2, x[:, None].squeeze(1).mT.contiguous()


@case(floats((7, 9)))
def slices(x):
    first, second = x.split([2, x.shape[1] - 2], 1)
    return x[1:-1, ::2] + 1, x[-3:, 4:100] + 1, x[-1] + x[2], first * 2, second * 2, x.flip(0, 1)


@case(floats((6, 8), (5, 4)))
def sizes_that_are_equal_by_a_guard(x, w):
    even, odd, skip = x[:, ::2], x[:, 1::2], x[::2].repeat(2, 1)
    products = even @ odd.T, torch.addmm(odd @ w.T, even, w.T), torch.addmm(even, odd, w[:4])
    norms = F.layer_norm(even, odd.shape[1:], odd[0]), F.batch_norm(even, odd[0], odd[1].abs())
    return torch.cat([even, odd]), torch.cat([skip, x], 1), *products, *norms


@case(floats((2, 6, 7), (4, 3, 5)))
def convolution_with_settings_from_sizes(x, w):
    return F.conv1d(x, w, padding=w.shape[-1] // 2, groups=x.shape[1] // w.shape[1])


@case(floats((5, 6)))
def windows(x):
    return x.diagonal(1) + 1, x.unfold(1, 3, 2) + 1, x.repeat(2, 1, 3), x.roll(2, 1), x.tril(-1)


@case(floats((3, 4), (3, 2), (0,)))
def concatenation(x, y, nothing):
    return torch.cat([x, nothing, y.double(), x], -1), torch.stack([x, -x], 1)


@case(floats((2, 5, 6)))
def padding(x):
    return F.pad(x, (1, 2, -1, 3), value=7), F.pad(x, (2, 1), "reflect")


@case(floats((6, 9), (6, 3)))
def writes_to_slices(x, part):
    x = x.clone()
    x[:, 2:5] = part
    x[:, 1::3] += part
    x[-1] = 0
    return x


@case(lambda: (randn(11, 6), torch.tensor([[3, 10, 0], [7, 3, 5]])))
def lookups(table, ids):
    return F.embedding(ids, table), table.index_select(0, ids[0].int()), table.gather(0, ids)


@case(lambda: (randn(4, 5, 6), torch.tensor([[-1], [2]]), torch.tensor([0, -4, 3])))
def advanced_indexing(x, i, j):
    return x[i], x[:, i, j], x[i, :, j], x[..., j]


@case(floats((2, 3, 4, 5)))
def upsampling(x):
    return F.interpolate(x, scale_factor=2), F.interpolate(x, size=(7, 6), mode="bilinear")


@case(floats((2, 3, 4, 5), (2, 3, 3, 2)))
def grid_sampling(x, grid):
    return F.grid_sample(x, grid, align_corners=False)


# Reductions and contractions


@case(floats((5, 7, 19)))
def reductions(x):
    return x.sum(), x.sum((0, 2)), x.mean(1, keepdim=True), x.amax(-1), x.min(), x.var(0), x.norm()


@case(lambda: (integers(6, 33, dtype=torch.int8),))
def integer_reductions(x):
    return x.sum(1), (x > 0).sum(), (x > 18).any(1), (x > -19).all(0), x.amin(0), x.argmax(1)


@case(lambda: (torch.tensor([[1, 3, 3, 0], [2, torch.nan, 5, torch.nan], [-torch.inf] * 4]),))
def positions_of_extremes(x):
    return *x.max(1), *x.min(0, keepdim=True), x.argmin()


@case(lambda: (randn(5, 37) * 30,))
def softmaxes(x):
    return x.softmax(-1), x.softmax(0), x.log_softmax(1), x.logsumexp(1)


@case(lambda: (randn(3, 5, 24) + 10, randn(24), randn(24)))
def layer_norms(x, weight, bias):
    return F.layer_norm(x, [24], weight, bias), F.rms_norm(x, [24], weight, 1e-6)


@case(lambda: (randn(3, 6, 4, 5), randn(6), randn(6), randn(6), torch.rand(6) + 1))
def channel_norms(x, weight, bias, mean, variance):
    groups = F.group_norm(x, 2, weight, bias), F.group_norm(x, 2)
    return groups, F.batch_norm(x, mean, variance, weight, bias)


@case(lambda: (randn(7, 6, 4), randn(6), torch.rand(6) + 1))
def batch_norm_in_training(x, mean, variance):
    return F.batch_norm(x, mean, variance, training=True)


@case(floats((3, 5, 17), (33, 17), (33,), (9, 33)))
def perceptron(x, first, bias, second):
    return F.linear(F.linear(x, first, bias).relu(), second)


@case(floats((10, 48), (32, 48), (32,), dtype=torch.bfloat16))
def bfloat16_linear(x, weight, bias):
    return F.linear(x, weight, bias)


@case(floats((2, 3, 5, 7), (3, 7, 4), (5, 4)))
def matmuls(x, y, bias):
    return x @ y, torch.addmm(bias, x[0, 0], y[0], beta=0.5, alpha=2), x[0, 0].T @ x[1, 1]


@case(floats((2, 3, 9, 16), (2, 3, 21, 16), (2, 3, 21, 16)))
def attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v)


@case(floats((1, 4, 19, 32), (1, 2, 19, 32), (1, 2, 19, 32), dtype=torch.bfloat16))
def grouped_causal_attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


@case(lambda: (randn(2, 7, 3, 16), torch.arange(7) < torch.tensor([4, 0]).view(2, 1, 1, 1)))
def masked_attention(x, mask):
    x = x.transpose(1, 2)
    return F.scaled_dot_product_attention(x, x, x, mask, scale=0.3)


@case(lambda: (randn(2, 5, 7).double(), randn(7, 3).double(), integers(4, 5)))
def float64_and_integer_matmuls(x, y, n):
    return x @ y, torch.addmm(y[0], x[0], y, alpha=0.1), n @ n.T if n.is_cpu else n


@case(lambda: (randn(1, 2, 5, 4).double(), torch.arange(5) < torch.arange(5).view(5, 1)))
def float64_attention(x, mask):
    attend = F.scaled_dot_product_attention
    return attend(x, x, x, mask), attend(x, x, x, is_causal=True)


# Scans, sorting and scattering


@case(lambda: (randn(70, 3), integers(1100, dtype=torch.int8), 1 + randn(2, 37) / 8))
def scans(x, n, factors):
    return x.cumsum(0), n.cumsum(0), factors.cumprod(1), factors.prod(1)


@case(lambda: (torch.tensor([[1, 3, 3, 0], [2, torch.nan, 5, torch.nan], [-torch.inf] * 4]),))
def ties_and_nan_in_order(x):
    x = x.view(3, 4)  # Only rows of a constant length are sorted.
    return *x.cummax(1), *x.sort(stable=True, dim=1), *x.sort(stable=True, dim=0, descending=True)


@case(lambda: (randn(5, 19), randn(6).sort().values))
def top_and_search(x, edges):
    return (
        *x.view(5, 19).topk(3),
        torch.bucketize(x, edges),
        torch.searchsorted(edges, edges, right=True),
    )


@case(lambda: (randn(5, 7), torch.tensor([[4, 0, 4], [1, 2, 4]]), randn(3, 7)))
def scatters(x, ids, source):
    mean = x.scatter_reduce(0, ids, source, "mean", include_self=False)
    return x.scatter(0, ids, 2.5), x.scatter_add(0, ids, source), mean


@case(lambda: (randn(5, 7), torch.tensor([[4, 0, 4], [1, 2, 4]]), randn(3, 7)))
def writes_by_index_and_mask(x, ids, rows):
    filled = x.masked_scatter(x > 0.5, rows)
    return x.index_add(0, ids[0], rows, alpha=2), x.index_copy(0, ids[1], rows), filled


@case(floats((2, 7, 10)))
def adaptive_pooling(x):
    return F.adaptive_avg_pool2d(x, (9, 4)), F.adaptive_max_pool1d(x, 3)


# Shapes, strides and aliasing


@case(floats((0, 4), (4, 3), ()))
def empty_and_scalar_tensors(nothing, x, scalar):
    of_scalar = scalar.sum(), scalar.softmax(0), scalar * 2, *scalar.cummin(0)
    return nothing + 1, nothing.sum(0), nothing @ x, *of_scalar


@case(lambda: (randn(6, 5).T, randn(11, 14)[1::2, 1:13:2], randn(6).expand(5, 6)))
def strided_inputs(transposed, gapped, expanded):
    return transposed * 2, gapped + expanded, transposed @ gapped.T


@case(lambda: (randn(2, 5, 3, 4).contiguous(memory_format=torch.channels_last),))
def memory_formats(x):
    return x.relu(), x.contiguous(), x.sum(0, keepdim=True).contiguous()


@case(floats((4, 6)))
def outputs_that_alias(x):
    y = x + 1
    return x, x[1:].T, y, y, y[:, 2], (x * 2).T, (x * 3)[::2], (x[0] * 4).expand(3, -1)


@case(floats((4, 6)))
def outputs_that_must_not_alias(x):
    y = x + 1
    return x.clone(), y, y.clone(), x + 1, x * 1


@case(lambda: (randn(4, 6), randn(6, 4).T))
def mutated_inputs(x, y):
    old = x.clone()
    x.copy_(y)
    y.copy_(old * 2)
    return old, x[0]


@case(floats((3, 700)))
def shift_in_place(x):
    x[:, 2:] = x[:, :-2].clone()
    return x.sum(1)


@case(lambda: (randn(5, 3), -2, 0.5))
def python_numbers(x, shift, scale):
    return (x + shift) * scale / x.shape[0], x.shape[0] * 2 + shift


@case(floats((3, 2)))
def literals(x):
    return x * torch.tensor([1.5, -2.0], device=x.device)


# Fallbacks


@case(floats((4, 6)), ["aten.logcumsumexp.default", "aten.kthvalue.default"])
def library_calls(x):
    return (x.T * 2).logcumsumexp(1) + 1, x.relu().logcumsumexp(0), x.kthvalue(2).indices + 1


@case(floats((2, 3, 8, 8), (4, 3, 3, 3)))
def convolution(x, weight):
    return F.conv2d(x * 2, weight, padding=1).relu()


@case(floats((3, 8)), ["aten._fft_r2c.default", "aten.abs.default"])
def complex_numbers_in_between(x):
    y = x * 2
    return torch.fft.rfft(y + 1).abs() + y[:, :5]
