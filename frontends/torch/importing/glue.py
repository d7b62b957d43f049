"""The Python that runs around the compiled functions.

It passes tensors and sizes from one to the next, takes the views that callers see, and runs the
nodes that no function can hold. It is generated as straight-line code, so a call costs little.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.fx import Node
from torch.fx.node import map_arg

from transroad.frontends.source import Function
from transroad.frontends.torch import nodes
from transroad.frontends.torch.importing.subgraph import NUMBER_DTYPES, Subgraph
from transroad.frontends.torch.internals import PythonPrinter
from transroad.frontends.torch.sizes import Path, Symbolic, symbolic_parts
from transroad.frontends.torch.specs import Specs


class Glue:
    """Runs `steps` in order. Any other node is computed where its value is first wanted."""

    def __init__(self, gm: fx.GraphModule, steps: Sequence[Subgraph | Node], specs: Specs):
        self._gm = gm
        self._specs = specs
        self._graph = fx.Graph()
        self._values: dict[Node, Node] = {}
        self._sources: dict[Symbolic, tuple[Node, Path]] = {}
        self._constants: list[object] = []
        self._names: list[str] = []
        self._functions, self._constant_list = map(self._graph.placeholder, ("parts", "constants"))
        for node in gm.graph.find_nodes(op="placeholder"):
            if nodes.VARIABLE not in node.meta:
                self._define(node, self._graph.placeholder(node.name))
        for step in steps:
            if isinstance(step, Subgraph):
                self._call(step)
            else:
                self._define(step, self._graph.node_copy(step, self._value))
        self._graph.output(map_arg(gm.graph.output_node().args[0], self._value))
        self._module = fx.GraphModule(torch.nn.Module(), self._graph)

    def link(self, functions: Mapping[str, Function]) -> Callable[..., Any]:
        parts = [functions[name] for name in self._names]
        return partial(self._module.forward, parts, self._constants)

    def _define(self, node: Node, value: Node) -> None:
        self._values[node] = value
        for part, path in symbolic_parts(nodes.example(node)):
            self._sources.setdefault(self._specs.sizes.expression(part), (value, path))

    def _call(self, subgraph: Subgraph) -> None:
        tensors = [self._tensor(node) for node in subgraph.inputs]
        meanings = {name: self._specs.sizes.meanings[name] for name in subgraph.symbols}
        sizes = {name: self._number(x) for name, x in meanings.items() if x not in subgraph.bound}
        function = self._item(self._functions, len(self._names))
        self._names.append(subgraph.function.sym_name.data)
        results = self._graph.call_function(operator.call, (function, tensors, sizes))
        for position, node in enumerate(subgraph.outputs):
            self._values[node] = self._item(results, position)
        for position, symbol in enumerate(subgraph.bound, len(subgraph.outputs)):
            self._sources[symbol] = results, (position, "size", 0)

    def _tensor(self, node: Node) -> Node:
        if self._specs.is_host_scalar(nodes.example(node)):
            # A copy would wait for the GPU, and is not allowed in a caller's CUDA graph.
            number = self._graph.call_method("item", (self._value(node),))
            like = {"dtype": nodes.example(node).dtype, "device": self._specs.device}
            return self._graph.call_function(torch.full, ((), number), like)
        if (dtype := NUMBER_DTYPES.get(type(nodes.example(node)))) is None:
            return self._value(node)
        options = {"dtype": getattr(torch, dtype.name), "device": self._specs.device}
        return self._graph.call_function(torch.scalar_tensor, (self._value(node),), options)

    def _value(self, node: Node) -> Node:
        if node not in self._values:
            if node.op == "get_attr":
                value = self._constant(operator.attrgetter(str(node.target))(self._gm))
            elif node.target is nodes.aten.copy_.default:
                value = self._value(nodes.first_operand(node))
            elif nodes.is_item(node) or (
                nodes.is_size_query(node) and node.args[0] not in self._values
            ):
                size = nodes.example(node)
                if isinstance(size, int):
                    value = self._constant(size)
                else:
                    value = self._number(self._specs.sizes.expression(size))
            else:
                value = self._graph.node_copy(node, self._value)
            self._values[node] = value
        return self._values[node]

    def _number(self, expression: Symbolic) -> Node:
        if expression not in self._sources:
            printer = _Printer(self._sources)
            body = printer.doprint(expression)
            parameters = ", ".join(printer.names.values())
            formula = eval(f"lambda {parameters}: {body}", {"math": math, "torch": torch})
            operands = (self._constant(formula), *map(self._number, printer.names))
            self._sources[expression] = self._graph.call_function(operator.call, operands), ()
        value, path = self._sources[expression]
        for step in path:
            if isinstance(step, int):
                value = self._item(value, step)
            else:
                value = self._graph.call_method(step, (value,))
        self._sources[expression] = value, ()
        return value

    def _constant(self, value: object) -> Node:
        self._constants.append(value)
        return self._item(self._constant_list, len(self._constants) - 1)

    def _item(self, sequence: Node, position: int) -> Node:
        return self._graph.call_function(operator.getitem, (sequence, position))


class _Printer(PythonPrinter):
    """Prints the parts of an expression that are `available` as parameters."""

    def __init__(self, available: Mapping[Symbolic, object]):
        super().__init__()
        self.available = available
        self.names: dict[Symbolic, str] = {}

    def _print(self, expression: Symbolic, **options: object) -> str:
        if expression in self.available and not expression.is_number:
            return self.names.setdefault(expression, f"x{len(self.names)}")
        return str(super()._print(expression, **options))
