"""A module's trace as one `ge` function that needs no Python around it, so that it can be saved."""

import operator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from xdsl.dialects.builtin import ModuleOp

from transroad.dialects import ge
from transroad.dialects.syntax import number
from transroad.frontends.ir import standalone_trace
from transroad.frontends.source import CallingConvention, Trace
from transroad.frontends.torch import nodes
from transroad.frontends.torch.importing.importer import import_standalone
from transroad.frontends.torch.nodes import Unsupported, example
from transroad.frontends.torch.tracing.calling import Argument, Captured
from transroad.support.errors import Error


def as_standalone(captured: Captured, convention: CallingConvention, place: torch.device) -> Trace:
    """It has no guard but that in its IR: its symbols' ranges, and a `ge.require`."""
    graph = captured.graph.graph
    placeholders = graph.find_nodes(op="placeholder")
    arguments = dict(zip(placeholders, _without_python_state(captured), strict=True))
    inputs = [node for node, x in arguments.items() if x.position is not None]

    held: dict[Node, Any] = {node: x.constant for node, x in arguments.items()}
    for node in graph.find_nodes(op="get_attr"):
        held[node] = operator.attrgetter(str(node.target))(captured.graph)
    constants = {node: x for node, x in held.items() if isinstance(x, Tensor) and node.users}

    # The model's own results come first. Those that are None or constant numbers are left out.
    results: Any = graph.output_node().args[0]
    outputs = [
        (name, node)
        for name, node in zip(captured.outputs, results, strict=False)
        if isinstance(node, Node) and example(node) is not None
    ]
    try:
        for node, argument in arguments.items():
            if argument.variable and nodes.VARIABLE not in node.meta and node.users:
                raise Unsupported(f"it reads {argument.variable!r}, which is {example(node).dtype}")
        module = import_standalone(graph, [*inputs, *constants], [node for _, node in outputs])
    except Unsupported as reason:
        raise Error(str(reason), hint="keep to dense tensors of the supported dtypes") from None
    convention = replace(
        convention,
        outputs=[name for name, _ in outputs],
        constants=[x.detach() for x in constants.values()],
        lifted=None,
    )
    return standalone_trace(module, convention, place)


def _without_python_state(captured: Captured) -> list[Argument]:
    """Its arguments, with the present tensors of Python's state as constants."""
    written = (x.attribute for x in captured.arguments if x.position in captured.written)
    name, where = captured.python.carried or (next(filter(None, written), None), None)
    if name:
        raise Error(
            f"each call changes {name!r} for the next, and a file holds no Python state",
            where=where,
            hint="make that a buffer; or if it is a cache, call the graph before saving it",
        )
    arguments = []
    for argument in captured.arguments:
        if argument.position is not None and argument.position >= len(captured.inputs):
            lifted = captured.python.guard.lifted[argument.position - len(captured.inputs)]
            argument = replace(argument, position=None, constant=lifted.get())
        arguments.append(argument)
    return arguments


def narrow_ranges(trace: Trace, like: Trace) -> None:
    """Keeps each symbol of `trace` within the range that `like` has for the same axis."""
    for ours, theirs in zip(trace.input_specs, like.input_specs, strict=True):
        for size, other in zip(ours.shape, theirs.shape, strict=True):
            symbol = _symbol(trace.module, size)
            bound = _symbol(like.module, other)
            if symbol is None or bound is None:
                continue
            least, most = symbol.limits
            floor, ceiling = bound.limits
            symbol.least = number(max(least, floor))  # type: ignore[assignment]
            if most is None or (ceiling and most > ceiling):
                symbol.most = bound.most


def _symbol(module: ModuleOp, size: object) -> ge.SymbolOp | None:
    return ge.symbols(module).get(str(size))
