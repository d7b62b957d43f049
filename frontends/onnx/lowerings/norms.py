"""Normalisations."""

from collections.abc import Sequence
from functools import partial

from transroad.dialects import ge
from transroad.dialects.ge import compositions, formulas
from transroad.dialects.ge.builder import Value
from transroad.dialects.ge.compositions import reshaped, widened
from transroad.frontends.lowering import lowers
from transroad.frontends.onnx.lowerings.node import Node, along_axis, axis_of
from transroad.frontends.onnx.tensors import element_type
from transroad.support.errors import Error
from transroad.support.index import axes


@lowers("LayerNormalization")
def layer_norm(node: Node, x: Value, weight: Value, bias: Value | None = None) -> list[Value]:
    over = range(axis_of(node["axis"], x.rank), x.rank)
    normal, center, scale = compositions.normalize(widened(x), over, node["epsilon"])
    fit = partial(node.fitted, shape=x.shape, may_repeat=True)
    bias = None if bias is None else fit(bias)
    y = compositions.affine(normal, fit(weight), bias).named("layer_norm")
    stash = element_type(node["stash_type"])
    # ONNX Runtime's, from before opset 17, may have a weight of another dtype than `x`.
    return [y.cast(weight.dtype), center.cast(stash), scale.cast(stash)]


@lowers("InstanceNormalization")
def instance_norm(node: Node, x: Value, weight: Value, bias: Value) -> Value:
    if (image := _before_grouping(x)) is not None:
        normal = compositions.normalize_groups(widened(image), x.shape[1], node["epsilon"])[0]
        normal = reshaped(normal, x.shape)
    else:
        normal = compositions.normalize(widened(x), range(2, x.rank), node["epsilon"])[0]
    scale, shift = (along_axis(node, each, normal, 1) for each in (weight, bias))
    return (normal * scale + shift).named("instance_norm").cast(x.dtype)


def _before_grouping(x: Value) -> Value | None:
    """Exporters write a group norm as an instance norm of a reshaped image."""
    if not isinstance(op := x.ssa.owner, ge.ReshapeOp) or x.rank != 3 or x.shape[1] == 0:
        return None
    image = x.builder.wrap(op.source)
    is_grouped = (
        image.rank > 2 and image.shape[0] == x.shape[0] and image.shape[1] % x.shape[1] == 0
    )
    return image if is_grouped else None


# ONNX's functions for these two may subtract the squared mean from the mean square, which cancels.


def normalize_groups(node: Node, x: Value, groups: int, weight: Value, bias: Value) -> Value:
    """Unrounded."""
    channels = x.shape[1]
    if groups < 1 or node.sizes.constant(channels) % groups:
        raise Error(f"{channels} channels do not make {groups} groups")
    normal = compositions.normalize_groups(widened(x), groups, node["epsilon"])[0]
    scale, shift = (along_axis(node, each, normal, 1) for each in (weight, bias))
    return (normal * scale + shift).named("group_norm")


@lowers("GroupNormalization")
def group_norm(node: Node, x: Value, weight: Value, bias: Value) -> Value:
    return normalize_groups(node, x, node["num_groups"], weight, bias).cast(x.dtype)


@lowers("MeanVarianceNormalization")
def standardize(node: Node, x: Value) -> Value:
    epsilon = 1e-9 if node["epsilon"] is None else node["epsilon"]
    centered, _, variance = compositions.moments(x, node.axes(x.rank) or range(x.rank))
    return (centered / (variance.map(ge.SqrtOp) + epsilon)).cast(x.dtype)


@lowers("BatchNormalization")
def batch_norm(node: Node, x: Value, *statistics: Value) -> list[Value]:
    wide = widened(x)
    kept = []
    weight, bias, center, variance = (
        along_axis(node, each, wide, min(1, x.rank - 1)) for each in statistics
    )
    if node["training_mode"]:
        over = [0, *range(2, x.rank)]
        momentum = node["momentum"]
        centered, now, spread = compositions.moments(wide, over)
        for old, new, like in zip((center, variance), (now, spread), statistics[2:], strict=True):
            kept.append(
                (old * momentum + new * (1 - momentum)).reshape(like.shape).cast(like.dtype)
            )
        variance = spread
    else:
        centered = wide - center
    scale = weight * (variance + node["epsilon"]).map(ge.RsqrtOp)
    return [(centered * scale + bias).named("batch_norm").cast(x.dtype), *kept]


def norm(x: Value, power: int, over: Sequence[int]) -> Value:
    total = formulas.whole_power(abs(x), max(power, 1)).sum(over)
    return total.map(ge.SqrtOp) if power == 2 else total.map(ge.PowOp, 1 / power)


@lowers("LpNormalization")
def unit_length(node: Node, x: Value) -> Value:
    length = norm(widened(x), node.choice("p", 1, 2), [node["axis"]])
    return length.eq(0).select(0, widened(x) / length).cast(x.dtype)


@lowers("LRN")
def local_response(node: Node, x: Value) -> Value:
    wide = widened(x)
    size = node["size"]
    *at, tap = axes(x.rank + 1)
    at[1] += tap - (size - 1) // 2
    near = wide.window([*x.shape, size], at)
    energy: Value = (near * near).sum(-1).reshape(x.shape) * (node["alpha"] / size) + node["bias"]
    return (wide / energy.map(ge.PowOp, node["beta"])).cast(x.dtype)
