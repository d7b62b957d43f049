"""The schemas of ONNX Runtime's own operators, which the `onnx` package does not know.

To add one, declare it here, and give it a lowering under its name with the domain before it.
A few are in ONNX's own domain, and go by their names alone.
"""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import onnx
from onnx import AttributeProto, NodeProto

from transroad.support.errors import Error

DOMAIN = "com.microsoft"
IMPLIED_OPSETS: Mapping[str, int] = MappingProxyType({DOMAIN: 1})
"""ONNX Runtime needs no import of its domain, and its optimiser does not always write one."""

OpSchema: Any = onnx.defs.OpSchema
"""Its stubs lack its constructors."""
_OPTION = OpSchema.FormalParameterOption
_MARKS = {"?": _OPTION.Optional, "!": _OPTION.Optional, "*": _OPTION.Variadic}
_REFUSED = "refused"
_TYPES = {int: "INT", float: "FLOAT", str: "STRING", list[int]: "INTS", list[str]: "STRINGS"}
_TYPES[list[float]] = "FLOATS"


def _schema(
    name: str, inputs: str, outputs: str = "y", domain: str = DOMAIN, **attributes: Any
) -> Any:
    """A `?` marks what may be left out, a `!` what must be, and a `*` what may be repeated.

    An attribute is given by its default, by its type if it is required, or by its type in a list.
    """
    return OpSchema(
        name,
        domain,
        1,
        inputs=_parameters(inputs),
        outputs=_parameters(outputs),
        attributes=[_attribute(*pair) for pair in attributes.items()],
    )


def _parameters(names: str) -> list[Any]:
    # The lowerings check element types, so the one given here is never read.
    return [
        OpSchema.FormalParameter(
            x.rstrip("?!*"),
            "tensor(float)",
            _REFUSED if x[-1] == "!" else "",
            param_option=_MARKS.get(x[-1], _OPTION.Single),
        )
        for x in names.split()
    ]


def _attribute(name: str, given: Any) -> Any:
    if isinstance(given, int | float | str):
        return OpSchema.Attribute(name, onnx.helper.make_attribute(name, given))
    is_optional = isinstance(given, list)
    type = getattr(OpSchema.AttrType, _TYPES[given[0] if is_optional else given])
    return OpSchema.Attribute(name, type, required=not is_optional)


_UNARY = "x x_scale x_zero_point? y_scale y_zero_point?"
_BINARY = "a a_scale a_zero_point? b b_scale b_zero_point? y_scale y_zero_point?"
_SUMMED = "y mean? inv_std_var? input_skip_bias_sum?"
_HEADS: Mapping[str, Any] = {
    "mask_filter_value": -10000.0,
    "num_heads": int,
    "scale": 0.0,
    "unidirectional": 0,
}
_NORM: Mapping[str, Any] = {"axis": -1, "epsilon": 1e-5, "stash_type": 1}
_SCHEMAS = [
    _schema("QuantizeLinear", "x y_scale y_zero_point?", axis=1),
    _schema("DequantizeLinear", "x x_scale x_zero_point?", axis=1),
    _schema("DynamicQuantizeMatMul", "a b b_scale b_zero_point? bias?"),
    _schema("MatMulIntegerToFloat", "a b a_scale b_scale a_zero_point? b_zero_point? bias?"),
    _schema(
        "DynamicQuantizeLSTM",
        "x w r b? sequence_lens? initial_h? initial_c? p? "
        "w_scale w_zero_point r_scale r_zero_point",
        "y? y_h? y_c?",
        activation_alpha=[list[float]],
        activation_beta=[list[float]],
        activations=[list[str]],
        clip=[float],
        direction="forward",
        hidden_size=[int],
        input_forget=0,
    ),
    _schema(
        "QGemm",
        "a a_scale a_zero_point b b_scale b_zero_point c? y_scale? y_zero_point?",
        alpha=1.0,
        transA=0,
        transB=0,
    ),
    _schema("QLinearAdd", _BINARY),
    _schema("QLinearMul", _BINARY),
    _schema("QLinearWhere", f"condition {_BINARY}"),
    _schema("QLinearConcat", "y_scale y_zero_point inputs*", axis=int),
    _schema("QLinearSigmoid", _UNARY),
    _schema("QLinearLeakyRelu", _UNARY, alpha=0.01),
    _schema("QLinearSoftmax", _UNARY, axis=-1, opset=int),
    _schema("QLinearGlobalAveragePool", _UNARY, channels_last=0),
    _schema(
        "QLinearAveragePool",
        _UNARY,
        auto_pad="NOTSET",
        ceil_mode=0,
        channels_last=0,
        count_include_pad=0,
        kernel_shape=list[int],
        pads=[list[int]],
        strides=[list[int]],
    ),
    _schema(
        "MatMulNBits",
        "a b scales zero_points? g_idx? bias?",
        K=int,
        N=int,
        accuracy_level=0,
        bits=4,
        block_size=int,
        weight_prepacked=0,
    ),
    _schema(
        "GatherBlockQuantized",
        "data indices scales zero_points?",
        bits=4,
        block_size=128,
        gather_axis=0,
        quantize_axis=1,
    ),
    _schema(
        "Attention",
        "input weights bias? mask_index? past? attention_bias? past_sequence_length!",
        "y present?",
        do_rotary=0,
        past_present_share_buffer=0,
        qkv_hidden_sizes=[list[int]],
        rotary_embedding_dim=0,
        **_HEADS,
    ),
    _schema(
        "QAttention",
        "input weight bias input_scale weight_scale mask_index? "
        "input_zero_point? weight_zero_point? past?",
        "y present?",
        do_rotary=0,
        past_present_share_buffer=0,
        **_HEADS,
    ),
    _schema(
        "MultiHeadAttention",
        "query key? value? bias? key_padding_mask? attention_bias? past_key? past_value? "
        "past_sequence_length! cache_indirection!",
        "y present_key? present_value? qk!",
        **_HEADS,
    ),
    _schema(
        "GroupQueryAttention",
        "query key? value? past_key? past_value? seqlens_k total_sequence_length "
        "cos_cache? sin_cache? position_ids? attention_bias? head_sink? "
        "k_scale! v_scale! q_norm_weight! k_norm_weight! query_seqlens?",
        "y present_key? present_value? output_qk!",
        causal=1,
        do_rotary=0,
        k_norm_epsilon=[float],
        k_quant_type="NONE",
        kv_cache_bit_width=0,
        kv_num_heads=int,
        local_window_size=-1,
        num_heads=int,
        q_norm_epsilon=[float],
        qk_norm_epsilon=1e-6,
        qk_output=0,
        rotary_interleaved=0,
        scale=0.0,
        sliding_window_cache=0,
        smooth_softmax=-1,
        softcap=0.0,
        v_quant_type="NONE",
    ),
    _schema(
        "RotaryEmbedding",
        "input position_ids cos_cache sin_cache",
        interleaved=0,
        is_packed_batching=0,
        num_heads=0,
        rotary_embedding_dim=0,
        scale=1.0,
    ),
    _schema("SkipLayerNormalization", "input skip gamma beta? bias?", _SUMMED, epsilon=1e-12),
    _schema("SkipSimplifiedLayerNormalization", "input skip gamma bias?", _SUMMED, epsilon=1e-12),
    _schema(
        "EmbedLayerNormalization",
        "input_ids segment_ids? word_embedding position_embedding segment_embedding? gamma beta "
        "mask? position_ids?",
        "y mask_index? embedding_sum?",
        epsilon=1e-12,
        mask_index_type=[int],  # only shape inference reads it
    ),
    _schema(
        "QEmbedLayerNormalization",
        "input_ids segment_ids? word_embedding position_embedding segment_embedding? gamma beta "
        "mask? word_scale position_scale segment_scale? gamma_scale beta_scale word_zero_point "
        "position_zero_point segment_zero_point? gamma_zero_point beta_zero_point",
        "y mask_index",
        epsilon=1e-12,
    ),
    _schema("GroupNorm", "x gamma beta", activation=int, channels_last=1, epsilon=1e-5, groups=int),
    _schema("Gelu", "x"),
    _schema("BiasGelu", "x bias"),
    _schema("FastGelu", "x bias?"),
    _schema("QuickGelu", "x", alpha=1.702),
    _schema("BiasSplitGelu", "x bias"),
    _schema("BiasAdd", "x bias skip"),
    _schema("BiasSoftmax", "data bias", axis=1, is_inner_broadcast=int),
    _schema("GemmFastGelu", "x w bias?"),
    _schema("TransposeMatMul", "a b", alpha=1.0, transA=0, transB=0),
    _schema("FusedMatMul", "a b", alpha=1.0, transA=0, transB=0, transBatchA=0, transBatchB=0),
    _schema(
        "FusedGemm",
        "a b c?",
        activation=[str],
        activation_alpha=[float],
        activation_beta=[float],
        activation_gamma=[float],
        alpha=1.0,
        beta=1.0,
        transA=0,
        transB=0,
    ),
    _schema(
        "FusedConv",
        "x w b? z?",
        activation=[str],
        activation_params=[list[float]],
        auto_pad="NOTSET",
        dilations=[list[int]],
        group=1,
        kernel_shape=[list[int]],
        pads=[list[int]],
        strides=[list[int]],
    ),
]
SCHEMAS: Mapping[str, Any] = MappingProxyType({x.name: x for x in _SCHEMAS})
_RMS_NORM = _schema("SimplifiedLayerNormalization", "x scale", "y inv_std_var?", "", **_NORM)
_LAYER_NORM = _schema("LayerNormalization", "x scale b?", "y mean? inv_std_dev?", "", **_NORM)


def schema_of(domain: str, name: str, opset: int) -> Any:
    """None if the operator is not ONNX Runtime's. Refuses one that is, but has no lowering."""
    if domain == f"{DOMAIN}.nchwc":
        raise Error("it is laid out for one CPU; save the model at ORT_ENABLE_EXTENDED")
    if domain == DOMAIN:
        if name not in SCHEMAS:
            raise Error("it has no lowering")
        return SCHEMAS[name]
    if not domain and name == _RMS_NORM.name:
        return _RMS_NORM
    return _LAYER_NORM if not domain and name == _LAYER_NORM.name and opset < 17 else None


def declares(schema: Any) -> bool:
    return schema.domain == DOMAIN or schema is _RMS_NORM or schema is _LAYER_NORM


def check_node(node: NodeProto, schema: Any) -> None:
    """ONNX's checker would need the schema registered, which the whole process would see."""
    _check_names("input", [*node.input], schema.inputs, schema.max_input)
    _check_names("output", [*node.output], schema.outputs, schema.max_output)
    given = {x.name: x.type for x in node.attribute}
    if unknown := given.keys() - schema.attributes.keys():
        raise Error(f"it has the unknown attribute {min(unknown)!r}")
    for name, declared in schema.attributes.items():
        if name not in given and declared.required:
            raise Error(f"it lacks the attribute {name!r}")
        if name in given and given[name] != getattr(AttributeProto, declared.type.name):
            raise Error(f"its attribute {name!r} must be of type {declared.type.name}")


def _check_names(kind: str, names: list[str], declared: list[Any], most: int) -> None:
    if len(names) > most:
        raise Error(f"it has {len(names)} {kind}s, and may have {most}")
    for position, parameter in enumerate(declared):
        is_given = any(names[position : position + 1])
        if is_given and parameter.description == _REFUSED:
            raise Error(f"its {kind} {parameter.name!r} is not supported")
        if not is_given and parameter.option != _OPTION.Optional:
            raise Error(f"it lacks its {kind} {parameter.name!r}")
