"""A generator's traces: one with symbols for each stage, and its variants for decoding."""

from collections.abc import Hashable, Mapping, Sequence
from threading import Lock
from typing import Any, Protocol

import torch
from torch import Tensor

from transroad.dialects import ge
from transroad.dialects.ge.specializing import substitute_symbols
from transroad.dialects.syntax import number
from transroad.frontends.ir import standalone_trace
from transroad.frontends.source import Source, Trace, only_function
from transroad.support.errors import Error
from transroad.support.index import Size, evaluate

Sizes = Mapping[str, int]
"""By the symbols' names: `batch`, the new `tokens`, the `past` ones, and the cache's `capacity`.

An encoder's input has `source1` and so on for its other axes, and `mask` for its mask's. Its result
has `memory` tokens of some `width`.
"""

ENCODE, PROJECT, DECODE = "states", "cross_keys0", "logits"
"""The stages, each by the name of its first result. `PROJECT` fills the cross-attention's cache."""

FIRST_CALL = {"batch": 1, "tokens": 2, "past": 0, "capacity": 16}
TYPICAL_PROMPT = {"batch": 1, "tokens": 128, "past": 64, "capacity": 256}
TYPICAL_DECODING = TYPICAL_PROMPT | {"batch": 8}


class Retracer(Protocol):
    has_encoder: bool

    @property
    def reads_python_tensors(self) -> bool:
        """Whether a trace reads any that is no variable, and so may be written unseen."""

    def trace(self, stage: str, sizes: Sizes) -> Trace:
        """A standalone trace that `serves` these sizes."""

    def is_stale(self) -> bool:
        """Whether Python's state has changed since it last traced."""


class GeneratorSource(Source):
    inputs = ("input_ids", "attention_mask")
    outputs = ("sequences",)

    def __init__(
        self, traces: Sequence[Trace], place: torch.device, tracer: Retracer | None = None
    ):
        """With no `tracer`, these standalone traces are all that it will have."""
        self._traces = [_StageTrace(trace, place) for trace in traces]
        self._place = place
        self._tracer = tracer
        self._lock = Lock()
        self._epoch = 0

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Trace, Sequence[Tensor]]:
        hint = "use its generate(); for logits, add the same model with add_graph"
        raise Error("a generator cannot be called", hint=hint)

    def follow(self) -> None:
        with self._lock:
            if self._tracer and self._tracer.is_stale():
                self._traces = []
                self._epoch += 1

    def context(self) -> Hashable:
        """Equal for as long as its traces compute the same from the same variables."""
        return object() if self._tracer and self._tracer.reads_python_tensors else self._epoch

    def find(self, stage: str, sizes: Sizes) -> Trace:
        with self._lock:
            return self._general(stage, sizes).variant(sizes)

    def _general(self, stage: str, sizes: Sizes) -> "_StageTrace":
        for general in self._traces:
            if general.stage == stage and general.conditions.hold(sizes):
                return general
        if self._tracer is None:
            message = f"the saved generator has no trace for the sizes {dict(sizes)}"
            raise Error(message, hint="generate with such sizes before saving")
        self._traces.append(_StageTrace(self._tracer.trace(stage, sizes), self._place))
        return self._traces[-1]

    def standalone_traces(self) -> list[Trace]:
        self.follow()
        with self._lock:
            if self._tracer and not self._tracer.has_encoder:
                for past in (0, 2):
                    self._general(DECODE, FIRST_CALL | {"past": past})
            return [general.trace for general in self._traces]


class Conditions:
    """What a trace's IR asks of its symbols."""

    def __init__(self, trace: Trace):
        self._limits = {name: op.limits for name, op in ge.symbols(trace.module).items()}
        ops = only_function(trace.module).body.ops
        self._guards = [x for op in ops if isinstance(op, ge.RequireOp) for x in op.guards.data]

    def hold(self, sizes: Sizes) -> bool:
        for name, (least, most) in self._limits.items():
            size = sizes.get(name, -1)
            if size < least or (most is not None and size > most):
                return False
        return all(evaluate(guard, sizes) >= 0 for guard in self._guards)


class _StageTrace:
    """A trace as it is saved. What is built is a copy, for a prompt or for decoding."""

    def __init__(self, trace: Trace, place: torch.device):
        self.trace = trace
        self.stage = next(iter(trace.convention.outputs), None)
        self.conditions = Conditions(trace)
        self._place = place
        self._variants: dict[tuple[str, ...], Trace] = {}

    def variant(self, sizes: Sizes) -> Trace:
        ones: tuple[str, ...] = ()
        if sizes.get("tokens") == 1:
            ones = ("tokens", "batch") if sizes["batch"] == 1 else ("tokens",)
        if ones not in self._variants:
            self._variants[ones] = self._specialised(ones)
        return self._variants[ones]

    def _specialised(self, ones: Sequence[str]) -> Trace:
        module = self.trace.module.clone()
        constants: dict[str, Size] = dict.fromkeys(ones, 1)
        typical = TYPICAL_DECODING if ones else TYPICAL_PROMPT
        for name, symbol in ge.symbols(module).items():
            least, most = symbol.limits
            if least == most:
                constants[name] = least
            elif name in typical:
                hint = max(least, min(typical[name], most or typical[name]))
                symbol.typical = number(hint)  # type: ignore[assignment]
        substitute_symbols(module, constants)
        return standalone_trace(module, self.trace.convention, self._place)
