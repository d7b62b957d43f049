"""Finds the initializers that quantized operators take as codes, biases or zero points."""

from collections.abc import Sequence
from typing import NamedTuple

from onnx import NodeProto

from transroad.frontends.onnx import operators
from transroad.frontends.onnx.lowerings.qdq import MOVES


class QuantizedInputs(NamedTuple):
    """Names of tensors, of any element type."""

    codes: set[str]
    zero_points: set[str]


_INDICES = frozenset({"indices", "g_idx", "sequence_lens"})


def quantized_inputs(nodes: Sequence[NodeProto], opsets: operators.Opsets) -> QuantizedInputs:
    """An operator is a quantized one if it may take a zero point."""
    found = QuantizedInputs(set(), set())
    for node in reversed(nodes):
        parameters = [x.name for x in operators.schema_of(node, opsets).inputs]
        if any("zero_point" in x for x in parameters):
            for position, name in enumerate(node.input):
                parameter = parameters[min(position, len(parameters) - 1)]
                if parameter not in _INDICES:
                    (found.zero_points if "zero_point" in parameter else found.codes).add(name)
        elif node.op_type in MOVES:
            for names in found:
                if not names.isdisjoint(node.output):
                    names.add(node.input[0])
    return found
