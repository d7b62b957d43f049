"""Takes a Session's variables, graphs and steps as they are at one instant."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from transroad.dialects import ge
from transroad.dialects.text import show
from transroad.frontends.source import Trace
from transroad.graph import Graph
from transroad.runtime.variables.store import Store
from transroad.runtime.variables.variable import Role, StoredVariable
from transroad.saving.locations import without_folders
from transroad.saving.manifest import Manifest, SavedGraph, SavedTrace, SavedVariable
from transroad.saving.source import check_runs_no_code
from transroad.support.errors import Error
from transroad.support.utils.interrupts import uninterrupted
from transroad.training.step import TrainStep


@dataclass(frozen=True)
class Snapshot:
    """All that a saved file holds."""

    manifest: Manifest
    tensors: Mapping[str, Tensor]
    """By the manifest's keys. They are contiguous, on the CPU, and share no memory."""


def take_snapshot(store: Store, graphs: Sequence[Graph]) -> Snapshot:
    store.check_open()
    writer = _Writer()
    with ExitStack() as stack:
        # No step may run between the reading of its progress and that of the variables.
        for graph in graphs:
            if isinstance(graph, TrainStep):
                uninterrupted(stack.enter_context, graph.lock)
                graph.follow()
        described = [(writer.graph(graph), dict(graph.stored_variables)) for graph in graphs]
        with store.lock.shared:
            roles, named = dict(store.roles), dict(store.variables)
        persistent = {named[name] for name, role in roles.items() if role is not Role.TRANSIENT}
        # A transient buffer that graphs write is a cache of their callers' data, and is left out.
        current = list(persistent | writer.trained | (writer.used - writer.written))
        values = dict(zip(current, store.read(current), strict=True))

    names: dict[StoredVariable, dict[str, Any]] = {}
    for name, variable in named.items():
        names.setdefault(variable, {})[name] = roles[name].name.lower()
    first_names = {variable: next(iter(own)) for variable, own in names.items()}
    manifest = Manifest(
        variables=[writer.variable(x, own, values.pop(x, None)) for x, own in names.items()],
        order=list(named),
        graphs=[
            replace(graph, variables={own: first_names[x] for own, x in variables.items()})
            for graph, variables in described
        ],
    )
    return Snapshot(manifest, writer.tensors)


class _Writer:
    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.used: set[StoredVariable] = set()
        self.written: set[StoredVariable] = set()
        self.trained: set[StoredVariable] = set()
        """The variables that graphs declare, that they write, and that training steps write."""
        self._optimizers: dict[object, int] = {}

    def variable(
        self, variable: StoredVariable, names: Mapping[str, Any], value: Tensor | None
    ) -> SavedVariable:
        """Without a `value`, it is saved at its first."""
        key = f"variable/{next(iter(names))}"
        first = variable.first_value
        if value is None:
            value = variable.tensor.new_zeros(variable.shape) if first is None else first.clone()
        self.tensors[key] = value.cpu().contiguous()
        first_key = None if first is None else self._tensor("first", first)
        return SavedVariable(names, key, variable.has_value, first_key)

    def graph(self, graph: Graph) -> SavedGraph:
        """Its `variables` are left to the caller, who knows the Session's names for them."""
        traces = _traces_of(graph)
        variables = graph.stored_variables
        written = {variables[name] for trace in traces for name in trace.assigned}
        self.written |= written
        for trace in traces:
            self.used |= {variables[name] for name in ge.declared_variables(trace.module)}
        step = None
        if isinstance(graph, TrainStep):
            self.trained |= written
            number = self._optimizers.setdefault(graph.optimizer, len(self._optimizers))
            step = graph.snapshot(optimizer=number)
        saved = [self._trace(trace) for trace in traces]
        return SavedGraph(name=graph.name, traces=saved, step=step, variables={})

    def _trace(self, trace: Trace) -> SavedTrace:
        text = bytearray(show(without_folders(trace.module), locations=True).encode())
        convention = trace.convention
        return SavedTrace(
            ir=self._tensor("ir", torch.frombuffer(text, dtype=torch.uint8)),
            call=convention.call,
            outputs=convention.outputs,
            constants=[self._tensor("constant", x) for x in convention.constants],
            fixed={name: self._tensor("fixed", x) for name, x in convention.fixed.items()},
            rules=convention.rules,
        )

    def _tensor(self, kind: str, tensor: Tensor) -> str:
        key = f"{kind}/{len(self.tensors)}"
        self.tensors[key] = tensor.cpu().clone(memory_format=torch.contiguous_format)
        return key


def _traces_of(graph: Graph) -> list[Trace]:
    try:
        traces = graph.source.standalone_traces()
        if not traces:
            hint = "call it once, or add it with example=(args, kwargs)"
            raise Error("no call has shown what it takes", hint=hint)
        for trace in traces:
            check_runs_no_code(trace.module)
    except Error as error:
        message = f"cannot save the graph {graph.name!r}: {error.message}"
        raise Error(message, where=error.where, hint=error.hint) from None
    return traces
