"""What a lowering knows of its node."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import onnx
from numpy.typing import NDArray

from transroad.dialects.ge.builder import Builder, Value
from transroad.dialects.ge.folding import Known
from transroad.support.errors import Error
from transroad.support.index import Size
from transroad.support.shape_env import Sizes


class LoweringContext(Protocol):
    sizes: Sizes
    known: Known

    @property
    def builder(self) -> Builder: ...

    def constant(self, array: NDArray[Any]) -> Value: ...

    def stored(self, tensor: onnx.TensorProto) -> Value: ...


class Node:
    def __init__(
        self,
        proto: onnx.NodeProto,
        schema: onnx.defs.OpSchema,
        tracer: LoweringContext,
        run: Callable[[onnx.GraphProto, Sequence[Any]], list[Any]],
    ):
        """`run` lowers a subgraph on some inputs."""
        self.proto, self.tracer, self.run = proto, tracer, run
        self.builder, self.sizes, self.version = tracer.builder, tracer.sizes, schema.since_version
        defaults = {name: x.default_value for name, x in schema.attributes.items()}
        self._attributes = defaults | {x.name: x for x in proto.attribute}

    def __getitem__(self, name: str) -> Any:
        """An attribute, or its default. None if it has neither in this opset."""
        attribute = self._attributes.get(name)
        if attribute is None or not attribute.type:
            return None
        value = onnx.helper.get_attribute_value(attribute)
        if attribute.type == attribute.STRINGS:
            return [x.decode() for x in value]
        return value.decode() if isinstance(value, bytes) else value

    def choice(self, name: str, *supported: Any) -> Any:
        if self[name] not in supported:
            raise Error(f"{name}={self[name]!r} is not supported")
        return self[name]

    def gives(self, position: int) -> bool:
        """Whether that result is asked for."""
        return any(self.proto.output[position : position + 1])

    def elements(self, x: Value | None) -> list[Any]:
        """Numbers and sizes. An input that they depend on is specialised on its value."""
        return [] if x is None else self.tracer.known.elements(x.ssa)

    def number(self, x: Value) -> Any:
        (number,) = self.elements(x)
        return number

    def listed(self, name: str, x: Value | None) -> list[Size]:
        """What older opsets have as an attribute, and newer ones as an input."""
        return self[name] or self.elements(x)

    def axes(self, rank: int, x: Value | None = None) -> list[int]:
        """Counted from the start."""
        found = [axis_of(self.sizes.constant(axis), rank) for axis in self.listed("axes", x)]
        if len(set(found)) < len(found):
            raise Error(f"its axes {found} repeat")
        return found


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Error(f"there is no axis {axis} among {rank}")
    return axis % rank


def along_axis(node: Node, x: Value, like: Value, axis: int) -> Value:
    """A vector or a number, ready to be broadcast along one axis of `like`."""
    after = [1] * (like.rank - 1 - like.axis(axis))
    column = x.reshape([x.spec.numel, *after] if x.spec.numel != 1 else [])
    return node.sizes.fitted(column, like.shape, may_repeat=True).cast(like.dtype)
