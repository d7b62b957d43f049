"""Moves a variable's data from one road to another, with generated kernels."""

from functools import partial

from torch import Tensor
from xdsl.dialects.builtin import ModuleOp

from transroad.dialects.ge.graph import GraphBuilder
from transroad.engine.base import Engine, Function
from transroad.runtime.execution.executable import Executable
from transroad.runtime.variables.store import Move
from transroad.support.layout import TensorSpec
from transroad.support.road import Road, stored_form


class Converter:
    """The store's `Convert`. Each kind of conversion is built once."""

    def __init__(self, engine: Engine):
        self._engine = engine.last_compiler
        self._functions: dict[tuple[TensorSpec, Road, Road, bool], Function] = {}

    def __call__(
        self,
        declared: TensorSpec,
        source: tuple[Road, Tensor],
        destination: tuple[Road, Tensor],
        rows: range | None = None,
    ) -> Move:
        key = declared, source[0], destination[0], rows is not None
        if key not in self._functions:
            self._functions[key] = self._engine.build_graph(_graph(*key), {}, {}).functions["main"]
        function, tensors = self._functions[key], [source[1], destination[1]]
        sizes = {} if rows is None else {"start": rows.start, "count": len(rows)}
        if isinstance(function, Executable):
            return function.prepare(tensors, sizes)
        # Another engine may allocate as it goes, so it converts now, and what is left is a copy.
        function([source[1], converted := destination[1].clone()], sizes)
        return partial(destination[1].copy_, converted)

    def clear(self) -> None:
        self._functions.clear()


def _graph(declared: TensorSpec, old: Road, new: Road, takes_rows: bool) -> ModuleOp:
    graph, plain = GraphBuilder(), declared
    if takes_rows:
        start, count = graph.symbol("start", 0), graph.symbol("count", declared.shape[0])  # type: ignore[arg-type]
        plain = TensorSpec(declared.dtype, (count, *declared.shape[1:]))
    before, after = stored_form(plain, old), stored_form(plain, new)
    source = graph.input("source", before.dtype, before.shape, before.layout)
    destination = graph.mutable_input("destination", after.dtype, after.shape, after.layout)
    value = source.back_along(old, declared)
    if takes_rows and old:
        value = value.narrow(0, start, count)
    elif takes_rows:
        value = destination.read().back_along(new, declared).with_rows(start, value)
    destination.assign(value.along(new))
    return graph.finish()
