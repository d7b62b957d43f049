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

from transroad.frontends.named import NamedSource, Outputs
from transroad.frontends.onnx.model import Input, Model, read_proto
from transroad.frontends.onnx.tracer import NeedsInputs, Trace, Tracer
from transroad.frontends.source import Declaration, Function, Traced
from transroad.support.errors import InputError
from transroad.support.index import Expr, evaluate

TRACES_KEPT = 64
SHAPES_KEPT = 4096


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

    def describe_inputs(self) -> str:
        return ", ".join(map(str, self._model.inputs))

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
        hint = f"the inputs are {self.describe_inputs()}"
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
    return all(evaluate(margin, sizes) >= 0 for margin in trace.margins) and all(
        torch.equal(value, tensors[position].to(value.device))
        for position, value in trace.fixed.items()
    )


def _link(
    constants: Sequence[Tensor], names: Sequence[str], functions: Mapping[str, Function], _: object
) -> Callable[[Sequence[Tensor]], Outputs]:
    function = functions["main"]
    return lambda tensors: Outputs(function([*tensors, *constants], {}), names)
