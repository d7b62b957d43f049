"""Moves a variable's data from one road to another, with generated kernels."""

from functools import partial

from torch import Tensor
from xdsl.dialects.builtin import ModuleOp

from transroad.dialects.ge.graph import GraphBuilder
from transroad.engine.base import Engine, Function
from transroad.engine.compiling import CompilingEngine
from transroad.runtime.execution.executable import Executable
from transroad.runtime.variables.store import Conversion, Move
from transroad.support.index import evaluate
from transroad.support.layout import TensorSpec
from transroad.support.road import Road, stored_form


class KernelConverter:
    """The store's `Converter`. Each kind of conversion is built once."""

    def __init__(self, engine: Engine):
        self._engine = engine.last_compiler
        self.moves_in_place = isinstance(self._engine, CompilingEngine)
        self._functions: dict[Conversion, Function] = {}

    def compile(self, conversion: Conversion) -> None:
        if conversion not in self._functions:
            build = self._engine.build_graph(_graph(*conversion), {}, {})
            self._functions[conversion] = build.functions["main"]

    def move(
        self, conversion: Conversion, source: Tensor, destination: Tensor, rows: range | None
    ) -> Move:
        self.compile(conversion)
        function = self._functions[conversion]
        sizes = {} if rows is None else {"start": rows.start, "count": len(rows)}
        if isinstance(function, Executable):
            return function.prepare([source, destination], sizes)
        # Another engine may allocate as it goes, so it converts now, and what is left is a copy.
        function([source, converted := destination.clone()], sizes)
        return partial(destination.copy_, converted)

    def clear(self) -> None:
        self._functions.clear()


def _graph(declared: TensorSpec, old: Road, new: Road, takes_rows: bool) -> ModuleOp:
    graph, plain = GraphBuilder(), declared
    if takes_rows:
        # With odd hints a GPU kernel assumes no alignment, and so has one variant for all rows.
        start, count = (
            graph.symbol("start", 1),
            graph.symbol("count", evaluate(declared.shape[0], {}) | 1),
        )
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
