"""From a functional ATen graph to ge functions, and the glue that joins them.

Each node goes the first of three ways that can take it: it is lowered to ge ops, it becomes a
`ge.library` op, or it ends the current function and runs in the glue. Functions deal in values
alone, so the aliasing that a caller can see is also left to the glue.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from xdsl.dialects.builtin import ModuleOp, StringAttr

from transroad.dialects.syntax import SymbolNames, show_location
from transroad.frontends.source import Fallback, Function
from transroad.frontends.torch import nodes
from transroad.frontends.torch.importing.glue import Glue
from transroad.frontends.torch.importing.subgraph import Subgraph
from transroad.frontends.torch.internals import pytree
from transroad.frontends.torch.nodes import Unsupported, aten, example
from transroad.frontends.torch.provenance import location_of, operator_of
from transroad.frontends.torch.sizes import Symbolic, SympyShapeEnv, input_symbols
from transroad.frontends.torch.specs import Specs
from transroad.support.errors import Error
from transroad.support.utils.collector import collector_paused

Constants = Mapping[Symbolic, int]


@dataclass(frozen=True)
class Imported:
    module: ModuleOp
    """Has `@main`, or `@part0`, `@part1` and so on. A graph of views has no function."""
    fallbacks: Sequence[Fallback]
    device: torch.device
    link: Callable[[Mapping[str, Function]], Callable[..., Any]]
    """Gives the whole graph as a callable, from a callable for each function of the module."""
    constants: Constants
    """The symbols that it holds for just one value of."""


@collector_paused()
def import_graph(
    gm: GraphModule, *, strict: bool, guard: bool = True, constants: Constants | None = None
) -> Imported:
    """Import a graph from `capture`. With `strict`, a fallback is an error.

    Symbols that an operator needs as constants take their values from `constants`, or else from
    tracing. PyTorch then guards on them, unless `guard` is off and the caller sees to it.
    """
    if constants is None:
        partition, constants = _specialised(gm.graph, guard)
    else:
        partition = Partition(gm.graph, Specs(SympyShapeEnv(constants), device_of(gm.graph)))
    specs = partition.specs
    if strict and partition.fallbacks:
        raise _refusal(partition.fallbacks)
    steps = partition.finish()
    regions = [step for step in steps if isinstance(step, Subgraph)]
    symbols = sorted({name for region in regions for name in region.symbols})
    module = ModuleOp([*map(specs.sizes.declaration, symbols)])
    variables = {name: op for region in regions for name, op in region.variables.items()}
    module.body.block.add_ops(op.clone() for op in variables.values())
    for number, region in enumerate(regions):
        region.function.detach()
        name = f"part{number}" if len(regions) > 1 else "main"
        region.function.sym_name = StringAttr(SymbolNames(module).free(name))
        module.body.block.add_op(region.function)
    link = Glue(gm, steps, specs).link
    return Imported(module, partition.fallbacks, specs.device, link, constants)


def _specialised(graph: Graph, guard: bool) -> tuple["Partition", Constants]:
    sources = input_symbols(graph)
    constants: dict[Symbolic, int] = {}
    while True:
        sizes = SympyShapeEnv(constants)
        partition = Partition(graph, Specs(sizes, device_of(graph)))
        wanted = {x for symbols in sizes.wanted if symbols <= sources.keys() for x in symbols}
        if not wanted:
            return partition, constants
        for symbol in sorted(wanted, key=str):
            size = sources[symbol][0]
            constants[symbol] = int(size if guard else size.node.hint)


class Partition:
    """A graph as steps: regions, and between them the nodes that the glue runs."""

    new_region = Subgraph

    def __init__(self, graph: Graph, specs: Specs, inputs: Sequence[Node] = ()):
        """The first region takes these `inputs` first, whether it uses them or not."""
        self.graph, self.specs = graph, specs
        self.steps: list[Subgraph | Node] = []
        self.fallbacks: list[Fallback] = []
        self.views: set[Node] = set()
        self.assertions: list[Node] = []
        self.mutated = nodes.mutated_inputs(graph)
        self.writes = bool(
            self.mutated or graph.find_nodes(op="call_function", target=nodes.gradient)
        )
        self.storage_matters = any(map(nodes.reads_storage, graph.nodes))
        self.region = self.new_region(specs, self.views, self.mutated)
        for node in graph.find_nodes(op="placeholder"):
            specs.sizes.learn(example(node))
        for node in inputs:
            self.region.declare(node)
        for node in filter(nodes.is_work, graph.nodes):
            self._place(node)
        self._end_region()

    def finish(self) -> list[Subgraph | Node]:
        """The steps, once each region returns just what the later ones need."""
        outputs = self.graph.output_node().all_input_nodes
        sharers = Counter(map(nodes.owner, outputs))
        needed: set[Node] = set()
        for step in reversed(self.steps):
            if isinstance(step, Node):
                needed.update(map(nodes.owner, step.all_input_nodes))
                continue
            for node in outputs:
                if (owner := nodes.owner(node)) in step.results:
                    # A view that shares its memory with nothing else may as well be a tensor.
                    is_alone = sharers[owner] == 1 and owner not in needed and node in step.results
                    needed.add(node if is_alone and self.specs.is_compact(example(node)) else owner)
            step.finish(needed)
            needed.update(map(nodes.owner, step.inputs))
        return [step for step in self.steps if isinstance(step, Node) or not step.is_empty]

    def _place(self, node: Node) -> None:
        if nodes.is_assertion(node) and self.writes:  # it must fail before any of them
            with suppress(Unsupported):
                return self.region.check(node)
        if (
            nodes.is_assertion(node)
            and nodes.owner(nodes.first_operand(node)) in self.region.results
        ):
            self.assertions.append(node)  # It is asynchronous, so it can wait for the region's end.
            return
        try:
            self._lower(node)
        except Unsupported as refusal:
            if nodes.gives_tensors(node):
                where = show_location(location_of(node))
                self.fallbacks.append(Fallback(operator_of(node), str(refusal), where))
            if not self._call_library(node):
                self._leave_to_glue(node)

    def _lower(self, node: Node) -> None:
        if node.target is aten.copy_.default:
            target = nodes.first_operand(node)
            is_aliased = any(isinstance(x, Node) and nodes.owner(x) is target for x in self.steps)
            if target not in self.mutated or is_aliased:
                raise Unsupported("it writes to a tensor that is also seen through other strides")
            self.region.assign(node)
            return
        if node.target is nodes.gradient:
            self.region.hand_over(node)
            return
        self._check_storage(node)
        self.region.lower(node)
        if nodes.is_view(node):
            self.views.add(node)

    def _call_library(self, node: Node) -> bool:
        with suppress(Unsupported):
            self._check_storage(node)
            self.region.call_library(node)
            return True
        return False

    def _check_storage(self, node: Node) -> None:
        """A function's results are compact, so nothing may count on the gaps between elements."""
        if self.storage_matters and not nodes.is_view(node):
            tensors = [x for x in pytree.tree_leaves(example(node)) if isinstance(x, Tensor)]
            if not all(map(self.specs.is_compact, tensors)):
                raise Unsupported("the graph may read the memory around its result")

    def _leave_to_glue(self, node: Node) -> None:
        # Checks on numbers can run ahead of the open region, and so need not end it.
        if any(map(nodes.gives_tensors, (node, *node.all_input_nodes))):
            self._end_region()
        self.steps.append(node)
        self.specs.sizes.learn(example(node))

    def _end_region(self) -> None:
        self.steps += [self.region, *self.assertions]
        self.region, self.assertions = self.new_region(self.specs, self.views, self.mutated), []


def device_of(graph: Graph) -> torch.device:
    """The accelerator, if the graph uses one."""
    tensors = (x for node in graph.nodes for x in pytree.tree_leaves(example(node)))
    devices = (x.device for x in tensors if isinstance(x, Tensor))
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def _refusal(fallbacks: Sequence[Fallback]) -> Error:
    first = fallbacks[0]
    hint = "without strict=True, it runs through PyTorch"
    if others := sorted({fallback.operator for fallback in fallbacks} - {first.operator}):
        hint += f", as would {', '.join(others)}"
    return Error(f"cannot compile {first.operator}: {first.reason}", where=first.where, hint=hint)
