"""Opens any kind of model file as a graph that takes tensors by name."""

import os
import zipfile
from argparse import Namespace
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from xdsl.dialects.builtin import ModuleOp

from transroad.frontends.named import Outputs
from transroad.frontends.source import Expected
from transroad.frontends.torch.internals import pytree
from transroad.frontends.torch.tracing.export import expected_inputs
from transroad.graph import Call, Graph
from transroad.runtime.execution.library import operator_that_raised
from transroad.saving.loading import load
from transroad.saving.source import SavedSource
from transroad.session import Session
from transroad.support.errors import Error, InputError
from transroad.tools.tensor_files import inputs_for


@dataclass(frozen=True)
class Opened:
    session: Session
    graph: Graph
    expected: Expected
    call_of: Callable[[Mapping[str, Tensor]], Call]

    def trace(self, inputs: Mapping[str, Tensor]) -> None:
        """Makes the graph's latest trace the one for these inputs."""
        self.graph._prepare(self.call_of(inputs))

    def run(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """What a PyTorch operator raises is a fault of the file or of the inputs."""
        args, kwargs = self.call_of(inputs)
        try:
            results = self.graph(*args, **kwargs)
        except Exception as error:
            if (operator := operator_that_raised(error)) is None:
                raise
            hint = "check the inputs, and the arguments that the graph gives it"
            raise Error(f"{operator} failed: {error}", hint=hint) from error
        if isinstance(results, Outputs):
            return dict(zip(results.names, results, strict=True))
        named = zip(self.graph.outputs, pytree.tree_leaves(results), strict=True)
        return {name: x for name, x in named if isinstance(x, Tensor)}


def open_file(source: Path | ModuleOp, name: str | None, device: str, **options: Any) -> Opened:
    """Any suffix but `.onnx` and `.pt2` stands for a saved Session."""
    if isinstance(source, ModuleOp):
        session = Session(device, **options)
        session.add_graph(source, name=name or "main")
    elif source.suffix.lower() == ".pt2":
        return _open_program(source, name, Session(device, **options))
    elif source.suffix.lower() == ".onnx":
        session = Session(device, **options)
        session.add_graph(source, name=source.stem)
    else:
        session = load(source, device, **options)
    return _opened(session, _chosen(session, name, source))


def ir_of_file(path: Path, options: Namespace) -> ModuleOp:
    """For the inputs that the options give, and without any, as general as there is."""
    if not options.input and not options.shape and path.suffix.lower() not in (".onnx", ".pt2"):
        return _chosen(load(path, engine="reference"), options.graph, path).ir  # a generator too
    model = open_file(path, options.graph, "cpu", engine="reference")
    if options.input or options.shape or path.suffix.lower() == ".onnx":
        model.trace(inputs_for(options, model.expected))
    return model.graph.ir


def _chosen(session: Session, name: str | None, path: object) -> Graph:
    if name is None and len(session.graphs) != 1:
        hint = f"choose one with --graph: {', '.join(session.graphs) or 'there is none'}"
        raise Error(f"{path} has {len(session.graphs)} graphs", hint=hint)
    return session.graphs[next(iter(session.graphs)) if name is None else name]


def _opened(session: Session, graph: Graph) -> Opened:
    source = graph.source
    if isinstance(source, SavedSource):
        source.assume_values()
    if (expected := source.expected()) is None:
        hint = "use its generate() from Python, or run a stage that transroad-opt prints"
        raise Error(f"the graph {graph.name!r} is a generator", hint=hint)
    return Opened(session, graph, expected, lambda inputs: ((), dict(inputs)))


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

    def call_of(inputs: Mapping[str, Tensor]) -> Call:
        for name in sorted(inputs.keys() ^ expected.specs.keys()):
            raise InputError(f"the input {name!r} is {'unknown' if name in inputs else 'missing'}")
        given = [inputs[name] if name in expected.specs else x for name, x in leaves.items()]
        call: Call = program.call_spec.in_spec.unflatten(given)
        return call

    return Opened(session, graph, expected, call_of)
