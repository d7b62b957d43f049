"""Makes variables, graphs and steps from a snapshot."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import distributed, nn, optim
from xdsl.dialects.builtin import ModuleOp

from transroad.dialects import ge
from transroad.dialects.attributes import RefType
from transroad.dialects.text import parse
from transroad.engine.loader import Loader, check_types
from transroad.engine.variable_binding import Origins, VariableBinder
from transroad.frontends.ir import entry_module, standalone_trace
from transroad.frontends.source import CallingConvention, Declaration, Trace, only_function
from transroad.frontends.torch.internals import parameters_of
from transroad.frontends.torch.training.optimizers import KINDS
from transroad.graph import Graph
from transroad.live.copies import Copies
from transroad.runtime.collectives import Communicator
from transroad.runtime.variables.variable import Encoded, StoredVariable, Write, describe
from transroad.saving.manifest import (
    Malformed,
    SavedEncoding,
    SavedGraph,
    SavedStep,
    SavedTrace,
    SavedVariable,
)
from transroad.saving.snapshot import Snapshot
from transroad.saving.source import SavedSource, check_runs_no_code
from transroad.support.encoding import CodeFormat, Encoding
from transroad.support.errors import Error
from transroad.support.library_call import OWN_OPERATORS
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
                first = self._tensors[saved.first_value]
                variable.first_value = variable.accept(name, first, variable.shape).clone()
            # Another `precision` quantizes a master afresh.
            is_kept = saved.tensor is None or self._loader.engine.options.precision is None
            if saved.encoding and is_kept:
                self._encode(variable, saved.encoding, has_master=saved.tensor is not None)
            variable.has_value = saved.has_value

    def _declare(self, saved: SavedVariable) -> Iterator[Declaration]:
        value = None if saved.tensor is None else self._tensors[saved.tensor]
        if value is not None:
            dtype, shape = value.dtype, tuple(value.shape)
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
                is_optimizers=role == "optimizer",
                has_master=value is not None,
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
        pairs = zip(parts, values, strict=True)
        self._store.write([Write(x, x.accept(x.name, value, x.shape)) for x, value in pairs])
        has_master = has_master and self._loader.engine.options.keep_master
        variable.attach(Encoded(encoding, parts, has_master, saved.error))

    def graph(self, saved: SavedGraph) -> Graph:
        """The variables have been added."""
        variables = {own: self._store.variables[name] for own, name in saved.variables.items()}
        traces = [self._trace(trace, variables) for trace in saved.traces]
        if saved.step is None:
            source = SavedSource(traces, self._store.place)
            return Graph(saved.name, source, variables, self._loader)
        source = SavedSource(traces, self._store.place, saved.step.trained)
        return self._step(saved.name, source, variables, saved.step)

    def _trace(self, saved: SavedTrace, variables: Variables) -> Trace:
        convention = CallingConvention(
            saved.call,
            saved.outputs,
            [self._tensors[key].clone() for key in saved.constants],
            {name: self._tensors[key].clone() for name, key in saved.fixed.items()},
            saved.rules,
        )
        module = self._module(saved.ir, variables)
        type = only_function(module).function_type
        listed = len(convention.inputs) + len(saved.constants), len(saved.outputs)
        if listed != (len(type.inputs), len(type.outputs)):
            raise Malformed("a function does not have the inputs and outputs that are listed")
        for position in range(len(convention.inputs), len(type.inputs)):
            if isinstance(type.inputs.data[position], RefType):
                raise Malformed("a function writes to one of its constants")
        return standalone_trace(module, convention, self._store.place)

    def _module(self, key: str, variables: Variables) -> ModuleOp:
        text = self._tensors[key]
        if text.dtype is not torch.uint8:
            raise Malformed(f"the tensor {key!r} is not text")
        module = parse(text.numpy().tobytes(), self._label)
        if missing := ge.declared_variables(module).keys() - variables.keys():
            raise Malformed(f"there is no variable {min(missing)!r}")
        check_types(module, variables)
        if self._loader.engine.options.strict:
            for op in module.walk():
                if isinstance(op, ge.LibraryOp) and op.operator.data not in OWN_OPERATORS:
                    hint = "without strict=True, it runs through PyTorch"
                    raise Error(f"it calls {op.operator.data}", hint=hint)
        check_runs_no_code(module)
        return entry_module(module)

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
