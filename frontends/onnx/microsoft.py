"""The schemas of ONNX Runtime's own operators, which the `onnx` package does not know.

To add one, declare it here, and give it a lowering under its name with the domain before it.
"""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import onnx
from onnx import AttributeProto, NodeProto

from transroad.support.errors import Error

DOMAIN = "com.microsoft"

OpSchema: Any = onnx.defs.OpSchema
"""Its stubs lack its constructors."""
_OPTION = OpSchema.FormalParameterOption
_MARKS = {"?": _OPTION.Optional, "*": _OPTION.Variadic}
_TYPES = {int: "INT", float: "FLOAT", str: "STRING", list[int]: "INTS", list[str]: "STRINGS"}
_TYPES[list[float]] = "FLOATS"


def _schema(name: str, inputs: str, outputs: str = "y", **attributes: Any) -> Any:
    """A `?` marks what may be left out, and a `*` what may be repeated.

    An attribute is given by its default, by its type if it is required, or by its type in a list.
    """
    return OpSchema(
        name,
        DOMAIN,
        1,
        inputs=_parameters(inputs),
        outputs=_parameters(outputs),
        attributes=[_attribute(*pair) for pair in attributes.items()],
    )


def _parameters(names: str) -> list[Any]:
    # The lowerings check element types, so the one given here is never read.
    return [
        OpSchema.FormalParameter(
            x.rstrip("?*"), "tensor(float)", param_option=_MARKS.get(x[-1], _OPTION.Single)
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
]
SCHEMAS: Mapping[str, Any] = MappingProxyType({x.name: x for x in _SCHEMAS})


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
        if parameter.option != _OPTION.Optional and not any(names[position : position + 1]):
            raise Error(f"it lacks its {kind} {parameter.name!r}")
