"""Normalisations."""

from collections.abc import Sequence
from functools import partial

from transroad.dialects import ge
from transroad.dialects.ge import compositions, formulas
from transroad.dialects.ge.builder import Value
from transroad.dialects.ge.compositions import widened
from transroad.frontends.lowering import lowers
from transroad.frontends.onnx.lowerings.node import Node, along_axis, axis_of
from transroad.frontends.onnx.tensors import element_type
from transroad.support.index import axes


@lowers("LayerNormalization")
def layer_norm(node: Node, x: Value, weight: Value, bias: Value | None = None) -> list[Value]:
    over = range(axis_of(node["axis"], x.rank), x.rank)
    normal, center, scale = compositions.normalize(widened(x), over, node["epsilon"])
    fit = partial(node.sizes.fitted, shape=x.shape, may_repeat=True)
    bias = None if bias is None else fit(bias)
    y = compositions.affine(normal, fit(weight), bias).named("layer_norm")
    stash = element_type(node["stash_type"])
    return [y.cast(x.dtype), center.cast(stash), scale.cast(stash)]


@lowers("InstanceNormalization")
def instance_norm(node: Node, x: Value, weight: Value, bias: Value) -> Value:
    normal = compositions.normalize(widened(x), range(2, x.rank), node["epsilon"])[0]
    scale, shift = (along_axis(node, each, normal, 1) for each in (weight, bias))
    return (normal * scale + shift).named("instance_norm").cast(x.dtype)


@lowers("BatchNormalization")
def batch_norm(node: Node, x: Value, *statistics: Value) -> list[Value]:
    wide, kept = widened(x), []
    weight, bias, center, variance = (
        along_axis(node, each, wide, min(1, x.rank - 1)) for each in statistics
    )
    if node["training_mode"]:
        over, momentum = [0, *range(2, x.rank)], node["momentum"]
        now = compositions.mean(wide, over)
        spread = compositions.mean((wide - now) * (wide - now), over)
        for old, new, like in zip((center, variance), (now, spread), statistics[2:], strict=True):
            kept.append(
                (old * momentum + new * (1 - momentum)).reshape(like.shape).cast(like.dtype)
            )
        center, variance = now, spread
    scale = weight * (variance + node["epsilon"]).map(ge.RsqrtOp)
    return [((wide - center) * scale + bias).named("batch_norm").cast(x.dtype), *kept]


def norm(x: Value, power: int, over: Sequence[int]) -> Value:
    total = formulas.whole_power(abs(x), max(power, 1)).sum(over)
    return total.map(ge.SqrtOp) if power == 2 else total.map(ge.PowOp, 1 / power)


@lowers("LpNormalization")
def unit_length(node: Node, x: Value) -> Value:
    length = norm(widened(x), node.choice("p", 1, 2), [node["axis"]])
    return length.eq(0).select(0, widened(x) / length).cast(x.dtype)


@lowers("LRN")
def local_response(node: Node, x: Value) -> Value:
    wide, size, (*at, tap) = widened(x), node["size"], axes(x.rank + 1)
    at[1] += tap - (size - 1) // 2
    near = wide.window([*x.shape, size], at)
    energy: Value = (near * near).sum(-1).reshape(x.shape) * (node["alpha"] / size) + node["bias"]
    return (wide / energy.map(ge.PowOp, node["beta"])).cast(x.dtype)
