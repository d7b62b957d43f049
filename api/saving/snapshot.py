"""Takes a Session's variables, graphs and steps as they are at one instant."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from transroad.dialects import ge
from transroad.dialects.text import packages_for, show
from transroad.engine.loader import Loader
from transroad.frontends.ir import check_plain
from transroad.frontends.source import Trace
from transroad.generation.generator import Generator
from transroad.graph import Graph
from transroad.runtime.tensors.lazy import LazyTensor
from transroad.runtime.variables.variable import Role, StoredVariable
from transroad.saving.generators import saved_generator
from transroad.saving.locations import without_folders
from transroad.saving.manifest import Manifest, SavedEncoding, SavedGraph, SavedTrace, SavedVariable
from transroad.saving.source import check_runs_no_code, signature_of
from transroad.support.errors import Error
from transroad.support.utils.interrupts import uninterrupted
from transroad.training.step import TrainStep

T = TypeVar("T")


@dataclass(frozen=True)
class Snapshot:
    """All that a saved file holds."""

    manifest: Manifest
    tensors: Mapping[str, LazyTensor]
    """By the manifest's keys."""

    def in_memory(self) -> "Snapshot":
        return replace(
            self, tensors={key: LazyTensor.of(x.whole()) for key, x in self.tensors.items()}
        )


def take_snapshot(loader: Loader, graphs: Sequence[Graph], use: Callable[[Snapshot], T]) -> T:
    """Its tensors are read from the variables, so only until `use` returns."""
    store, writer = loader.store, _Writer()
    store.check_open()
    with ExitStack() as stack:
        # No step may run between the reading of its progress and that of the variables.
        for graph in graphs:
            if isinstance(graph, TrainStep):
                uninterrupted(stack.enter_context, graph.lock)
                graph.follow()
        described = [(writer.graph(graph), dict(graph.stored_variables)) for graph in graphs]
        uninterrupted(stack.enter_context, loader.lock)  # a build may quantize variables
        with store.lock.shared:
            roles, named = dict(store.roles), dict(store.variables)
        persistent = {named[name] for name, role in roles.items() if role is not Role.TRANSIENT}
        # A transient buffer that graphs write is a cache of their callers' data, and is left out.
        current = list(persistent | writer.trained | (writer.used - writer.written))
        stored = [x for x in current if x.has_master] + [p for x in current for p in x.parts]
        names: dict[StoredVariable, dict[str, Any]] = {}
        for name, variable in named.items():
            names.setdefault(variable, {})[name] = roles[name].name.lower()
        first_names = {variable: next(iter(own)) for variable, own in names.items()}
        saved_graphs = [
            replace(graph, variables={own: first_names[x] for own, x in variables.items()})
            for graph, variables in described
        ]

        def with_values(tensors: list[LazyTensor]) -> T:
            values = dict(zip(stored, tensors, strict=True))
            saved = [writer.variable(x, own, values) for x, own in names.items()]
            return use(
                Snapshot(Manifest(saved, list(named), saved_graphs, writer.plugins), writer.tensors)
            )

        return store.read_lazily(stored, with_values)


class _Writer:
    def __init__(self) -> None:
        self.tensors: dict[str, LazyTensor] = {}
        self.used: set[StoredVariable] = set()
        self.written: set[StoredVariable] = set()
        self.trained: set[StoredVariable] = set()
        """The variables that graphs declare, that they write, and that training steps write."""
        self.plugins: dict[str, str] = {}
        self._optimizers: dict[object, int] = {}

    def variable(
        self,
        variable: StoredVariable,
        names: Mapping[str, Any],
        values: Mapping[StoredVariable, LazyTensor],
    ) -> SavedVariable:
        """One that is not in `values` is saved at its first."""
        name, first, key = next(iter(names)), variable.first_value, None
        if variable.has_master:
            if (value := values.get(variable)) is None:
                zeros = variable.tensor.new_zeros
                value = LazyTensor.of(zeros(variable.shape) if first is None else first)
            self.tensors[key := f"variable/{name}"] = value
        first_key = None if first is None else self._tensor("first", first)
        encoding = self._encoding(name, variable, values)
        return SavedVariable(
            names, key, variable.has_value, first_key, encoding, variable.is_buffer
        )

    def _encoding(
        self, name: str, variable: StoredVariable, values: Mapping[StoredVariable, LazyTensor]
    ) -> SavedEncoding | None:
        if (encoded := variable.encoded) is None:
            return None
        keys, encoding = (f"codes/{name}", f"scales/{name}"), encoded.encoding
        for key, part in zip(keys, encoded.parts, strict=True):
            self.tensors[key] = values[part]
        dtype: Any = variable.declared.dtype.name
        format: Any = encoding.format.value
        error = None if encoded.error is None else float(encoded.error)
        rows = list(encoding.order), encoding.summed, encoding.group
        return SavedEncoding(dtype, list(variable.shape), format, *rows, *keys, error)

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
        generator = saved_generator(graph) if isinstance(graph, Generator) else None
        saved = [self._trace(x, has_signature=len(traces) > 1 and not generator) for x in traces]
        return SavedGraph(
            name=graph.name, traces=saved, step=step, generator=generator, variables={}
        )

    def _trace(self, trace: Trace, has_signature: bool) -> SavedTrace:
        text = bytearray(show(without_folders(trace.module), locations=True).encode())
        self.plugins |= packages_for(trace.module)
        convention = trace.convention
        return SavedTrace(
            ir=self._tensor("ir", torch.frombuffer(text, dtype=torch.uint8)),
            call=convention.call,
            outputs=convention.outputs,
            constants=[self._tensor("constant", x) for x in convention.constants],
            fixed={name: self._tensor("fixed", x) for name, x in convention.fixed.items()},
            rules=convention.rules,
            signature=show(signature_of(trace.module)) if has_signature else None,
        )

    def _tensor(self, kind: str, tensor: Tensor) -> str:
        key = f"{kind}/{len(self.tensors)}"
        self.tensors[key] = LazyTensor.of(tensor)
        return key


def _traces_of(graph: Graph) -> list[Trace]:
    try:
        traces = graph.source.standalone_traces()
        if not traces:
            hint = "call it once, or give add_graph an example=(args, kwargs)"
            raise Error("no call has shown what it takes", hint=hint)
        for trace in traces:
            check_runs_no_code(trace.module)
            check_plain(trace.module)
    except Error as error:
        message = f"cannot save the graph {graph.name!r}: {error.message}"
        raise Error(message, where=error.where, hint=error.hint) from None
    return traces
