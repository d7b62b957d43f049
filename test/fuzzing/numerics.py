"""Numerical properties: range, sign, monotony, exact zeros, and where NaN and infinities appear.

A tolerance cannot see these. A case draws a function, inputs at sizes where the fast kernels run,
and properties. Each one that eager PyTorch's result has, ours must have too.
"""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

import transroad
from helpers.sessions import Model

FLOATS = (*[torch.float32] * 5, torch.float64, torch.float16, torch.bfloat16)
LENGTHS = (5, 31, 64, 100, 768, 1000, 4099, 20_000)
INTERPRETED = 20_000
"""The most elements that Triton's interpreter gets through quickly."""


@dataclass
class Case:
    text: str
    """An expression in `x`, and in `y` and `z` if there are that many inputs."""
    inputs: Sequence[torch.Tensor]
    properties: dict[str, Callable] = field(default_factory=dict)
    """Each tells, for each element or for all at once, whether a result has it."""
    keeps_zeros: bool = True
    """False where a result is zero only by the luck of rounding."""


def within(least, most=math.inf):
    return {f"is within [{least}, {most}]": lambda r: ~((r < least) | (r > most)).any()}


def monotonic(axis=-1):
    return {
        "never falls": lambda r: ~(r.double().diff(dim=axis) < 0).any(),
        "never rises": lambda r: ~(r.double().diff(dim=axis) > 0).any(),
    }


RISING = {
    "x.exp()": (0, math.inf),
    "x.expm1()": (-1, math.inf),
    "x.log()": (-math.inf, math.inf),
    "x.log1p()": (-math.inf, math.inf),
    "x.sqrt()": (0, math.inf),
    "x.tanh()": (-1, 1),
    "x.erf()": (-1, 1),
    "x.sigmoid()": (0, 1),
    "x.sinh()": (-math.inf, math.inf),
    "x.asinh()": (-math.inf, math.inf),
    "x.acosh()": (0, math.inf),
    "x.atanh()": (-math.inf, math.inf),
    "x.asin()": (-math.inf, math.inf),
    "-x.acos()": (-math.inf, 0),
    "x.atan()": (-math.inf, math.inf),
    "x.relu()": (0, math.inf),
    "F.elu(x)": (-1, math.inf),
    "F.softplus(x)": (0, math.inf),
    "F.hardsigmoid(x)": (0, 1),
    "torch.special.ndtr(x)": (0, 1),
}
OTHERS = {
    "x.sin()": (-1, 1),
    "x.cos()": (-1, 1),
    "x.cosh()": (1, math.inf),
    "F.logsigmoid(x)": (-math.inf, 0),
    "F.gelu(x) * x.sign()": (0, math.inf),
    "F.gelu(x, approximate='tanh') * x.sign()": (0, math.inf),
    "F.silu(x) * x.sign()": (0, math.inf),
    "F.mish(x) * x.sign()": (0, math.inf),
}


class Draw(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.generator = torch.Generator().manual_seed(self.getrandbits(32))
        self.dtype = self.choice(FLOATS)

    def normal(self, *shape, scale=1.0):
        return (scale * torch.randn(shape, generator=self.generator).double()).to(self.dtype)

    def some(self, shape, share):
        return torch.rand(shape, generator=self.generator) < share

    def rows(self, scale=1.0):
        length = self.choice(LENGTHS)
        return self.normal(self.choice([1, 3, 17 if length < 5000 else 2]), length, scale=scale)

    def spoilt(self, x):
        """Now and then, with one element that is not finite."""
        if self.random() < 0.4:
            x.view(-1)[self.randrange(x.numel())] = self.choice([math.nan, math.inf, -math.inf])
        return x

    def swap_channels(self, x):
        """Perhaps with its rows down the columns, and the axis that they then run along."""
        return (x, -1) if self.random() < 0.6 else (x.T.contiguous(), 0)


def function(draw):
    text = draw.choice([*RISING, *OTHERS])
    middle = draw.choice([0, 0.4, 0.625, 1, draw.uniform(0, 1), draw.uniform(0, 6), 9, 20, 80])
    width = draw.choice([1e-30, 1e-4, 1e-2, 1, 30])
    x = draw.choice([-1, 1]) * middle + torch.linspace(-width, width, 4001, dtype=torch.float64)
    properties = within(*(RISING | OTHERS)[text])
    if text in RISING and draw.dtype is not torch.float64:  # the C library promises no monotony
        properties |= monotonic()
    return Case(text, [x.to(draw.dtype)], properties, keeps_zeros=False)


def exact_value(draw):
    text = draw.choice([*RISING, "x.sin()", "x.cos()", "x.cosh()", "x.tan()"])
    x = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan]).repeat(7).to(draw.dtype)
    is_exact = {f"is {n}": lambda r, n=n: r == n for n in (-1, 0.5, 1)}
    if text != "x.relu()":  # the maximum of two zeros may be either
        is_exact["is -0"] = lambda r: (r == 0) & r.signbit()
    return Case(text, [x], is_exact)


def scan(draw):
    kind, x = draw.choice(["cumsum", "cumsum", "cumprod", "cummax", "logcumsumexp"]), draw.rows(4)
    is_neutral = draw.some(x.shape, draw.choice([0, 0.3, 0.97]))
    if kind == "cumsum":
        x = draw.choice([x.softmax(-1), -x.abs(), x]).masked_fill(is_neutral, 0)
    elif kind == "cumprod":
        x = (1 - x.softmax(-1)).masked_fill(is_neutral, 1)
    else:
        x = x.masked_fill(is_neutral, -math.inf)
    x, axis = draw.swap_channels(draw.spoilt(x))
    is_neutral = x == {"cumsum": 0, "cumprod": 1}.get(kind, -math.inf)
    stays = {"stays where nothing is added": lambda r: is_neutral & (r == r.roll(1, axis))}
    text = f"x.{kind}({axis})" + "[0]" * (kind == "cummax")
    return Case(text, [x], monotonic(axis) | within(0) | stays, keeps_zeros=False)


def softmax(draw):
    x, least = draw.rows(draw.choice([0.01, 1, 10])), torch.finfo(draw.dtype).min
    x[draw.some(x.shape, draw.choice([0, 0.5]))] = draw.choice([least, -math.inf])
    x[0] = draw.choice([least, -math.inf, 3.3])
    x, axis = draw.swap_channels(draw.spoilt(x))
    scaled = f"(x * {draw.choice([1, 0.3, 0.0883])})"
    if draw.random() < 0.3:
        return Case(f"{scaled}.log_softmax({axis})", [x], within(-math.inf, 0), keeps_zeros=False)
    return Case(f"{scaled}.softmax({axis})", [x], within(0, 1))


def _offset_rows(draw, x):
    """Some are constant, and the others have a mean that dwarfs their spread."""
    mean = draw.choice([0.1, 1234.567, -3e4]) + draw.normal(len(x), *[1] * (x.ndim - 1))
    return mean + x * draw.some(mean.shape, 0.5)


def statistic(draw):
    x, axis = draw.swap_channels(_offset_rows(draw, draw.rows()))
    kind = draw.choice(["var", "std", "mean"])
    if kind != "mean":
        return Case(f"x.{kind}({axis}, correction={draw.choice([0, 1])})", [x], within(0))
    is_between = {"lies between the extremes": lambda r: (x.amin(axis) <= r) & (r <= x.amax(axis))}
    return Case(f"x.mean({axis})", [x], is_between if x.dtype is not torch.float64 else {})


def norm(draw):
    channels, side = draw.choice([8, 32, 96]), draw.choice([3, 14, 40])
    x = _offset_rows(draw, draw.normal(2, channels, side, side))
    text = draw.choice(
        [
            "F.layer_norm(x, x.shape[1:])",
            "F.layer_norm(x.movedim(1, -1), x.shape[1:2])",
            "F.group_norm(x, 4)",
            "F.instance_norm(x)",
            "F.batch_norm(x.transpose(0, 1), None, None, training=True)",
        ]
    )
    return Case(text, [draw.spoilt(x)])


def _with_holes(draw, x):
    """Not negative, with blocks of zeros."""
    x, (rows, columns) = x.abs(), x.shape[-2:]
    top, left = draw.randrange(rows), draw.randrange(columns)
    x[..., top : top + 9, left : left + draw.choice([9, columns])] = 0
    x[..., draw.randrange(rows), :] = 0
    return draw.spoilt(x)


def convolution(draw):
    channels, side, taps = (
        draw.choice([3, 16, 64]),
        draw.choice([14, 28]),
        draw.choice([1, 3, 3, 5]),
    )
    groups, kind = draw.choice([1, 1, channels]), draw.choice(["conv2d", "conv_transpose2d"])
    x = _with_holes(draw, draw.normal(draw.choice([1, 4]), channels, side, side))
    w = draw.normal(channels, channels // groups, taps, taps).abs() + 0.1
    settings = f"stride={draw.choice([1, 1, 2])}, padding={taps // 2}, groups={groups}"
    return Case(f"F.{kind}(x, y, {settings})", [x, w], within(0))


def product(draw):
    rows, depth, columns = (draw.choice(sizes) for sizes in ([1, 7, 130], LENGTHS[:-1], [3, 100]))
    x, y = _with_holes(draw, draw.normal(rows, depth)), draw.normal(columns, depth).abs() + 0.1
    text, y = ("x @ y.T", y) if draw.random() < 0.5 else ("x @ y", y.T.contiguous())
    return Case(text, [x, y], within(0))


def attention(draw):
    queries, keys, depth = draw.choice([1, 40]), draw.choice([9, 70, 300]), draw.choice([16, 64])
    x, y = draw.normal(1, 2, queries, depth, scale=3), draw.normal(1, 2, keys, depth)
    z, seen = draw.normal(1, 2, keys, depth).abs(), draw.randrange(1, keys)
    z[..., :seen, ::2] = 0
    hidden = draw.choice(["-torch.inf", "torch.finfo(x.dtype).min"])
    mask = f"x.new_zeros(1, {keys}).masked_fill(torch.arange({keys}) >= {seen}, {hidden})"
    fused = f"F.scaled_dot_product_attention(x, y, z, {mask})"
    return Case(
        draw.choice([fused, f"(x @ y.mT * 0.3 + {mask}).softmax(-1) @ z"]), [x, y, z], within(0)
    )


def window(draw):
    x = _with_holes(draw, draw.normal(2, draw.choice([1, 16]), *draw.choices([4, 13, 36], k=2)))
    factors = tuple(draw.choices([0.5, 1.02, 1.2, 2.0, 2.02], k=2))
    text = draw.choice(
        [
            "F.avg_pool2d(x, 3, 2, 1)",
            "F.max_pool2d(x, 3, 2, 1)",
            "F.adaptive_avg_pool2d(x, 3)",
            f"F.interpolate(x, scale_factor={factors})",
            f"F.interpolate(x, scale_factor={factors}, mode='nearest-exact')",
            "F.interpolate(x, scale_factor=(2.0, 0.5), mode='bilinear')",
        ]
    )
    return Case(text, [x], within(0))


def difference(draw):
    """A product that is fused with the subtraction after it would leave its rounding error."""
    x = draw.rows(30)
    y = draw.normal(*x.shape)
    texts = "x * y - z * y", "x * y - y * z", "x * 0.3 - z * 0.3", "x.tanh() - z.tanh()"
    return Case(draw.choice([*texts, "(x * y - z * y).sum(-1)"]), [x, y, x.clone()])


KINDS = (
    function,
    exact_value,
    scan,
    softmax,
    statistic,
    norm,
    convolution,
    product,
    attention,
    window,
    difference,
)


def _ours(draw, run, inputs):
    engines = ["native"] * 5 + ["reference"]
    engines += ["triton"] * (sum(x.numel() for x in inputs) <= INTERPRETED)
    engine, route = draw.choice(engines), draw.choice(["compile", "dynamic", "session"])
    if route == "session":
        with transroad.Session(engine=engine) as session:
            return f"{engine}, {route}", session.add_graph(Model(lambda _, *xs: run(*xs)))(*inputs)
    torch.compiler.reset()
    backend = transroad.Backend(engine=engine)
    compiled = torch.compile(run, backend=backend, dynamic=route == "dynamic", fullgraph=True)
    return f"{engine}, {route}", compiled(*inputs)


def _error(result, exact):
    return (result.double() - exact).nan_to_num(0, 0, 0).abs().max().item()


@torch.no_grad()
def check(seed, kinds=KINDS):
    draw = Draw(seed)
    case = draw.choice(kinds)(draw)
    run = eval(f"lambda x, y=None, z=None: {case.text}", {"torch": torch, "F": F})
    eager, exact = run(*case.inputs), run(*(x.double() for x in case.inputs))
    how, ours = _ours(draw, run, case.inputs)
    told = f"{seed!r}: {case.text} on {draw.dtype}{list(case.inputs[0].shape)} ({how})"
    classes = {"is NaN": torch.isnan, "is infinite": torch.isinf, "is finite": torch.isfinite}
    classes |= {"is zero": lambda r: r == 0} if case.keeps_zeros else {}
    # What eager has only in this dtype, it has by an accident of rounding.
    for name, holds in classes.items():
        lost = holds(eager) & holds(exact) & ~holds(ours)
        assert not lost.any(), f"{told}: eager's {name}, and not {ours[lost][:3].tolist()}"
    for name, holds in case.properties.items():
        lost = holds(eager) & ~holds(ours)
        assert not lost.any(), f"{told}: eager's {name}, and ours fails {int(lost.sum())} times"
    # In float64, eager is all that there is to go by, so the bound is float32's.
    epsilon = max(torch.finfo(dtype).eps for dtype in (eager.dtype, torch.float32))
    step = epsilon * max(_error(torch.zeros_like(exact), exact), 1)
    error, allowed = _error(ours, exact), 4 * _error(eager, exact) + 16 * step
    assert error <= allowed, f"{told}: the error is {error}, where {allowed} is allowed"
