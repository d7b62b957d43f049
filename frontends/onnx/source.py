"""An ONNX model as the source of a Session's graph."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from onnx import ModelProto
from torch import Tensor
from xdsl.ir import BlockArgument

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.frontends.dispatcher import Dispatcher
from transroad.frontends.named import NamedInputs
from transroad.frontends.onnx.boundary import CarryingTrace, as_argument
from transroad.frontends.onnx.model import Input, Model, read_proto
from transroad.frontends.onnx.tracer import NeedsInputs, Tracer
from transroad.frontends.source import Declaration, Expected, Source, Trace, small_subsets
from transroad.support.errors import Error, InputError
from transroad.support.index import Size, evaluate, var, variables
from transroad.support.layout import TensorSpec

DEFAULT_HINTS = 2, 64
"""For a first dimension and a later one, where no call has given their sizes."""


def open_model(
    source: ModelProto | Path, place: torch.device
) -> tuple["OnnxSource", list[Declaration]]:
    if isinstance(source, Path):
        proto = read_proto(source)
        model = Model(proto, source.absolute())
    else:
        proto = source
        model = Model(proto)
    declarations = model.take_weights(proto)
    return OnnxSource(model, place), declarations


class OnnxSource(Source):
    """Its traces are standalone, so those that are saved are the very ones that run."""

    def __init__(self, model: Model, place: torch.device):
        self._model = model
        self._place = place
        self.inputs = tuple(x.name for x in model.inputs)
        self.outputs = tuple(model.outputs)
        self._named = NamedInputs(self.inputs, place, ", ".join(map(str, model.inputs)))
        self._has_formats = any(x.format for x in model.inputs)
        self._dispatcher = Dispatcher()
        shapes: list[Any] = [x.shape for x in model.inputs]
        if all(x is not None and all(isinstance(n, int) for n in x) for x in shapes):
            with suppress(NeedsInputs):
                self.only_trace = self._dispatcher.add(self._trace(shapes))

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Trace, Sequence[Tensor]]:
        tensors = self._named.bind(args, kwargs)
        if self._has_formats:
            tensors = [*map(self._argument, self._model.inputs, tensors)]
        key = tuple([(x.dtype, x.shape) if isinstance(x, Tensor) else None for x in tensors])
        return self._dispatcher.cached(key) or self._dispatch(key, tensors), tensors

    def _argument(self, declared: Input, given: Tensor) -> Tensor:
        if declared.format is None:
            return given
        self._checked_shape(declared, given, declared.format.torch_name)
        return as_argument(declared.name, given, declared.format)

    def _dispatch(self, key: Hashable, tensors: Sequence[Tensor]) -> Trace:
        pairs = zip(self._model.inputs, tensors, strict=True)
        shapes = [self._checked_shape(x, given, x.dtype.name) for x, given in pairs]
        return self._dispatcher.dispatch(key, None, tensors, lambda: self._trace(shapes, tensors))

    def _checked_shape(self, declared: Input, given: object, wanted: str) -> Sequence[int]:
        found = type(given).__name__
        if isinstance(given, Tensor) and given.layout == torch.strided and not given.is_nested:
            dtype = str(given.dtype).removeprefix("torch.")
            if dtype == wanted and declared.allows(given.shape):
                return list(given.shape)
            found = f"{dtype}{list(given.shape)}"
        hint = f"the inputs are {self._named.description}"
        raise InputError(f"input {declared.name!r} cannot be {found}", hint=hint)

    def _trace(
        self, shapes: Sequence[Sequence[int]], tensors: Sequence[Tensor] | None = None
    ) -> Trace:
        return Tracer(self._model, shapes, tensors).trace(self._place)

    def expected(self) -> Expected:
        """An unnamed dimension goes by its input and axis."""
        specs = {}
        size_hints: dict[str, int] = {}
        for x in self._model.inputs:
            shape: list[Size] = []
            for axis, size in enumerate(x.shape or ()):
                if isinstance(size, int):
                    shape.append(size)
                else:
                    name = size or f"{x.name}_{axis}"
                    size_hints.setdefault(name, DEFAULT_HINTS[axis > 0])
                    shape.append(var(name))
            specs[x.name] = TensorSpec(x.dtype, tuple(shape))
        return Expected(specs, size_hints)

    def standalone_traces(self) -> list[Trace]:
        """It first traces dimensions of 1 and an empty cache, which guards often exclude."""
        traces = self._dispatcher.traces
        with self._dispatcher.lock:
            self._trace_unless_any()
            general = next((x for x in traces if not x.convention.fixed), None)
            if general is not None:
                specs = general.input_specs
                size_hints = ge.size_hints(general.module)
                for ones in small_subsets(list(size_hints)):
                    self._trace_unless_served(specs, size_hints | dict.fromkeys(ones, 1))
                for length in _cache_lengths(general):
                    self._trace_unless_served(specs, size_hints | {length: 0})
            if self._has_formats or any(isinstance(x, CarryingTrace) for x in traces):
                message = "a file has no dtype for some of its inputs or outputs"
                hint = "cast wide unsigned integers, float8 and types under 8 bits in the model"
                raise Error(message, hint=hint)
            return list(traces)

    def general_trace(self) -> Trace | None:
        with self._dispatcher.lock:
            self._trace_unless_any()
            return next(iter(self._dispatcher.traces), None)

    def _trace_unless_any(self) -> None:
        if not self._dispatcher.traces:
            expected = self.expected()
            self._trace_unless_served(list(expected.specs.values()), expected.size_hints)

    def _trace_unless_served(self, specs: Sequence[TensorSpec], sizes: Mapping[str, int]) -> None:
        shapes = [[evaluate(n, sizes) for n in spec.shape] for spec in specs]
        tensors = [torch.empty(shape, device="meta") for shape in shapes]
        if self._dispatcher.find(None, tensors) is None:
            with suppress(NeedsInputs, Error):
                self._dispatcher.add(self._trace(shapes))


def _cache_lengths(trace: Trace) -> list[str]:
    """The symbols of the axes along which something is appended to an input."""
    lengths = [
        spec_of(op.parts[0]).shape[op.axis]
        for op in trace.module.walk()
        if isinstance(op, ge.ConcatOp) and isinstance(op.parts[0], BlockArgument)
    ]
    return sorted(variables(*lengths))
