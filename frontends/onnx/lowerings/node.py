"""What a lowering knows of its node."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import zip_longest
from typing import Any, Protocol

import onnx
from numpy.typing import NDArray

from transroad.dialects.ge.builder import Builder, Value
from transroad.frontends.onnx.data_sizes import BindingFolder, DataShapeEnv
from transroad.frontends.onnx.lowerings.carried import Typed
from transroad.frontends.randomness import Draws
from transroad.support.errors import Error
from transroad.support.index import Size, variables


class LoweringContext(Protocol):
    sizes: DataShapeEnv
    folder: BindingFolder
    draws: Draws

    @property
    def builder(self) -> Builder: ...

    def attempt(self) -> AbstractContextManager[None]: ...

    def constant(self, array: NDArray[Any]) -> Value: ...

    def stored(self, tensor: onnx.TensorProto) -> Typed: ...

    def known(self, x: Value) -> NDArray[Any] | None: ...


class Node:
    def __init__(
        self,
        proto: onnx.NodeProto,
        schema: onnx.defs.OpSchema,
        tracer: LoweringContext,
        run: Callable[[onnx.GraphProto, Sequence[Any]], list[Any]],
    ):
        """`run` lowers a subgraph on some inputs."""
        self.proto = proto
        self.version = schema.since_version
        self.tracer = tracer
        self.builder = tracer.builder
        self.sizes = tracer.sizes
        self.run = run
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
        """Numbers and sizes. An input that they depend on is specialised on, and data is bound."""
        return [] if x is None else self.tracer.folder.elements(x.ssa)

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

    def fitted(self, x: Value, shape: Sequence[Size], may_repeat: bool = False) -> Value:
        """`x`, which must have this shape or broadcast to it, with the same size expressions."""
        hint = self.sizes.hint

        def misfit() -> Error:
            found = list(map(hint, x.shape))
            wanted = list(map(hint, shape))
            return Error(f"a tensor of shape {found} does not fit {wanted}")

        if x.rank > len(shape) or (x.rank < len(shape) and not may_repeat):
            raise misfit()
        for axis in range(-x.rank, 0):
            ours, theirs = x.shape[axis], shape[axis]
            is_one = hint(ours) == 1 and not self.sizes.depends_on_data(ours)
            is_repeated = ours == 1 or (is_one and hint(theirs) != 1)
            if may_repeat and is_repeated:
                theirs = 1
            if ours != theirs:
                if self.sizes.depends_on_data(ours - theirs):
                    self.sizes.require(ours - theirs, theirs - ours)
                elif not self.sizes.equal(ours, theirs):
                    raise misfit()
                x = x.narrow(axis, 0, theirs)
        return x

    def common_shape(self, *shapes: Sequence[Size]) -> list[Size]:
        """What they broadcast to."""

        def preference(size: Size) -> tuple[bool, bool, bool, int]:
            is_data = self.sizes.depends_on_data(size)
            is_one = self.sizes.hint(size) == 1 and not is_data
            return size == 1, is_one, is_data, len(variables(size))

        columns = zip_longest(*map(reversed, shapes), fillvalue=1)
        return [min(sizes, key=preference) for sizes in columns][::-1]

    def broadcastable(self, *values: Value) -> list[Value]:
        """The values, each fitted to the shape that they broadcast to."""
        shape = self.common_shape(*(x.shape for x in values))
        return [self.fitted(x, shape, may_repeat=True) for x in values]


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Error(f"there is no axis {axis} among {rank}")
    return axis % rank


def along_axis(node: Node, x: Value, like: Value, axis: int) -> Value:
    """A vector or a number, ready to be broadcast along one axis of `like`."""
    after = [1] * (like.rank - 1 - like.axis(axis))
    column = x.reshape([x.spec.numel, *after] if x.spec.numel != 1 else [])
    return node.fitted(column, like.shape, may_repeat=True).cast(like.dtype)
