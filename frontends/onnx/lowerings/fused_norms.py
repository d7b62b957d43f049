"""ONNX Runtime's normalisations, and the sums that it fuses into them."""

from collections.abc import Sequence
from functools import reduce
from operator import add

from transroad.dialects import ge
from transroad.dialects.ge import compositions
from transroad.dialects.ge.builder import Value
from transroad.dialects.ge.compositions import take, widened
from transroad.frontends.lowering import lowers
from transroad.frontends.onnx.lowerings.fused import with_bias
from transroad.frontends.onnx.lowerings.heads import shape_of
from transroad.frontends.onnx.lowerings.node import Node, axis_of
from transroad.frontends.onnx.lowerings.norms import normalize_groups
from transroad.frontends.onnx.lowerings.quantized import QuantizedTensor, dequantize
from transroad.frontends.onnx.tensors import element_type
from transroad.support.dtypes import DType
from transroad.support.errors import Error

Input = Value | None


def _inverse_rms(node: Node, x: Value, over: Sequence[int]) -> Value:
    square = (x * x).sum(over) / compositions.count(x, over)
    return (square + float(node["epsilon"])).map(ge.RsqrtOp)


def _affine(node: Node, x: Value, weight: Value, bias: Input) -> Value:
    return with_bias(node, x * widened(node.fitted(weight, x.shape[-1:])), bias)


def _skipped(node: Node, x: Value, skip: Value, bias: Input) -> Value:
    return with_bias(node, widened(x) + widened(node.fitted(skip, x.shape, may_repeat=True)), bias)


@lowers("SimplifiedLayerNormalization")
def rms_norm(node: Node, x: Value, weight: Value) -> list[Value]:
    wide = widened(x)
    scale = _inverse_rms(node, wide, range(axis_of(node["axis"], x.rank), x.rank))
    y = compositions.affine(wide * scale, node.fitted(weight, x.shape, may_repeat=True), None)
    return [y.named("rms_norm").cast(weight.dtype), scale.cast(element_type(node["stash_type"]))]


@lowers("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    node: Node, x: Value, skip: Value, weight: Value, bias: Input = None
) -> list[Value]:
    total = _skipped(node, x, skip, bias)
    scale = _inverse_rms(node, total, [-1])
    y = _affine(node, total * scale, weight, None).named("rms_norm")
    center = node.builder.full(scale.shape, 0, DType.float32)
    return [y.cast(x.dtype), center, scale.cast(DType.float32), total.cast(x.dtype)]


@lowers("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    node: Node, x: Value, skip: Value, weight: Value, shift: Input = None, bias: Input = None
) -> list[Value]:
    total = _skipped(node, x, skip, bias)
    normal, *statistics = compositions.normalize(total, [-1], node["epsilon"])
    y = _affine(node, normal, weight, shift).named("layer_norm")
    return [y.cast(x.dtype), *(z.cast(DType.float32) for z in statistics), total.cast(x.dtype)]


def _rows(
    node: Node,
    ids: Value,
    segment_ids: Input,
    position_ids: Input,
    words: Value,
    positions: Value,
    segments: Input,
) -> list[Value]:
    """What the tokens look up in each table."""
    batch, length = shape_of(ids, "input_ids", 2)
    shape = batch, length, shape_of(words, "word_embedding", 2)[1]
    rows = [take(words, 0, ids)]
    if position_ids is not None:
        rows.append(take(positions, 0, position_ids))
    elif node.sizes.holds(positions.shape[0] - length):
        rows.append(positions.narrow(0, 0, length))
    else:
        raise Error(f"it has {positions.shape[0]} positions for {node.sizes.hint(length)} tokens")
    if segments is not None and segment_ids is not None:
        rows.append(take(segments, 0, node.fitted(segment_ids, ids.shape)))
    elif segments is not None or segment_ids is not None:
        raise Error("it needs both segment_ids and segment_embedding, or neither")
    return [node.fitted(x, shape, may_repeat=True) for x in rows]


def _embedded(
    node: Node, rows: Sequence[Value], weight: Value, shift: Value, mask: Input
) -> list[Value]:
    """The norm of the rows' sum, how many tokens the mask shows, and that sum."""
    total = reduce(add, map(widened, rows))
    y = _affine(node, compositions.normalize(total, [-1], node["epsilon"])[0], weight, shift)
    batch, length, _ = total.shape
    if mask is None:
        lengths = node.builder.full([batch], 0, DType.int32)
    else:
        lengths = node.fitted(mask, [batch, length]).eq(1).cast(DType.int32).sum(1).reshape([batch])
    return [y.named("layer_norm").cast(weight.dtype), lengths, total.cast(weight.dtype)]


@lowers("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(
    node: Node,
    ids: Value,
    segment_ids: Input,
    words: Value,
    positions: Value,
    segments: Input,
    weight: Value,
    shift: Value,
    mask: Input = None,
    position_ids: Input = None,
) -> list[Value]:
    rows = _rows(node, ids, segment_ids, position_ids, words, positions, segments)
    return _embedded(node, rows, weight, shift, mask)


@lowers("com.microsoft.QEmbedLayerNormalization")
def quantized_embed_layer_norm(
    node: Node,
    ids: Value,
    segment_ids: Input,
    words: Value,
    positions: Value,
    segments: Input,
    weight: Value,
    shift: Value,
    mask: Input,
    *settings: Input,
) -> list[Value]:
    """`settings` are a scale for each of the five tensors of codes, and then a zero point."""

    def floats(codes: Value, number: int) -> Value:
        scale, zero = settings[number::5]
        if scale is None or zero is None or (scale.spec.numel, zero.spec.numel) != (1, 1):
            raise Error("each of its tensors of codes takes one scale and one zero point")
        return dequantize(QuantizedTensor.of_bytes(node, codes, scale, zero), scale.dtype)

    rows = _rows(node, ids, segment_ids, None, words, positions, segments)
    rows = [floats(codes, number) for number, codes in enumerate(rows)]
    return _embedded(node, rows, floats(weight, 3), floats(shift, 4), mask)


@lowers("com.microsoft.GroupNorm")
def group_norm(node: Node, x: Value, weight: Value, bias: Value) -> Value:
    shape_of(x, "input", 4)
    is_last = node.choice("channels_last", 0, 1)
    image = x.transpose([0, 3, 1, 2]) if is_last else x
    y = normalize_groups(node, image, node["groups"], weight, bias)
    y = y * compositions.sigmoid(y) if node.choice("activation", 0, 1) else y
    return (y.transpose([0, 2, 3, 1]) if is_last else y).cast(x.dtype)
