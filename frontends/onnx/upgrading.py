"""Brings a graph of an old opset to the oldest that is lowered, with ONNX's version converter."""

from collections.abc import Iterable

import onnx
import onnx.version_converter
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from transroad.frontends.onnx.operators import OLDEST_CONVERTED, OLDEST_OPSET, Opsets, refusal
from transroad.frontends.onnx.ordering import nodes_in
from transroad.support.errors import Error

_OLD_RESIZE = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
"""What `Resize` did before it had these attributes. Not every converter writes them."""
_BOOL_MASKS = 10
"""Before this opset, `Dropout` gave a mask of floats, which the converter overlooks."""


def needs_upgrade(opsets: Opsets) -> bool:
    return OLDEST_CONVERTED <= opsets.get("", OLDEST_OPSET) < OLDEST_OPSET


def upgrade(label: str, graph: GraphProto, weights: Iterable[TensorProto], opsets: Opsets) -> None:
    """Replaces the graph's nodes. The converter sees the types of the weights, but no elements."""
    if opsets[""] < _BOOL_MASKS:
        _check_masks(label, graph, opsets)
    inputs = {x.name: x for x in graph.input}
    inputs |= {x.name: helper.make_tensor_value_info(x.name, x.data_type, x.dims) for x in weights}
    model = ModelProto(
        graph=GraphProto(node=graph.node, input=inputs.values(), output=graph.output),
        ir_version=onnx.IR_VERSION,
        opset_import=[helper.make_opsetid(*x) for x in opsets.items()],
    )
    try:
        converted = onnx.version_converter.convert_version(model, OLDEST_OPSET).graph
    except (
        RuntimeError,
        ValueError,
        LookupError,
        onnx.version_converter.ConvertError,
        onnx.shape_inference.InferenceError,
    ) as error:
        reason = str(error).rpartition(" failed: ")[2].strip()
        message = f"cannot convert {label} from opset {opsets['']} to {OLDEST_OPSET}: {reason}"
        raise Error(message, hint=f"export it again, in opset {OLDEST_OPSET} or later") from None
    graph.ClearField("node")
    graph.node.extend([*map(_constant, converted.initializer), *converted.node])
    for node in nodes_in(graph):
        if node.op_type == "Resize":
            missing = _OLD_RESIZE.keys() - {x.name for x in node.attribute}
            node.attribute.extend(helper.make_attribute(x, _OLD_RESIZE[x]) for x in sorted(missing))


def _check_masks(label: str, graph: GraphProto, opsets: Opsets) -> None:
    nodes = [*nodes_in(graph)]
    graphs = [graph, *(x.g for node in nodes for x in node.attribute)]
    read = {x for node in nodes for x in node.input if x}
    read.update(x.name for each in graphs for x in each.output)
    if found := [x for x in nodes if x.op_type == "Dropout" and read.intersection(x.output[1:])]:
        raise refusal(label, [(x, "its mask is read") for x in found], opsets)


def _constant(tensor: TensorProto) -> NodeProto:
    """What was an attribute must not become a variable."""
    return helper.make_node("Constant", [], [tensor.name], value=tensor)
