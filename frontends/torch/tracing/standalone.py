"""A trace as one `ge` function that needs no Python around it, so that it can be saved."""

import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, cast

from torch import SymBool, SymFloat, SymInt, Tensor
from torch.fx import GraphModule, Node
from xdsl.dialects.builtin import ModuleOp

from transroad.dialects import ge
from transroad.dialects.attributes import SizesAttr
from transroad.dialects.ge.builder import Value
from transroad.dialects.syntax import number, show_location
from transroad.frontends.source import Expected, Leaf, Portable, Rules
from transroad.frontends.torch import nodes
from transroad.frontends.torch.importing.importer import Partition, device_of
from transroad.frontends.torch.importing.subgraph import Subgraph
from transroad.frontends.torch.nodes import Unsupported, example
from transroad.frontends.torch.provenance import location_of, operator_of
from transroad.frontends.torch.sizes import Symbolic
from transroad.frontends.torch.specs import Specs
from transroad.frontends.torch.tracing.calling import Argument, Export
from transroad.frontends.torch.tracing.guards import GuardedSizes
from transroad.support.dtypes import DType
from transroad.support.errors import Error
from transroad.support.index import Size

_ON_FLOATS = {
    "Add": ge.AddOp,
    "Mul": ge.MulOp,
    "IntTrueDiv": ge.DivOp,
    "FloatTrueDiv": ge.DivOp,
    "Pow": ge.PowOp,
    "FloatPow": ge.PowOp,
    "Max": ge.MaximumOp,
    "Min": ge.MinimumOp,
}
"""By the names of SymPy's classes and PyTorch's."""


class _ClosedRegion(Subgraph):
    """No glue brings it the numbers that follow from sizes, such as `n ** -0.5`."""

    def close(self, outputs: Sequence[Node], guards: Collection[Size]) -> None:
        """Returns all of a graph's results, for the sizes that make no guard negative."""
        build, values = self._builder, [*map(self._value, outputs)]
        if guards:
            build.insert(ge.RequireOp.of(guards=SizesAttr(tuple(guards))))
        tensors = [
            x
            if isinstance(x, Value)
            else build.full([], x, DType.float64 if isinstance(x, float) else DType.int64)
            for x in values
        ]
        build.finish(*(x.transdata(None) for x in tensors))
        build.drop_dead_code()

    def _value(self, node: Node) -> Value | Size | float:
        match traced := example(node):
            case SymBool():
                self._sizes.assume(traced.node.expr if traced.node.hint else ~traced.node.expr)
                return bool(traced.node.hint)
            case SymFloat():
                return self._float(traced.node.expr)
            case SymInt():
                return self._sizes.integer(traced.node.expr)
        return super()._value(node)

    @property
    def _sizes(self) -> GuardedSizes:
        return cast(GuardedSizes, self._specs.sizes)

    def _float(self, expression: Symbolic) -> Value:
        kind, parts = type(expression).__name__, map(self._float, expression.args)
        if expression.is_integer:
            return self._builder.full([], self._sizes.integer(expression), DType.float64)
        if kind in _ON_FLOATS:
            return reduce(lambda a, b: a.map(_ON_FLOATS[kind], b), parts)
        if kind == "ToFloat":
            return next(parts)
        if kind == "OpaqueUnaryFn_sqrt":
            return next(parts).map(ge.SqrtOp)
        return self._builder.full([], float(self._sizes.pin(expression)), DType.float64)


class _Whole(Partition):
    """Puts the whole graph in one region, and refuses a node that would end it."""

    new_region = _ClosedRegion
    region: _ClosedRegion

    def _place(self, node: Node) -> None:
        if nodes.is_assertion(node):
            self.region.check(node)
        else:
            super()._place(node)

    def _leave_to_glue(self, node: Node) -> None:
        """A check of sizes is among the guards."""
        if any(map(nodes.gives_tensors, (node, *node.all_input_nodes))):
            reason = (
                self.fallbacks[-1].reason if nodes.gives_tensors(node) else "it gives no tensor"
            )
            raise Error(
                f"{operator_of(node)} needs Python around it: {reason}",
                where=show_location(location_of(node)),
                hint="write the model without it, or run that part outside the graph",
            )

    def _end_region(self) -> None:
        pass


def as_portable(
    export: Export, leaves: Mapping[str, Any], rules: Rules, within: Portable | None = None
) -> Portable:
    """`leaves` are those of its call. It keeps to the ranges of a trace that it is `within`."""
    module, constants, kept = _as_function(export.graph, _closed(export), len(export.outputs))
    names = iter(export.inputs)
    call = [
        Leaf(path, next(names)) if isinstance(x, Tensor) else Leaf(path, value=repr(x))
        for path, x in leaves.items()
    ]
    if within is not None:
        _limit(module, within)
    return Portable(module, call, [export.outputs[i] for i in kept], constants, rules=rules)


def _closed(export: Export) -> list[Argument]:
    """Its arguments, with the present tensors of Python's state as constants."""
    count, lifted = len(export.inputs), export.python.guard.lifted
    written = (x.attribute for x in export.arguments if x.position in export.written)
    name, where = export.python.carried or (next(filter(None, written), None), None)
    if name:
        raise Error(
            f"each call changes {name!r} for the next, and a file holds no Python state",
            where=where,
            hint="make that a buffer; or if it is a cache, call the graph before saving it",
        )
    return [
        replace(x, position=None, constant=lifted[x.position - count].get())
        if x.position is not None and x.position >= count
        else x
        for x in export.arguments
    ]


def _limit(module: ModuleOp, within: Portable) -> None:
    specs = (Expected.of(x, within.inputs).specs.values() for x in (module, within.module))
    for ours, theirs in zip(*specs, strict=True):
        for own, other in zip(ours.shape, theirs.shape, strict=True):
            symbol, wide = (
                ge.symbols(module).get(str(own)),
                ge.symbols(within.module).get(str(other)),
            )
            if symbol and wide:
                (least, most), (floor, ceiling) = symbol.limits, wide.limits
                symbol.least = number(max(least, floor))  # type: ignore[assignment]
                symbol.most = wide.most if most is None or most > (ceiling or most) else symbol.most


def _as_function(
    gm: GraphModule, arguments: Sequence[Argument], count: int
) -> tuple[ModuleOp, list[Tensor], list[int]]:
    """The module, the constants that it takes last, and which of the graph's results it gives."""
    graph, sizes = gm.graph, GuardedSizes()
    pairs = [*zip(graph.find_nodes(op="placeholder"), arguments, strict=True)]
    attributes = (x for x in graph.find_nodes(op="get_attr"))
    held: dict[Node, Any] = {node: x.constant for node, x in pairs}
    held |= {node: operator.attrgetter(str(node.target))(gm) for node in attributes}
    constants = {node: x for node, x in held.items() if isinstance(x, Tensor) and node.users}
    inputs = [node for node, x in pairs if x.position is not None]
    results: Any = graph.output_node().args[0][:count]  # type: ignore[index]
    kept = [i for i, x in enumerate(results) if isinstance(x, Node) and example(x) is not None]
    try:
        for node, argument in pairs:
            if argument.variable and nodes.VARIABLE not in node.meta and node.users:
                raise Unsupported(f"it reads {argument.variable!r}, which is {example(node).dtype}")
        region = _Whole(graph, Specs(sizes, device_of(graph)), [*inputs, *constants]).region
        sizes.assume_guards()
        region.close([results[i] for i in kept], sizes.guards)
    except Unsupported as reason:
        raise Error(str(reason), hint="keep to dense tensors of the supported dtypes") from None
    region.function.detach()
    declarations = [
        *map(sizes.declaration, region.symbols),
        *(x.clone() for x in region.variables.values()),
    ]
    return (
        ModuleOp([*declarations, region.function]),
        [x.detach() for x in constants.values()],
        kept,
    )
