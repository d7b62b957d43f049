"""A call at a realistic size for each operator that is lowered. Views do no work, and have none."""

from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers.integrations.moe  # noqa: F401 (it defines operators)
from torch import Tensor, rand, randint, randn

from transroad.frontends.torch.lowerings import LOWERINGS

aten, N = torch.ops.aten, 1024
Case = tuple[Callable, tuple]


def pointwise() -> Iterator[tuple[str, Case]]:
    """Their schemas say what they take."""
    for name in LOWERINGS:
        operator = reduce(lambda x, part: getattr(x, part, None), name.split("."), torch.ops)
        if torch.Tag.pointwise not in getattr(operator, "tags", ()) or name.startswith("prims"):
            continue
        is_integer = "bitwise" in name or "shift" in name
        arguments, options = [], {}
        for argument in operator._schema.arguments:
            kind = str(argument.type)
            if argument.name == "condition":
                arguments.append(rand(N, N) > 0.5)
            elif "Tensor" in kind:
                arguments.append(randint(1, 9, (N, N)) if is_integer else rand(N, N) * 0.8 + 0.1)
            elif argument.kwarg_only and not argument.has_default_value():
                options[argument.name] = "floor" if "str" in kind else 2
            elif "number" in kind and not argument.kwarg_only:
                arguments.append(3 if is_integer else 0.7)
        if "acosh" in name:
            arguments[0] += 1
        elif not is_integer and isinstance(first := arguments[0], Tensor) and "where" not in name:
            signed = first * randn(N, N).sign()
            is_defined = not operator(signed, *arguments[1:], **options).isnan().any()
            arguments[0] = signed if is_defined else first
        yield (
            name.removeprefix("aten.").removesuffix(".default"),
            (partial(operator, **options), (*arguments,)),
        )


class WithGradient(NamedTuple):
    """The forward and the backward pass, under `torch.compile`."""

    function: Callable
    inputs: tuple[Tensor, ...]


def with_gradient(function: Callable, *inputs: Tensor) -> WithGradient:
    return WithGradient(function, tuple(x.clone().requires_grad_() for x in inputs))


def weight(tensor: Tensor) -> Tensor:
    """It becomes a variable."""
    return torch.nn.Parameter(tensor, requires_grad=False)


def products() -> dict[str, Case]:
    x, y, heads = randn(N, N), randn(N, N), [randn(4, 8, 256, 64) for _ in range(3)]
    half, codes = x[:512, :512].contiguous(), randint(-99, 99, (2, N, N), dtype=torch.int8)
    experts = randn(512, 512), randn(8, 512, N), torch.arange(1, 9, dtype=torch.int32) * 64
    packed = torch._convert_weight_to_int4pack_for_cpu(randint(16, (N, N), dtype=torch.int32), 1)
    image, filters = randn(8, 64, 56, 56), randn(64, 64, 3, 3)
    grouped = torch.ops.transformers.grouped_mm_fallback
    return {
        "mm": (torch.mm, (x, y)),
        "mm, float64": (torch.mm, (half.double(), half.double() + 1)),
        "linear, float64": (F.linear, (half.double(), half.double() + 1)),
        "mm, int64": (torch.mm, (half.long(), half.long() + 1)),
        "mm, int32": (torch.mm, (half.int(), half.int() + 1)),
        "addmm": (torch.addmm, (x[0], x, y)),
        "bmm": (torch.bmm, (x.view(16, 256, 256), y.view(16, 256, 256))),
        "addbmm": (torch.addbmm, (x[0, :256], x.view(16, 256, 256), y.view(16, 256, 256))),
        "attention": (F.scaled_dot_product_attention, (*heads,)),
        "attention's gradient": with_gradient(F.scaled_dot_product_attention, *heads),
        "convolution": (F.conv2d, (image, filters)),
        "convolution, depthwise": (partial(F.conv2d, groups=64), (image, randn(64, 1, 3, 3))),
        "convolution, transposed": (partial(F.conv_transpose2d, stride=2), (image[:2], filters)),
        "convolution, float64": (F.conv2d, (image[:1].double(), filters.double())),
        "convolution's gradient": with_gradient(F.conv2d, image, filters),
        "grouped_mm": (
            torch._grouped_mm,
            (experts[0].bfloat16(), weight(experts[1].bfloat16()), experts[2]),
        ),
        "grouped_mm_fallback": (grouped, experts),
        "grouped_mm_fallback_backward": (
            torch.ops.transformers.grouped_mm_fallback_backward,
            (*experts, x[:512]),
        ),
        "_int_mm": (torch._int_mm, (codes[0, :256], weight(codes[1]))),
        "_weight_int8pack_mm": (torch._weight_int8pack_mm, (x[:64], codes[0], rand(N))),
        "_weight_int4pack_mm": (
            torch._weight_int4pack_mm_for_cpu,
            (x[:64], packed, 64, rand(N // 64, N, 2)),
        ),
        "cdist": (partial(torch.cdist, p=1), (x[:512, :128], y[:512, :128])),
        "lstm": (torch.nn.LSTM(256, 256), (randn(100, 16, 256),)),
        "lstm, one row": (torch.nn.LSTM(64, 64), (randn(500, 1, 64),)),
        "gru": (torch.nn.GRU(256, 256), (randn(100, 16, 256),)),
    }


def pools() -> Iterator[tuple[str, Case]]:
    for rank, x in ((2, randn(8, 64, 56, 56)), (3, randn(2, 32, 16, 32, 32))):
        for kind in ("max", "avg"):
            plain = partial(getattr(F, f"{kind}_pool{rank}d"), kernel_size=3, stride=2)
            adaptive = partial(getattr(F, f"adaptive_{kind}_pool{rank}d"), output_size=5)
            for name, pool in (
                (f"{kind}_pool{rank}d", plain),
                (f"adaptive_{kind}_pool{rank}d", adaptive),
            ):
                yield name, (pool, (x,))
                yield f"{name}'s gradient", with_gradient(pool, x)


def reductions() -> Iterator[tuple[str, Case]]:
    x, image, scale = randn(N, N), randn(8, 64, 56, 56), rand(64)
    names = "sum prod mean any max min amax amin argmax argmin var var_mean norm"
    for name in names.split():
        operand = x > 4 if name == "any" else 1 + x / N if name == "prod" else x
        yield name, (getattr(torch, name), (operand,))
        for axis in (0, 1):
            yield f"{name} over {axis}", (partial(getattr(torch, name), dim=axis), (operand,))
    for name in ("softmax", "log_softmax", "cumsum", "cumprod", "cummax", "cummin"):
        operand = 1 + x / N if name == "cumprod" else x
        for axis in (0, 1):
            yield f"{name} over {axis}", (partial(getattr(torch, name), dim=axis), (operand,))
    yield "cumsum of a vector", (partial(torch.cumsum, dim=0), (x.flatten(),))
    yield "layer_norm", (partial(F.layer_norm, normalized_shape=[N]), (x,))
    yield "group_norm", (partial(F.group_norm, num_groups=8), (image,))
    yield "batch_norm", (F.batch_norm, (image, scale, scale + 1))
    yield "batch_norm, training", (torch.nn.BatchNorm2d(64), (image,))
    yield "instance_norm", (F.instance_norm, (image,))
    yield "histc", (partial(torch.histc, bins=64, min=-3, max=3), (x,))


def indexing() -> dict[str, Case]:
    x, y, at, rows = randn(N, N), randn(N, N), randint(N, (N, N)), torch.randperm(N)
    logits, ids = randn(1, 150_000), randint(5000, (200_000,))
    sorted_rows = x.sort().values
    return {
        "embedding": (F.embedding, (randint(30_000, (8, 128)), randn(30_000, 768))),
        "index_select": (torch.index_select, (x, 1, rows)),
        "take": (torch.take, (x, at * N)),
        "gather": (torch.gather, (x, 1, at)),
        "index": (lambda x, rows: x[rows], (x, rows)),
        "index_put": (lambda x, rows, y: x.index_put([rows], y, accumulate=True), (x, rows, y)),
        "index_copy": (torch.index_copy, (x, 0, rows, y)),
        "index_add": (torch.index_add, (x, 0, rows, y)),
        "index_fill": (torch.index_fill, (x, 0, rows[:99], 1.0)),
        "scatter": (torch.scatter, (x, 1, x.argsort(), y)),
        "scatter a value": (torch.scatter, (x, 1, at, 1.0)),
        "scatter_add": (torch.scatter_add, (x, 1, at, y)),
        **{
            f"scatter_reduce, {how}": (torch.scatter_reduce, (x, 0, at, y, how))
            for how in ("amax", "prod", "mean")
        },
        "masked_scatter": (torch.masked_scatter, (x, y > 0, y)),
        "nonzero": (torch.nonzero, (x > 1,)),
        "masked_select": (torch.masked_select, (x, y > 0)),
        "rows by a mask": (lambda x, mask: x[mask], (x, y[0] > 0)),
        "unique": (partial(torch.unique, return_counts=True), (ids,)),
        "unique rows": (partial(torch.unique, dim=0), (randint(9, (5000, 3)),)),
        "unique_consecutive": (torch.unique_consecutive, (ids.sort().values,)),
        "repeat_interleave": (torch.repeat_interleave, (ids % 8,)),
        "sort": (torch.sort, (x,)),
        "sort, short rows": (partial(torch.sort, stable=True), (x[:, :128].contiguous(),)),
        "sort a vocabulary": (torch.sort, (logits,)),
        "topk of a vocabulary": (torch.topk, (logits, 50)),
        "topk of many": (torch.topk, (logits, 20_000)),
        "topk of rows": (torch.topk, (x, 100)),
        "topk of a router": (torch.topk, (x.view(-1, 64)[:2048], 8)),
        "bucketize": (torch.bucketize, (x, sorted_rows[0, ::16].contiguous())),
        "searchsorted": (torch.searchsorted, (sorted_rows, y)),
    }


def moves() -> dict[str, Case]:
    x, y = randn(N, N), randn(N, N)
    return {
        "flip": (torch.flip, (x, [1])),
        "repeat": (Tensor.repeat, (x[:256, :256], 4, 4)),
        "cat": (lambda x, y: torch.cat([x, y], 1), (x, y)),
        "pad": (F.pad, (x, [1, 2, 3, 4])),
        "transpose": (lambda x: x.T.contiguous(), (x,)),
        "to": (Tensor.bfloat16, (x,)),
        "slice_scatter": (torch.slice_scatter, (x, y[:, :512], 1, 0, None, 2)),
        "diagonal_scatter": (torch.diagonal_scatter, (x, y[0])),
        "full_like": (torch.full_like, (x, 2)),
        "arange": (lambda x: torch.arange(x.numel()), (x,)),
        "dropout": (F.dropout, (x,)),
        "bernoulli": (torch.bernoulli, (x, 0.3)),
        "rand": (torch.rand_like, (x,)),
        "randn": (torch.randn_like, (x,)),
    }


def cases() -> dict[str, Case]:
    return (
        dict(pointwise()) | products() | dict(pools()) | dict(reductions()) | indexing() | moves()
    )
