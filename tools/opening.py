"""Opens any kind of model file as a graph that takes tensors by name."""

import os
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from transroad.frontends.source import Expected
from transroad.frontends.torch.internals import pytree
from transroad.frontends.torch.tracing.export import expected_inputs
from transroad.graph import Graph
from transroad.runtime.execution.library import operator_that_raised
from transroad.saving.loading import load
from transroad.saving.source import SavedSource
from transroad.session import Session
from transroad.support.errors import Error, InputError


@dataclass(frozen=True)
class Opened:
    session: Session
    graph: Graph
    expected: Expected
    call: Callable[[Mapping[str, Tensor]], dict[str, Tensor]]

    def run(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """What a PyTorch operator raises is a fault of the file or of the inputs."""
        try:
            return self.call(inputs)
        except Exception as error:
            if (operator := operator_that_raised(error)) is None:
                raise
            hint = "check the inputs, and the arguments that the graph gives it"
            raise Error(f"{operator} failed: {error}", hint=hint) from error


def open_file(path: Path, name: str | None, device: str, **options: Any) -> Opened:
    """Any suffix but `.mlir`, `.onnx` and `.pt2` stands for a saved Session."""
    suffix = path.suffix.lower()
    if suffix == ".pt2":
        return _open_program(path, name, Session(device, **options))
    if suffix in (".mlir", ".onnx"):
        session = Session(device, **options)
        session.add_graph(path, name=path.stem)
    else:
        session = load(path, device, **options)
    if name is None and len(session.graphs) != 1:
        hint = f"choose one with --graph: {', '.join(session.graphs) or 'there is none'}"
        raise Error(f"{path} has {len(session.graphs)} graphs", hint=hint)
    graph = session.graphs[next(iter(session.graphs)) if name is None else name]
    source = graph.source
    if isinstance(source, SavedSource):
        source.assume_values()
    expected = source.expected()
    assert expected is not None

    def run(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        results = graph(**inputs)
        return dict(zip(results.names, results, strict=True))

    return Opened(session, graph, expected, run)


def _open_program(path: Path, name: str | None, session: Session) -> Opened:
    if not zipfile.is_zipfile(path):
        problem = "is not an exported program" if os.path.isfile(path) else "is no file"
        raise Error(f"{path} {problem}", hint="write one with torch.export.save")
    try:
        with path.open("rb") as file:  # given a path, it complains of an upper-case suffix
            program = torch.export.load(file)
    except Exception as error:  # PyTorch's reader raises all kinds
        hint = "export it with this version of PyTorch"
        raise Error(f"cannot read {path}: {str(error).splitlines()[0]}", hint=hint) from None
    session.add_graph(program, name=path.stem)
    graph = session.graphs[path.stem if name is None else name]
    expected, leaves = expected_inputs(program)

    def run(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        for name in sorted(inputs.keys() ^ expected.specs.keys()):
            raise InputError(f"the input {name!r} is {'unknown' if name in inputs else 'missing'}")
        given = [inputs[name] if name in expected.specs else x for name, x in leaves.items()]
        args, kwargs = program.call_spec.in_spec.unflatten(given)
        results = pytree.tree_leaves(graph(*args, **kwargs))
        return {x: y for x, y in zip(graph.outputs, results, strict=True) if isinstance(y, Tensor)}

    return Opened(session, graph, expected, run)
