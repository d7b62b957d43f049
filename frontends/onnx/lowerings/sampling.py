"""Random numbers. They follow `torch.manual_seed`, or a node's own `seed` on every call."""

import struct
from collections.abc import Sequence

from transroad.dialects import ge
from transroad.dialects.ge import compositions
from transroad.dialects.ge.builder import Value
from transroad.frontends.lowering import lowers
from transroad.frontends.onnx.lowerings.creation import extents
from transroad.frontends.onnx.lowerings.node import Node
from transroad.frontends.onnx.tensors import element_type
from transroad.frontends.randomness import between
from transroad.support.dtypes import DType
from transroad.support.index import Size


def _seed(node: Node) -> int | None:
    return None if node["seed"] is None else struct.unpack("q", struct.pack("d", node["seed"]))[0]


def _form(node: Node, like: Value | None) -> tuple[Sequence[Size], DType]:
    if like is None:
        return extents(node, node["shape"]), element_type(node["dtype"])
    return like.shape, element_type(node["dtype"]) if node["dtype"] else like.dtype


@lowers("RandomUniform", "RandomUniformLike")
def uniform(node: Node, like: Value | None = None) -> Value:
    shape, dtype = _form(node, like)
    return between(node.tracer.draws.uniform(shape, _seed(node)), node["low"], node["high"], dtype)


@lowers("RandomNormal", "RandomNormalLike")
def normal(node: Node, like: Value | None = None) -> Value:
    shape, dtype = _form(node, like)
    standard = node.tracer.draws.normal(shape, _seed(node)).cast(dtype.arithmetic)
    return (standard * float(node["scale"]) + float(node["mean"])).cast(dtype)


@lowers("Bernoulli")
def bernoulli(node: Node, chance: Value) -> Value:
    """Its function's body compares the other way round."""
    shape, dtype = _form(node, chance)
    unit = node.tracer.draws.uniform(shape, _seed(node)).cast(chance.dtype.arithmetic)
    return (unit < compositions.widened(chance)).cast(dtype)


@lowers("Multinomial")
def multinomial(node: Node, logits: Value) -> Value:
    """Each sample counts the classes whose running sum lies at or below a uniform number."""
    (batch, classes), samples = logits.shape, node["sample_size"]
    wide = logits.cast(DType.float64)
    sums = compositions.scan((wide - wide.max(1)).map(ge.ExpOp), ge.SumOp, 1)
    unit = node.tracer.draws.uniform([batch, samples], _seed(node)).cast(DType.float64)
    drawn = unit * sums.narrow(1, classes - 1, 1)
    is_below = sums.reshape([batch, 1, classes]) <= drawn.reshape([batch, samples, 1])
    counts = is_below.cast(DType.int64).sum(2).reshape([batch, samples])
    return counts.cast(element_type(node["dtype"]))
