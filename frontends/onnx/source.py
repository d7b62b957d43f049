"""An ONNX model as the source of a Session's graph."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Any

import torch
from onnx import ModelProto
from torch import Tensor
from xdsl.ir import BlockArgument

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.frontends.named import NamedSource, Outputs
from transroad.frontends.onnx.model import Input, Model, read_proto
from transroad.frontends.onnx.tracer import NeedsInputs, Trace, Tracer
from transroad.frontends.source import (
    Declaration,
    Expected,
    Function,
    Leaf,
    Portable,
    Traced,
    small_subsets,
)
from transroad.support.errors import Error, InputError
from transroad.support.index import Expr, Shape, Size, evaluate, var, variables
from transroad.support.layout import TensorSpec

TRACES_KEPT = 64
SHAPES_KEPT = 4096
GUESSES = 2, 64
"""For a first dimension and a later one, where no call has given their sizes."""


def open_model(
    source: ModelProto | Path, place: torch.device
) -> tuple["OnnxSource", list[Declaration]]:
    proto, path = (
        (read_proto(source), source.absolute()) if isinstance(source, Path) else (source, None)
    )
    model = Model(proto, path)
    declarations = model.take_weights(proto)
    return OnnxSource(model, place), declarations


class OnnxSource(NamedSource):
    """A trace serves all sizes for which the questions that it asked have the same answers."""

    def __init__(self, model: Model, place: torch.device):
        self._model, self.place = model, place
        self.inputs, self.outputs = tuple(x.name for x in model.inputs), tuple(model.outputs)
        self._traces: deque[tuple[Trace, Traced]] = deque()
        self._seen: dict[object, Traced] = {}
        self._lock = Lock()
        shapes: list[Any] = [x.shape for x in model.inputs]
        if all(x is not None and all(isinstance(n, int) for n in x) for x in shapes):
            with suppress(NeedsInputs):
                self.only_trace = self._trace(shapes, None)[1]

    def _describe_inputs(self) -> str:
        return ", ".join(map(str, self._model.inputs))

    def expected(self) -> Expected:
        """An unnamed dimension goes by its input and axis."""
        specs, size_hints = {}, dict[str, int]()
        for x in self._model.inputs:
            shape: list[Size] = []
            for axis, size in enumerate(x.shape or ()):
                if not isinstance(size, int):
                    size_hints.setdefault(size := size or f"{x.name}_{axis}", GUESSES[axis > 0])
                shape.append(size if isinstance(size, int) else var(size))
            specs[x.name] = TensorSpec(x.dtype, tuple(shape))
        return Expected(specs, size_hints)

    def portable(self) -> list[Portable]:
        """Also for dimensions of 1 and for an empty cache, where the traces do not hold."""
        with self._lock:
            if not self._traces:
                expected = self.expected()
                self._trace_unless_served(
                    [x.shape for x in expected.specs.values()], expected.size_hints
                )
            for trace in [trace for trace, _ in self._traces if not trace.fixed][:1]:
                size_hints = ge.size_hints(trace.module)
                for ones in small_subsets([*size_hints]):
                    self._trace_unless_served(trace.shapes, size_hints | dict.fromkeys(ones, 1))
                for length in _cache_lengths(trace):
                    self._trace_unless_served(trace.shapes, size_hints | {length: 0})
            call = [Leaf(name, name) for name in self.inputs]
            return [
                Portable(
                    x.module,
                    call,
                    self.outputs,
                    x.constants,
                    {self.inputs[i]: value for i, value in x.fixed.items()},
                )
                for x, _ in self._traces
            ]

    def _trace_unless_served(self, shapes: Sequence[Shape], sizes: Mapping[str, int]) -> None:
        numbers = [[evaluate(n, sizes) for n in shape] for shape in shapes]
        tensors = [torch.empty(shape, device="meta") for shape in numbers]
        if not any(not x.fixed and _serves(x, tensors) for x, _ in self._traces):
            with suppress(NeedsInputs, Error):
                self._trace(numbers, None)

    def bind(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Traced, Sequence[Tensor]]:
        tensors = self.arguments(args, kwargs)
        key = tuple([(x.dtype, x.shape) if isinstance(x, Tensor) else None for x in tensors])
        return self._seen.get(key) or self._find(key, tensors), tensors

    def _find(self, key: object, tensors: Sequence[Tensor]) -> Traced:
        shapes = [*map(self._checked_shape, self._model.inputs, tensors)]
        with self._lock:
            found = next((x for x in self._traces if _serves(x[0], tensors)), None)
            trace, traced = found or self._trace(shapes, tensors)
            if len(self._seen) >= SHAPES_KEPT:
                self._seen.clear()
            if not trace.fixed:
                self._seen[key] = traced
            return traced

    def _checked_shape(self, declared: Input, given: object) -> Sequence[int]:
        found = type(given).__name__
        if isinstance(given, Tensor) and given.layout == torch.strided and not given.is_nested:
            dtype, shape = str(given.dtype).removeprefix("torch."), [*given.shape]
            wanted = shape if declared.shape is None else declared.shape
            pairs = zip(wanted, shape, strict=False)
            fits = len(wanted) == len(shape) and all(a == b for a, b in pairs if isinstance(a, int))
            if fits and dtype == declared.dtype.name:
                return shape
            found = f"{dtype}{shape}"
        hint = f"the inputs are {self._describe_inputs()}"
        raise InputError(f"input {declared.name!r} cannot be {found}", hint=hint)

    def _trace(
        self, shapes: Sequence[Sequence[int]], tensors: Sequence[Tensor] | None
    ) -> tuple[Trace, Traced]:
        trace = Tracer(self._model, shapes, tensors).trace()
        with torch.inference_mode(False):
            constants = [x.to(self.place) for x in trace.constants]
        traced = Traced(trace.module, partial(_link, constants, self.outputs), ())
        self._traces.append((trace, traced))
        if len(self._traces) > TRACES_KEPT:
            self._traces.popleft()
            self._seen.clear()
        return trace, traced


def _cache_lengths(trace: Trace) -> list[str]:
    """The symbols of the axes along which something is appended to an input."""
    joins = (op for op in trace.module.walk() if isinstance(op, ge.ConcatOp))
    firsts = ((op.parts[0], op.axis) for op in joins if isinstance(op.parts[0], BlockArgument))
    return sorted(variables(*(spec_of(x).shape[axis] for x, axis in firsts)))


def _serves(trace: Trace, tensors: Sequence[Tensor]) -> bool:
    sizes: dict[str, int] = {}
    for shape, tensor in zip(trace.shapes, tensors, strict=True):
        if len(shape) != tensor.ndim:
            return False
        for size, given in zip(shape, tensor.shape, strict=True):
            if given != (
                sizes.setdefault(str(size), given or 1) if isinstance(size, Expr) else size
            ):
                return False
    return all(evaluate(guard, sizes) >= 0 for guard in trace.guards) and all(
        torch.equal(value, tensors[position].to(value.device))
        for position, value in trace.fixed.items()
    )


def _link(
    constants: Sequence[Tensor], names: Sequence[str], functions: Mapping[str, Function], _: object
) -> Callable[[Sequence[Tensor]], Outputs]:
    function = functions["main"]
    return lambda tensors: Outputs(function([*tensors, *constants], {}), names)
