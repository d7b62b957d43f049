"""Traces each stage once, with a symbol for every size."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.rewriter import InsertPoint, Rewriter

from transroad.dialects import ge
from transroad.dialects.ge.specializing import substitute_symbols
from transroad.dialects.syntax import number
from transroad.frontends.ir import standalone_trace
from transroad.frontends.source import CallingConvention, Trace, only_function
from transroad.frontends.torch import internals, tf32
from transroad.frontends.torch.capture.aot import traced_function
from transroad.frontends.torch.generation.adapters import Gates
from transroad.frontends.torch.generation.cache import TracedLayer
from transroad.frontends.torch.generation.calling import Instance, call_layers
from transroad.frontends.torch.generation.repeats import LayerCall, NotRepeated, RepeatedLayers
from transroad.frontends.torch.generation.rope import hold_steady
from transroad.frontends.torch.generation.source import DECODE, Conditions, Sizes
from transroad.frontends.torch.generation.stages import Stages, Tensors
from transroad.frontends.torch.python.originals import Originals
from transroad.frontends.torch.python.state import PythonState
from transroad.frontends.torch.tracing.calling import Captured, arguments_of, as_captured
from transroad.frontends.torch.tracing.context import MoreInputs, TraceContext
from transroad.frontends.torch.tracing.snapshot import own_tensors, snapshot
from transroad.frontends.torch.tracing.standalone import as_standalone
from transroad.support.errors import Error
from transroad.support.index import Size, var
from transroad.support.utils.collector import collector_paused
from transroad.support.utils.interrupts import Deferral

T = TypeVar("T")
Function = Callable[..., Tensors]

_OTHERWISE = "use the model's own generate(), after model.compile(backend='transroad')"


class StageTracer:
    """It traces a snapshot of the model, in evaluation mode."""

    def __init__(self, model: nn.Module, place: torch.device, strict: bool):
        self._module, parts = snapshot(model, place)
        self._originals = Originals(model, own_tensors(model), parts)
        self._place = place
        self._strict = strict
        for module in self._module.modules():
            module.training = False
        hold_steady(self._module)
        self.gates = Gates(self._module)
        self.model = next(x for x in self._module.modules() if isinstance(x, PreTrainedModel))
        """Inside peft's wrapper, if there is one."""
        self._stages = Stages(self.model)
        self.has_encoder = self._stages.has_encoder
        self._repeats: RepeatedLayers | None = None
        if not self.has_encoder:
            with suppress(NotRepeated):
                self._repeats = RepeatedLayers(self._module, self._stages.layers)
        self._states: list[tuple[PythonState, list[Tensor]]] = []
        """For each trace, with the tensors of Python's state that are its constants."""
        self._switches: list[tuple[Callable[[], object], object]] = []

    @property
    def reads_python_tensors(self) -> bool:
        return any(constants for _, constants in self._states)

    def is_stale(self) -> bool:
        if any(read() != held for read, held in self._switches):
            self._switches.clear()
            self._states.clear()
            return True
        for python, constants in self._states:
            pairs = zip(python.guard.lifted, constants, strict=True)
            if python.guard.broken_by(False) or any(x.get() is not held for x, held in pairs):
                self._states.clear()
                return True
        return False

    @collector_paused()
    def trace(self, stage: str, sizes: Sizes) -> Trace:
        # An interrupt in the midst of PyTorch's own code could leave its flags set.
        self._deferral = Deferral(yields_to_a_second=True)
        with internals.TRACING_LOCK:
            trace: Trace = self._deferral.run(self._trace_plainly, stage, sizes)
        if self._strict and trace.fallbacks:
            first = trace.fallbacks[0]
            hint = "without strict=True, it runs through PyTorch"
            raise Error(f"cannot compile {first.operator}", where=first.where, hint=hint)
        return trace

    def _trace_plainly(self, stage: str, sizes: Sizes) -> Trace:
        no_autocast = torch.autocast(self._place.type, enabled=False)
        with torch.inference_mode(False), torch.no_grad(), no_autocast:
            try:
                return self._serving(stage, sizes)
            except Error as error:  # fx may have added its own node to the text
                raise type(error)(error.message, where=error.where, hint=error.hint) from None
            except Exception as error:  # tracing runs the user's code, which may raise anything
                reason = str(error).strip().split("\n\n")[0]
                message = f"cannot trace the model: {type(error).__name__}: {reason}"
                raise Error(message, hint=_OTHERWISE) from error

    def _serving(self, stage: str, sizes: Sizes) -> Trace:
        """The model is causal, and its rows are independent. So a trace for many serves one too."""
        larger = {name: max(size, 2) for name, size in sizes.items()}
        if stage == DECODE:
            if not self._stages.probed:
                self._stages.probed = self._with_or_without_repeats(partial(self._probe, sizes))
            if not self._stages.is_static and not sizes["past"]:
                larger["past"] = 0  # the model may start in a way of its own
            larger["capacity"] = max(sizes["capacity"], larger["past"] + larger["tokens"] + 1)
        trace = self._with_or_without_repeats(partial(self._trace, stage, larger))
        if not Conditions(trace).hold(sizes):
            trace = self._with_or_without_repeats(partial(self._trace, stage, sizes))
        return trace

    def _with_or_without_repeats(self, work: Callable[[], T]) -> T:
        if self._repeats:
            with suppress(Exception), internals.failing_quietly():  # a layer may fail in any way
                return work()
            self._repeats = None
        return work()

    def _probe(self, sizes: Sizes) -> Tensors:
        mode, _ = internals.new_symbols({})
        shape = (1, sizes["memory"], sizes["width"]) if self.has_encoder else (1,)
        inputs = {"like": self._empty(mode, self.model.dtype, *shape)}

        def probe(tracing: TraceContext, fakes: list[Tensor]) -> Tensors:
            with mode, internals.as_a_trace():
                results = tracing.run(fakes, self._stages.probe)
            return dict(tracing.out_spec.unflatten(results[: tracing.out_spec.num_leaves]))

        with self._repeats.replaced(is_probe=True) if self._repeats else nullcontext():
            return self._in_context(mode, inputs, probe)

    def _trace(self, stage: str, sizes: Sizes) -> Trace:
        mode, symbols = internals.new_symbols(sizes)
        inputs = self._stages.inputs(stage, symbols, partial(self._empty, mode))
        if self.gates.names:
            inputs["adapters"] = self._empty(mode, torch.int64, symbols["batch"])
        repeats, function = self._repeats, self._stages.functions[stage]
        with repeats.replaced(is_probe=False) if repeats else nullcontext():
            captured = self._capture(mode, inputs, function)
        layers = self._capture_layers(mode, inputs, repeats) if repeats else {}
        # Not before all are captured, since each may tell more about the symbols.
        trace = self._import(captured)
        if repeats:
            traces = {call: self._import(layer) for call, layer in layers.items()}
            call_layers(trace, [_instance(repeats, traces, number) for number in repeats.calls])
        _name_symbols(trace.module, symbols)
        _write_at_once(trace.module)
        trace = standalone_trace(trace.module, trace.convention, self._place)
        if trace.assigned:
            message = f"the model writes to {next(iter(trace.assigned))!r} as it generates"
            raise Error(message, hint=_OTHERWISE)
        if switches := tf32.switches_of(trace.module, self._place):
            self._switches.append((switches, switches()))
        for each in (captured, *layers.values()):
            self._states.append((each.python, [x.get() for x in each.python.guard.lifted]))
        return trace

    def _capture_layers(
        self, mode: Any, model_inputs: Tensors, repeats: RepeatedLayers
    ) -> dict[LayerCall, Captured]:
        captured = {}
        for call, forms in dict(repeats.calls.values()).items():
            empty = partial(self._empty, mode)
            inputs = {f"operand{i}": empty(dtype, *shape) for i, (dtype, shape) in enumerate(forms)}
            for own, name in _shared_inputs(call.first).items():
                if name in model_inputs:
                    inputs[own] = empty(model_inputs[name].dtype, *model_inputs[name].shape)
            with repeats.unnumbered(call.first):
                captured[call] = self._capture(mode, inputs, partial(self._layer, repeats, call))
        return captured

    def _layer(self, repeats: RepeatedLayers, call: LayerCall, /, **inputs: Tensor) -> Tensors:
        slots = TracedLayer((inputs["keys"], inputs["values"]), *self._stages.extent(inputs))
        return {"hidden": repeats.run(call, [*inputs.values()][: len(call.forms)], slots)}

    def _capture(self, mode: Any, inputs: Tensors, function: Function) -> Captured:
        def gated(adapters: Tensor | None = None, **others: Tensor) -> Tensors:
            with self.gates.set_to(adapters):
                return function(**others)

        def capture(tracing: TraceContext, fakes: list[Tensor]) -> Captured:
            def run(*tensors: Tensor) -> list[Any]:
                with internals.as_a_trace():
                    return tracing.run(tensors, gated)

            gm = traced_function(run, fakes)
            return as_captured(gm, arguments_of(tracing), tracing)

        captured = self._in_context(mode, inputs, capture)
        if written := [slot.name for slot in captured.python.changed]:
            message = f"the model writes to {min(written)!r}, and a generator cannot repeat that"
            raise Error(message, hint=f"remove the hook or code that does, or {_OTHERWISE}")
        return captured

    def _in_context(
        self, mode: Any, inputs: Tensors, work: Callable[[TraceContext, list[Tensor]], T]
    ) -> T:
        call, interrupt = ((), inputs), self._deferral.deliver
        tracing = TraceContext(
            self._module, self._originals, call, [*inputs], self._place, interrupt
        )
        while True:
            state = [self._empty(mode, x.dtype, *x.shape) for x in tracing.state]
            with suppress(MoreInputs):
                return work(tracing, [*state, *tracing.batch])

    def _import(self, captured: Captured) -> Trace:
        convention = CallingConvention.by_name(captured.inputs, captured.outputs)
        return as_standalone(captured, convention, self._place)

    def _empty(self, mode: Any, dtype: torch.dtype, *shape: Any) -> Tensor:
        with mode:
            return torch.empty(shape, dtype=dtype, device=self._place)


def _shared_inputs(layer: int) -> dict[str, str]:
    """What a layer takes beside its arguments, with the model's name for each."""
    shared = {name: name for name in ("input_ids", "attention_mask", "start", "adapters")}
    return shared | {"keys": f"keys{layer}", "values": f"values{layer}"}


def _instance(repeats: RepeatedLayers, traces: Mapping[LayerCall, Trace], layer: int) -> Instance:
    call, _ = repeats.calls[layer]
    if traces[call].convention.constants:
        raise NotRepeated
    prefixes = (f"{repeats.path}.{number}." for number in (call.first, layer))
    return Instance(traces[call], _shared_inputs(layer), *prefixes)


def _write_at_once(module: ModuleOp) -> None:
    """The cache of a call that has failed is forgotten, so its writes need wait for no check."""
    block = only_function(module).body.block
    Rewriter.insert_op(ge.FenceOp.of(), InsertPoint.at_start(block))


def _name_symbols(module: ModuleOp, symbols: Mapping[str, Any]) -> None:
    """They get the stages' names, and may be 1. A size that the model has fixed has no range."""
    declared, new = ge.symbols(module), []
    values: dict[str, Size] = {}
    for name, size in symbols.items():
        expression = str(size)
        if expression.isdigit():
            pinned = number(int(expression))
            new.append(
                ge.SymbolOp.of(symbol=StringAttr(name), least=pinned, most=pinned, typical=pinned)
            )
        elif expression in declared and expression not in values:
            values[expression] = var(name)
            new.append(symbol := declared[expression].clone())
            symbol.symbol = StringAttr(name)
            if symbol.limits[0] == 2:
                symbol.least = number(1)  # type: ignore[assignment]
    substitute_symbols(module, values)
    assert module.body.block.first_op is not None
    module.body.block.insert_ops_before(new, module.body.block.first_op)
