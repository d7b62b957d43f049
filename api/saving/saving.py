"""Writes down a Session's variables, graphs and steps."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from transroad.dialects import ge
from transroad.dialects.text import show
from transroad.frontends.source import Portable
from transroad.graph import Graph
from transroad.runtime.variables.store import Store
from transroad.runtime.variables.variable import Role, StoredVariable
from transroad.saving import archive
from transroad.saving.locations import without_folders
from transroad.saving.source import check_portable
from transroad.support.errors import Error
from transroad.support.utils.files import PathLike
from transroad.support.utils.interrupts import uninterrupted
from transroad.training.step import TrainStep
from transroad.transforms.analysis.variables import assigned_variables


def save(path: PathLike, store: Store, graphs: Mapping[str, Graph]) -> None:
    store.check_open()
    writer, graphs = _Writer(), dict(graphs)
    with ExitStack() as stack:
        # A step's progress belongs to the variables' instant.
        steps = [graph for graph in graphs.values() if isinstance(graph, TrainStep)]
        for step in steps:
            uninterrupted(stack.enter_context, step.lock)
            step._follow()
        described = [writer.graph(graph) for graph in graphs.values()]
        with store.lock.shared:
            roles, named = dict(store.roles), dict(store.variables)
        variables = [*dict.fromkeys(named.values())]
        # What callers have left in a cache is theirs, and no part of the model.
        lasting = {named[x] for x, role in roles.items() if role is not Role.TRANSIENT}
        read = [*lasting | writer.trained | (writer.used - writer.written)]
        values = dict(zip(read, store.read(read), strict=True))
    names: dict[StoredVariable, dict[str, str]] = {variable: {} for variable in variables}
    for name, variable in named.items():
        names[variable][name] = roles[name].name.lower()
    for entry in described:
        entry["variables"] = {own: next(iter(names[x])) for own, x in entry["variables"].items()}
    manifest = {
        "variables": [writer.variable(x, names[x], values.pop(x, None)) for x in variables],
        "order": [*named],
        "graphs": described,
    }
    archive.write(path, manifest, writer.tensors)


class _Writer:
    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.trained: set[StoredVariable] = set()
        """The buffers that a training step writes."""
        self.used: set[StoredVariable] = set()
        self.written: set[StoredVariable] = set()
        """A table that graphs only read holds nothing of their callers'."""
        self._optimizers: dict[object, int] = {}

    def variable(
        self, variable: StoredVariable, names: Mapping[str, str], value: Tensor | None
    ) -> Any:
        """Without a `value`, it is saved at its first."""
        key = f"variable/{next(iter(names))}"
        first = variable.first_value
        if value is None:
            value = variable.tensor.new_zeros(variable.shape) if first is None else first.clone()
        self.tensors[key] = value.cpu().contiguous()
        return {
            "names": names,
            "tensor": key,
            "has_value": variable.has_value,
            "first_value": None if first is None else self._tensor("first", first),
        }

    def graph(self, graph: Graph) -> dict[str, Any]:
        try:
            portables = graph._open().portable()
            if not portables:
                hint = "call it once, or add it with example=(args, kwargs)"
                raise Error("no call has shown what it takes", hint=hint)
            for portable in portables:
                check_portable(portable)
        except Error as error:
            message = f"cannot save the graph {graph.name!r}: {error.message}"
            raise Error(message, where=error.where, hint=error.hint) from None
        described: dict[str, Any] = {"name": graph.name, "traces": [*map(self._trace, portables)]}
        modules, variables = [x.module for x in portables], graph._variables
        written = {variables[name] for x in modules for name in assigned_variables(x)}
        self.used |= {variables[name] for x in modules for name in ge.declared_variables(x)}
        self.written |= written
        if isinstance(graph, TrainStep):
            self.trained |= written
            number = self._optimizers.setdefault(graph.optimizer, len(self._optimizers))
            described["step"] = {**graph._progress(), "optimizer": number}
        return described | {"variables": dict(graph._variables)}

    def _trace(self, portable: Portable) -> Any:
        text = bytearray(show(without_folders(portable.module), locations=True).encode())
        return {
            "ir": self._tensor("ir", torch.frombuffer(text, dtype=torch.uint8)),
            "call": [*map(asdict, portable.call)],
            "outputs": [*portable.outputs],
            "constants": [self._tensor("constant", x) for x in portable.constants],
            "fixed": {name: self._tensor("fixed", x) for name, x in portable.fixed.items()},
            "rules": asdict(portable.rules),
        }

    def _tensor(self, kind: str, tensor: Tensor) -> str:
        key = f"{kind}/{len(self.tensors)}"
        self.tensors[key] = tensor.cpu().clone(memory_format=torch.contiguous_format)
        return key
