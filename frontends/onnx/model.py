"""An ONNX model, read and checked: its inputs, its weights and its nodes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto

from transroad.frontends.named import label_of, tensor_of
from transroad.frontends.onnx import operators
from transroad.frontends.onnx.formats import Format
from transroad.frontends.onnx.ordering import nodes_in, sort_nodes
from transroad.frontends.onnx.quantized_weights import quantized_inputs
from transroad.frontends.onnx.tensors import Packing, any_type, read_tensor
from transroad.frontends.onnx.upgrading import needs_upgrade, upgrade
from transroad.frontends.source import Declaration
from transroad.support import limits
from transroad.support.dtypes import DType, as_dtype
from transroad.support.errors import Error
from transroad.support.utils.files import read_bytes

_DECIDING = {
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Slice", "Split", "TopK"), (1, 2, 3, 4)),
    "Resize": (2, 3),
    "Range": (0, 1, 2),
    "OneHot": (1,),
    "Pad": (1, 3),
    "ConstantOfShape": (0,),
    "If": (0,),
    "Loop": (0, 1),
    "Dropout": (2,),
    "MelWeightMatrix": (3, 4),
}
"""The operands that decide a shape or a branch, and that may be computed from floats."""
_READS_NO_ELEMENT = {"Shape": 0, "Size": 0, "CastLike": 1, "EyeLike": 0}
_LAYERS = frozenset({"MatMul", "Gemm", "Conv", "ConvTranspose", "LSTM", "GRU", "RNN"})
"""With the norms, the operators whose operands are weights, even if a size is predicted by them."""
MOST_DECIDING = 64
"""A larger initializer is data, whatever depends on it."""


@dataclass(frozen=True)
class Input:
    name: str
    dtype: DType
    shape: tuple[int | str | None, ...] | None
    """A dimension may be named or unknown, and so may the rank."""
    format: Format | None = None
    """If it has one, `dtype` is what that is passed as."""

    def allows(self, shape: Sequence[int]) -> bool:
        if self.shape is None:
            return True
        if len(shape) != len(self.shape):
            return False
        return all(a == b for a, b in zip(self.shape, shape, strict=True) if isinstance(a, int))

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else ["?" if x is None else x for x in self.shape]
        return f"{self.name}: {self.format or self.dtype}[{', '.join(map(str, sizes))}]"


class Model:
    """It keeps nothing of the proto that it is given, and no weights."""

    def __init__(self, proto: ModelProto, path: Path | None = None):
        self.path = path
        self.label = label_of(path.name) if path else "the model"
        if not proto.HasField("graph") or not proto.graph.output:
            raise Error(f"{self.label} has no graph with outputs", hint="is it an ONNX file?")
        for name in _public_names(proto):
            if isinstance(name, bytes):  # protobuf's way with a string that it cannot decode
                message = f"{self.label} has the name {name!r}, which is not UTF-8"
                raise Error(message, hint="copy it again, or export it again")
        self.opsets = operators.opsets_of(proto.opset_import)
        self.graph = _without_weights(proto)
        sort_nodes(self.graph)
        operators.check(self.label, [*nodes_in(self.graph)], self.opsets)
        if needs_upgrade(self.opsets):
            upgrade(self.label, self.graph, proto.graph.initializer, self.opsets)
            self.opsets[""] = operators.OLDEST_OPSET
        if proto.graph.sparse_initializer:
            raise Error(f"{self.label} has sparse initializers", hint="store them as dense ones")
        stored = {x.name for x in proto.graph.initializer}
        self.inputs = [_input(x) for x in self.graph.input if x.name not in stored]
        self.outputs = [_dense(x).name for x in self.graph.output]
        self.constants: dict[str, NDArray[Any]] = {}
        self.variables: dict[str, tuple[DType, tuple[int, ...]]] = {}
        self.packings: dict[str, Packing] = {}
        """For the constants and variables that are the bits of a tensor in a `Format`."""

    def take_weights(self, proto: ModelProto) -> list[Declaration]:
        """Every initializer of floats or of codes that decides no shape is a variable."""
        deciding = _deciding(self.graph)
        codes, zero_points = quantized_inputs([*nodes_in(self.graph)], self.opsets)
        declarations = []
        for initializer in proto.graph.initializer:
            name = initializer.name
            if packing := Packing.of(initializer):
                self.packings[name] = packing
            array = (packing.read if packing else read_tensor)(initializer, self.path)
            dtype = as_dtype(array.dtype.name)
            is_weight = dtype.is_float or (name in codes and dtype is not DType.bool)
            if name in zero_points and not is_weight:
                # Products are faster where signed codes are known to have no offset.
                is_signed = packing.format.is_signed if packing else dtype.is_signed
                is_weight = bool(array.any()) or not is_signed
            if not is_weight or (name in deciding and array.size <= MOST_DECIDING):
                self.constants[name] = array
            else:
                tensor = tensor_of(array, name)
                self.variables[name] = dtype, array.shape
                declarations.append(Declaration(name, tensor.dtype, array.shape, tensor))
        return declarations


def read_proto(path: Path) -> ModelProto:
    try:
        return ModelProto.FromString(read_bytes(path, limits.ONNX_BYTES))
    except DecodeError:
        hint = "check that it was copied or downloaded whole"
        raise Error(f"{path} is not an ONNX model", hint=hint) from None


def _public_names(proto: ModelProto) -> Iterator[str | bytes]:
    """The names that users see, or that are looked up."""
    graph = proto.graph
    yield from (x.domain for x in proto.opset_import)
    for value in (*graph.input, *graph.output):
        yield value.name
        yield from (x.dim_param for x in value.type.tensor_type.shape.dim)
    for tensor in graph.initializer:
        yield tensor.name
        yield from (text for x in tensor.external_data for text in (x.key, x.value))
    for node in nodes_in(graph):
        yield from (node.domain, node.op_type)


def _without_weights(proto: ModelProto) -> GraphProto:
    """A copy, with the model's own functions expanded."""
    old = proto.graph
    stubs = [onnx.TensorProto(name=x.name) for x in old.initializer]
    graph = GraphProto(node=old.node, input=old.input, output=old.output, initializer=stubs)
    if proto.functions:
        fields: dict[str, Any] = {"opset_import": proto.opset_import, "functions": proto.functions}
        try:
            model = ModelProto(graph=graph, ir_version=proto.ir_version, **fields)
            graph = onnx.inliner.inline_local_functions(model).graph
        except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
            raise Error(f"cannot expand the model's functions: {error}") from None
    graph.ClearField("initializer")
    return graph


def _dense(value: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    if (kind := value.type.WhichOneof("value")) not in (None, "tensor_type"):
        message = f"{value.name!r} is of {kind.replace('_', ' ')}"
        raise Error(message, hint="a graph takes and gives dense tensors")
    return value


def _input(value: onnx.ValueInfoProto) -> Input:
    type = _dense(value).type.tensor_type
    shape = tuple(
        x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else x.dim_param or None
        for x in type.shape.dim
    )
    try:
        element = any_type(type.elem_type)
    except Error as error:
        raise Error(error.message, where=f"input {value.name!r}", hint=error.hint) from None
    dtype, format = (element.passed_as, element) if isinstance(element, Format) else (element, None)
    return Input(value.name, dtype, shape if type.HasField("shape") else None, format)


def _deciding(graph: GraphProto) -> set[str]:
    """The tensors whose elements a shape or a branch depends on, by way of no layer."""
    names: set[str] = set()
    for node in reversed([*nodes_in(graph)]):
        is_layer = node.op_type in _LAYERS or node.op_type.endswith("Normalization")
        is_deciding = not is_layer and not names.isdisjoint(node.output)
        for position, name in enumerate(node.input):
            is_read = is_deciding and _READS_NO_ELEMENT.get(node.op_type) != position
            if name and (is_read or position in _DECIDING.get(node.op_type, ())):
                names.add(name)
        if is_deciding:
            names.update(output.name for x in node.attribute for output in x.g.output)
    return names
