"""What an operator means in an opset: its schema, and its lowering or the body of its function."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx
from onnx import FunctionProto, NodeProto, OperatorSetIdProto

from transroad.frontends.onnx import microsoft
from transroad.frontends.onnx.lowerings import LOWERINGS
from transroad.frontends.onnx.lowerings.carried import Typed, carrier_of, type_of
from transroad.frontends.onnx.tensors import code_of
from transroad.support.errors import Error

OLDEST_OPSET = 11
OLDEST_CONVERTED = 7
"""A model from this opset on is converted to `OLDEST_OPSET`."""
_SUCCESSORS = {"Upsample": "Resize", "Scatter": "ScatterElements"}
"""What the converter makes of the operators that are deprecated by then."""
NODES_SHOWN = 3
"""How many nodes an error names for each of its reasons."""

Schema = Any
"""An `OpSchema`, whose stubs lack all that has to do with functions."""
Opsets = Mapping[str, int]
Refusal = tuple[NodeProto, str]


def opsets_of(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {**microsoft.IMPLIED_OPSETS, **{_domain(x.domain): x.version for x in imports}}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def name_of(node: NodeProto) -> str:
    return node.name or next(iter(node.output), "")


def operator_of(node: NodeProto) -> str:
    domain = _domain(node.domain)
    return f"{domain}.{node.op_type}" if domain else node.op_type


def schema_of(node: NodeProto, opsets: Opsets) -> Schema:
    """Refuses an operator that cannot be imported."""
    domain = _domain(node.domain)
    if (opset := opsets.get(domain)) is None:
        raise Error("the model imports no opset of its domain")
    if not 0 < opset < 1 << 31:
        raise Error(f"there is no opset {opset}")
    if not domain and opset > (newest := onnx.defs.onnx_opset_version()):
        raise Error(f"the installed onnx package knows opsets up to {newest}")
    if (declared := microsoft.schema_of(domain, node.op_type, opset)) is not None:
        return declared
    try:
        schema: Schema = onnx.defs.get_schema(node.op_type, opset, domain)
    except (onnx.defs.SchemaError, TypeError):
        raise Error("ONNX does not define it") from None
    is_old = not domain and opset < OLDEST_CONVERTED
    if is_old and onnx.defs.get_schema(node.op_type, OLDEST_OPSET).since_version > opset:
        raise Error(f"it changed before opset {OLDEST_OPSET}; use onnx.version_converter")
    if node.op_type == "Scan" and schema.since_version == 8:
        raise Error("it has a batch axis, which the version converter would drop")
    if not domain and node.op_type in _SUCCESSORS and not schema.deprecated:
        return schema
    is_function = schema.has_function or schema.has_context_dependent_function
    if not is_function and operator_of(node) not in LOWERINGS:
        raise Error("it has no lowering")
    return schema


def check(model: str, nodes: Sequence[NodeProto], opsets: Opsets) -> None:
    context = onnx.checker.C.CheckerContext()
    refusals = []
    context.ir_version = onnx.IR_VERSION
    context.opset_imports = {"": 0}
    for node in nodes:
        try:
            schema = schema_of(node, opsets)
            context.opset_imports = {node.domain: opsets[schema.domain]}
            if microsoft.declares(schema):
                microsoft.check_node(node, schema)
            # The checker knows neither a subgraph's outer names nor the folder of external data.
            elif not any(x.HasField("g") or x.HasField("t") for x in node.attribute):
                onnx.checker.check_node(node, context)
        except Error as error:
            refusals.append((node, error.message))
        except (onnx.checker.ValidationError, ValueError) as error:
            refusals.append((node, str(error).split("\n")[0]))
    if refusals:
        raise refusal(model, refusals, opsets)


def refusal(model: str, refusals: Sequence[Refusal], opsets: Opsets) -> Error:
    """One error for all of them."""
    groups: dict[tuple[str, str], list[str]] = {}
    for node, reason in refusals:
        operator = f"{operator_of(node)} (opset {opsets.get(_domain(node.domain))})"
        groups.setdefault((operator, reason), []).append(repr(name_of(node)))
    lines = []
    for (operator, reason), names in groups.items():
        rest = f" and {len(names) - NODES_SHOWN} more" if len(names) > NODES_SHOWN else ""
        lines.append(f"\n  {operator} at node {', '.join(names[:NODES_SHOWN])}{rest}: {reason}")
    hint = "check the inputs' shapes, or export the model without these; see docs/onnx.md"
    return Error(f"cannot compile {model}:{''.join(lines)}", hint=hint)


def body_of(
    node: NodeProto, schema: Schema, opset: int, inputs: Sequence[Typed | None]
) -> FunctionProto:
    """With the node's attributes put in."""
    is_plain = schema.has_function
    versions = schema.function_opset_versions
    versions = versions or schema.context_dependent_function_opset_versions
    version = max((x for x in versions if x <= opset), default=min(versions))
    if is_plain:
        text = schema.get_function_with_opset_version(version)
    else:
        types = [_type_of(x).SerializeToString() for x in inputs]
        text = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), types
        )
    if not (function := FunctionProto.FromString(text)).node:
        raise Error("ONNX gives its function no body for these inputs")
    values = {
        name: x.default_value for name, x in schema.attributes.items() if x.default_value.type
    }
    _bind(function.node, values | {x.name: x for x in node.attribute})
    return function


def _type_of(x: Typed | None) -> onnx.TypeProto:
    if x is None:
        return onnx.TypeProto()
    shape = [n if isinstance(n, int) else str(n) for n in carrier_of(x).shape]
    return onnx.helper.make_tensor_type_proto(code_of(type_of(x)), shape)


def _bind(nodes: Iterable[NodeProto], values: Mapping[str, onnx.AttributeProto]) -> None:
    for node in nodes:
        for attribute in list(node.attribute):
            if attribute.HasField("g"):
                _bind(attribute.g.node, values)
            elif attribute.ref_attr_name in values:
                name = attribute.name
                attribute.CopyFrom(values[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                node.attribute.remove(attribute)
