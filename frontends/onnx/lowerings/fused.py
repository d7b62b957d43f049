"""ONNX Runtime's activations, and its products that have one fused in."""

from collections.abc import Mapping, Sequence
from inspect import signature

from transroad.dialects import ge
from transroad.dialects.ge import compositions
from transroad.dialects.ge.builder import Value
from transroad.dialects.ge.compositions import widened
from transroad.dialects.ge.formulas import Formula
from transroad.frontends.lowering import lowers
from transroad.frontends.onnx.lowerings import contractions, windows
from transroad.frontends.onnx.lowerings.node import Node
from transroad.frontends.onnx.lowerings.pointwise import softplus
from transroad.support.errors import Error

Input = Value | None


def _clip(x: Value, least: float, most: float) -> Value:
    return x.map(ge.MaximumOp, least).map(ge.MinimumOp, most)


def _elu(x: Value, alpha: float) -> Value:
    return (x < 0).select(x.map(ge.Expm1Op) * alpha, x)


_ACTIVATIONS: Mapping[str, Formula] = {
    "Clip": _clip,
    "Elu": _elu,
    "HardSigmoid": lambda x, alpha, beta: _clip(x * alpha + beta, 0, 1),
    "HardSwish": lambda x: x * _clip(x / 6 + 0.5, 0, 1),
    "LeakyRelu": lambda x, alpha: (x < 0).select(x * alpha, x),
    "Relu": compositions.relu,
    "Selu": lambda x, alpha, gamma: _elu(x, alpha) * gamma,
    "Sigmoid": compositions.sigmoid,
    "Softplus": softplus,
    "Softsign": lambda x: x / (1 + abs(x)),
    "Tanh": lambda x: x.map(ge.TanhOp),
    "ThresholdedRelu": lambda x, alpha: (x > alpha).select(x, 0),
}


def _activated(node: Node, x: Value, settings: Sequence[float]) -> Value:
    if (name := node.choice("activation", None, *_ACTIVATIONS)) is None:
        return x
    count = len(signature(_ACTIVATIONS[name]).parameters) - 1
    if len(settings) != count:
        raise Error(f"activation={name!r} takes {count} parameters, not {len(settings)}")
    return _ACTIVATIONS[name](widened(x), *settings)


def with_bias(node: Node, x: Value, bias: Input) -> Value:
    """Unrounded. The bias lies along the last axis."""
    return widened(x) if bias is None else widened(x) + widened(node.fitted(bias, x.shape[-1:]))


@lowers("com.microsoft.Gelu", "com.microsoft.BiasGelu")
def gelu(node: Node, x: Value, bias: Input = None) -> Value:
    return compositions.gelu(with_bias(node, x, bias)).cast(x.dtype)


@lowers("com.microsoft.FastGelu")
def fast_gelu(node: Node, x: Value, bias: Input = None) -> Value:
    return compositions.gelu(with_bias(node, x, bias), approximate=True).cast(x.dtype)


@lowers("com.microsoft.QuickGelu")
def quick_gelu(node: Node, x: Value) -> Value:
    wide = widened(x)
    return (wide * compositions.sigmoid(wide * node["alpha"])).cast(x.dtype)


@lowers("com.microsoft.BiasSplitGelu")
def split_gelu(node: Node, x: Value, bias: Value) -> Value:
    half, is_odd = divmod(node.sizes.constant(x.shape[-1]), 2)
    if is_odd:
        raise Error(f"it cannot halve {x.shape[-1]} features")
    both = with_bias(node, x, bias)
    return (both.narrow(-1, 0, half) * compositions.gelu(both.narrow(-1, half, half))).cast(x.dtype)


@lowers("com.microsoft.BiasAdd")
def bias_add(node: Node, x: Value, bias: Value, skip: Value) -> Value:
    return (with_bias(node, x, bias) + widened(node.fitted(skip, x.shape))).cast(x.dtype)


def _operand(node: Node, x: Value, side: str) -> Value:
    """With `transBatch`, the first axis is the matrices' rows, and the batch comes after it."""
    if node[f"transBatch{side}"]:
        if x.rank < 3:
            raise Error(f"transBatch{side} needs at least 3 axes")
        x = x.transpose([*range(1, x.rank - 1), 0, -1])
    return x.T if node[f"trans{side}"] and x.rank > 1 else x


@lowers("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(node: Node, x: Value, y: Value) -> Value:
    result = contractions.multiplied(node, _operand(node, x, "A"), _operand(node, y, "B"))
    return (result * float(node["alpha"])).cast(x.dtype)


@lowers("com.microsoft.GemmFastGelu")
def matmul_gelu(node: Node, x: Value, w: Value, bias: Input = None) -> Value:
    result = with_bias(node, contractions.multiplied(node, x, w), bias)
    return compositions.gelu(result, approximate=True).cast(x.dtype)


@lowers("com.microsoft.FusedGemm")
def fused_gemm(node: Node, x: Value, y: Value, bias: Input = None) -> Value:
    given = (node[f"activation_{name}"] for name in ("alpha", "beta", "gamma"))
    result = contractions.gemm.function(node, x, y, bias)
    return _activated(node, result, [n for n in given if n is not None]).cast(x.dtype)


@lowers("com.microsoft.FusedConv")
def fused_convolution(
    node: Node, x: Value, w: Value, bias: Input = None, skip: Input = None
) -> Value:
    result = windows.biased(node, windows.convolved(node, x, w), bias)
    if skip is not None:
        result += node.fitted(skip, result.shape).cast(result.dtype)
    return _activated(node, result, node["activation_params"] or []).cast(x.dtype)
