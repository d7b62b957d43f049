"""Makes variables, graphs and steps from a snapshot."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import distributed, nn, optim

from transroad.dialects.plugins import require_plugins
from transroad.engine.loader import Loader
from transroad.engine.variable_binding import Origins, VariableBinder
from transroad.frontends.source import CallingConvention, Declaration, Trace
from transroad.frontends.torch.generation.source import GeneratorSource
from transroad.frontends.torch.internals import parameters_of
from transroad.frontends.torch.training.optimizers import KINDS
from transroad.generation.generator import Adapters, Generator
from transroad.graph import Graph
from transroad.live.copies import Copies
from transroad.runtime.collectives import Communicator
from transroad.runtime.variables.variable import Encoded, StoredVariable, describe
from transroad.saving.generators import model_of
from transroad.saving.manifest import (
    Malformed,
    SavedEncoding,
    SavedGraph,
    SavedStep,
    SavedTrace,
    SavedVariable,
)
from transroad.saving.snapshot import Snapshot
from transroad.saving.source import LazyTrace, SavedSource
from transroad.saving.traces import read_after_loading, read_signature, read_trace
from transroad.support.encoding import CodeFormat, Encoding
from transroad.training.state import TrainingState
from transroad.training.step import TrainStep, check_limits

Variables = Mapping[str, StoredVariable]


class Restorer:
    def __init__(
        self,
        snapshot: Snapshot,
        label: str,
        loader: Loader,
        copies: Copies,
        default_group: Callable[[], Communicator],
    ):
        """`label` names the snapshot in errors."""
        snapshot.manifest.check(snapshot.tensors)
        require_plugins(snapshot.manifest.plugins)
        self._manifest = snapshot.manifest
        self._tensors = snapshot.tensors
        self._label = label
        self._loader = loader
        self._store = loader.store
        self._copies = copies
        self._default_group = default_group
        self._parameters: dict[StoredVariable, nn.Parameter] = {}
        self._optimizers: dict[int, optim.Optimizer] = {}

    def add_variables(self) -> None:
        declarations = {
            x.name: x for saved in self._manifest.variables for x in self._declare(saved)
        }
        ordered = [declarations[name] for name in self._manifest.order]
        binder = VariableBinder(self._store, Origins(), self._label, ordered, "", False)
        binder.choose_precisions(self._loader.precision)
        binder.commit()
        for saved in self._manifest.variables:
            name, *others = saved.names
            variable = self._store.variables[name]
            self._store.variables.update(dict.fromkeys(others, variable))
            variable.first_value = None
            if saved.first_value is not None:
                first = self._tensors[saved.first_value].whole()
                variable.first_value = variable.accept(name, first, variable.shape)
            # Another `precision` quantizes a master afresh.
            is_kept = saved.tensor is None or self._loader.engine.options.precision is None
            if saved.encoding and is_kept:
                self._encode(variable, saved.encoding, has_master=saved.tensor is not None)
            variable.has_value = saved.has_value

    def _declare(self, saved: SavedVariable) -> Iterator[Declaration]:
        stream = None if saved.tensor is None else self._tensors[saved.tensor]
        value = None
        if stream is not None:
            dtype, shape = stream.dtype, stream.shape
            value = torch.empty(shape, dtype=dtype, device="meta")
        else:
            assert saved.encoding is not None
            dtype, shape = getattr(torch, saved.encoding.dtype), tuple(saved.encoding.shape)
        for name, role in saved.names.items():
            yield Declaration(
                name,
                dtype,
                shape,
                value,
                is_transient=role == "transient",
                is_buffer=saved.is_buffer,
                is_optimizers=role == "optimizer",
                has_master=value is not None,
                stream=stream,
            )

    def _encode(self, variable: StoredVariable, saved: SavedEncoding, has_master: bool) -> None:
        encoding = Encoding(CodeFormat(saved.format), tuple(saved.order), saved.summed, saved.group)
        values = [self._tensors[key] for key in (saved.codes, saved.scales)]
        is_weight = variable.tensor.is_floating_point() and min(variable.shape, default=0) > 0
        if not is_weight or not encoding.fits(variable.declared):
            raise Malformed(f"the variable {variable.name!r} cannot have its encoding")
        expected = [str(spec) for spec in encoding.parts(variable.shape)]
        if [describe(x.dtype, x.shape) for x in values] != expected:
            raise Malformed(f"the codes and scales of {variable.name!r} are not {expected}")
        parts = self._store.new_parts(variable, encoding)
        for part, value in zip(parts, values, strict=True):
            value.copy_to(part.tensor)
        has_master = has_master and self._loader.engine.options.keep_master
        variable.attach(Encoded(encoding, parts, has_master, saved.error))

    def graph(self, saved: SavedGraph) -> Graph:
        """The variables have been added."""
        variables = {own: self._store.variables[name] for own, name in saved.variables.items()}
        place = self._store.place
        if generator := saved.generator:
            traces = [self._reader(trace, variables)() for trace in saved.traces]
            adapters = Adapters(generator.switchable, generator.first, lambda: generator.active)
            model, length = partial(model_of, generator), generator.max_length
            stages = GeneratorSource(traces, place)
            defaults = generator.generation_config if generator.is_plain else None
            return Generator(
                saved.name, stages, variables, self._loader, model, adapters, length, defaults
            )
        trained = saved.step.trained if saved.step else ()
        source = SavedSource([self._lazy(x, variables) for x in saved.traces], place, trained)
        if saved.step is None:
            return Graph(saved.name, source, variables, self._loader)
        return self._step(saved.name, source, variables, saved.step)

    def _lazy(self, saved: SavedTrace, variables: Variables) -> LazyTrace:
        read = self._reader(saved, variables)
        if saved.signature is None or self._loader.engine.options.strict:
            trace = read()
            return LazyTrace(trace, lambda: trace)
        convention, place = self._convention(saved), self._store.place
        signature = read_signature(saved.signature, self._label, convention, place)
        return LazyTrace(signature, cache(partial(read_after_loading, read, self._label)))

    def _convention(self, saved: SavedTrace) -> CallingConvention:
        constants = [self._tensors[key].whole() for key in saved.constants]
        fixed = {name: self._tensors[key].whole() for name, key in saved.fixed.items()}
        return CallingConvention(saved.call, saved.outputs, constants, fixed, saved.rules)

    def _reader(self, saved: SavedTrace, variables: Variables) -> Callable[[], Trace]:
        """It needs the file no more."""
        text = self._tensors[saved.ir].whole()
        if text.dtype is not torch.uint8:
            raise Malformed(f"the tensor {saved.ir!r} is not text")
        place, strict = self._store.place, self._loader.engine.options.strict
        arguments = text.numpy().tobytes(), self._label, self._convention(saved), variables
        return partial(read_trace, *arguments, place, strict)

    def _step(
        self, name: str, source: SavedSource, variables: Variables, saved: SavedStep
    ) -> TrainStep:
        check_limits(saved.max_grad_norm, saved.accumulate)
        own = {x: variables[x] for x in saved.model}
        model = self._stand_in(own, saved.trained)
        if saved.optimizer not in self._optimizers:
            self._optimizers[saved.optimizer] = self._optimizer(saved, own)
        optimizer = self._optimizers[saved.optimizer]
        state = TrainingState(self._copies, name, model, optimizer, saved.prefix, own)
        limits = saved.max_grad_norm, saved.accumulate
        step = TrainStep(name, source, state, self._loader, limits, self._group(name, saved.ranks))
        others = {x: variable for x, variable in variables.items() if x not in own}
        state.resume(others, saved.calls, saved.waiting)
        return step

    def _stand_in(self, variables: Variables, trained: Sequence[str]) -> nn.Module:
        """A module in place of the model. Its memory is touched only if somebody reads it."""
        model = nn.Module()
        for name, variable in variables.items():
            if variable not in self._parameters:
                empty = torch.empty(variable.shape, dtype=variable.tensor.dtype)
                self._parameters[variable] = nn.Parameter(empty, requires_grad=False)
            parameters_of(model)[name] = self._parameters[variable]  # the name may have dots
        for name in trained:
            parameter = self._parameters[variables[name]]
            if not parameter.is_floating_point():
                raise Malformed(f"a step trains {name!r}, which is {parameter.dtype}")
            parameter.requires_grad_()
        return model

    def _optimizer(self, saved: SavedStep, variables: Variables) -> optim.Optimizer:
        kind: Any = next(kind for kind in KINDS if kind.__name__ == saved.kind)
        groups = [dict(group) for group in saved.groups]
        for group in groups:
            group["params"] = [self._parameters[variables[name]] for name in group["params"]]
            if isinstance(group.get("betas"), list):
                group["betas"] = tuple(group["betas"])
        try:
            optimizer: optim.Optimizer = kind(groups)
        except ValueError as error:
            raise Malformed(f"PyTorch refuses the optimizer's groups: {error}") from None
        optimizer.defaults |= {key: x for key, x in groups[0].items() if key in optimizer.defaults}
        return optimizer

    def _group(self, name: str, ranks: int) -> Communicator | None:
        if ranks and distributed.is_initialized():
            return self._default_group()
        if ranks > 1:
            message = f"the step {name!r} was saved on {ranks} ranks, and now trains alone"
            hint = "to train together, call torch.distributed.init_process_group first"
            warnings.warn(f"{message}\n  hint: {hint}", RuntimeWarning, stacklevel=7)
        return None
