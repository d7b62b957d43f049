"""From a functional ATen graph to ge functions, and the glue that joins them.

Each node goes the first of three ways that can take it: it is lowered to ge ops, it becomes a
`ge.library` op, or it ends the current function and runs in the glue. Functions deal in values
alone, so the aliasing that a caller can see is also left to the glue. A standalone graph, which is
what a file holds, has only the first two ways.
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

from transroad.dialects import ge
from transroad.dialects.syntax import SymbolNames, number, show_location
from transroad.frontends.source import Fallback, Function
from transroad.frontends.torch import nodes
from transroad.frontends.torch.importing.control import HIGHER_ORDER
from transroad.frontends.torch.importing.glue import Glue
from transroad.frontends.torch.importing.subgraph import Subgraph
from transroad.frontends.torch.internals import hint_of, pytree
from transroad.frontends.torch.nodes import Unsupported, aten, example
from transroad.frontends.torch.provenance import location_of, operator_of
from transroad.frontends.torch.sizes import Symbolic, SympyShapeEnv, input_symbols
from transroad.frontends.torch.specs import Specs
from transroad.support.errors import Error
from transroad.support.shape_env import ShapeEnv, SymbolInfo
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
    """The symbols that it is specialised on, with their values."""


@collector_paused()
def import_graph(
    gm: GraphModule, *, strict: bool, guard: bool = True, constants: Constants | None = None
) -> Imported:
    """Import a graph from `capture`. With `strict`, a fallback is an error.

    Symbols that an operator needs as constants take their values from `constants`, or else from
    tracing. PyTorch then guards on them, unless `guard` is off and the caller sees to it.
    """
    if constants is None:
        partition, constants = _specialised(gm.graph, guard, strict)
    else:
        sizes = SympyShapeEnv(constants)
        partition = Partition(gm.graph, Specs(sizes, device_of(gm.graph), not strict))
    specs = partition.specs
    if strict and partition.fallbacks:
        raise _refusal(partition.fallbacks)
    steps = partition.finish()
    module = _module_of([step for step in steps if isinstance(step, Subgraph)], specs.sizes)
    link = Glue(gm, steps, specs).link
    return Imported(module, partition.fallbacks, specs.device, link, constants)


def import_standalone(graph: Graph, inputs: Sequence[Node], outputs: Sequence[Node]) -> ModuleOp:
    """As one function of just these inputs. A node that would need glue is an error."""
    sizes = SympyShapeEnv(is_standalone=True)
    subgraph = Partition(graph, Specs(sizes, device_of(graph)), inputs).subgraph
    sizes.take_torch_guards()
    subgraph.finish_standalone(outputs)
    return _module_of([subgraph], sizes)


def _module_of(subgraphs: Sequence[Subgraph], sizes: ShapeEnv) -> ModuleOp:
    symbols = sorted({name for subgraph in subgraphs for name in subgraph.symbols})
    module = ModuleOp([_symbol_op(name, sizes.symbols[name]) for name in symbols])
    variables = {name: op for subgraph in subgraphs for name, op in subgraph.variables.items()}
    module.body.block.add_ops(op.clone() for op in variables.values())
    for position, subgraph in enumerate(subgraphs):
        subgraph.function.detach()
        name = f"part{position}" if len(subgraphs) > 1 else "main"
        subgraph.function.sym_name = StringAttr(SymbolNames(module).free(name))
        module.body.block.add_op(subgraph.function)
    return module


def _symbol_op(name: str, info: SymbolInfo) -> ge.SymbolOp:
    return ge.SymbolOp.of(
        symbol=StringAttr(name),
        least=number(info.least) if info.least else None,
        most=None if info.most is None else number(info.most),
        typical=number(info.hint),
    )


def _specialised(graph: Graph, guard: bool, strict: bool) -> tuple["Partition", Constants]:
    """Imports again and again, until no lowering wants another symbol as a constant."""
    sources = input_symbols(graph)
    constants: dict[Symbolic, int] = {}
    while True:
        sizes = SympyShapeEnv(constants)
        partition = Partition(graph, Specs(sizes, device_of(graph), not strict))
        wanted = {x for symbols in sizes.wanted if symbols <= sources.keys() for x in symbols}
        if not wanted:
            return partition, constants
        for symbol in sorted(wanted, key=str):
            size, _ = sources[symbol]
            constants[symbol] = int(size if guard else hint_of(size))  # `int` adds the guard


class Partition:
    """A graph as steps: subgraphs, and between them the nodes that the glue runs.

    A standalone graph has no steps. All of it stays in the first `subgraph`.
    """

    def __init__(self, graph: Graph, specs: Specs, inputs: Sequence[Node] = ()):
        """The first subgraph takes these `inputs` first, whether it uses them or not."""
        self.graph = graph
        self.specs = specs
        self.is_standalone = specs.sizes.is_standalone
        self.steps: list[Subgraph | Node] = []
        self.fallbacks: list[Fallback] = []
        self.views: set[Node] = set()
        self.assertions: list[Node] = []
        self.mutated = nodes.mutated_inputs(graph)
        gradients = graph.find_nodes(op="call_function", target=nodes.gradient)
        self.writes = bool(self.mutated or gradients)
        self.storage_matters = any(map(nodes.reads_storage, graph.nodes))
        self.subgraph = Subgraph(specs, self.views, self.mutated)
        for node in graph.find_nodes(op="placeholder"):
            specs.sizes.learn(example(node))
        for node in inputs:
            self.subgraph.declare(node)
        for node in filter(nodes.is_work, graph.nodes):
            self._place(node)
        if not self.is_standalone:
            self._end_subgraph()

    def finish(self) -> list[Subgraph | Node]:
        """The steps, once each subgraph returns just what the later ones need."""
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
        if nodes.is_assertion(node) and self._place_assertion(node):
            return
        if not self._place_in_subgraph(node):
            self._leave_to_glue(node)

    def _place_in_subgraph(self, node: Node) -> bool:
        before = len(self.fallbacks)
        try:
            self._lower(node)
        except Unsupported as refusal:
            del self.fallbacks[before:]  # those of its nested graphs
            if nodes.gives_tensors(node):
                where = show_location(location_of(node))
                self.fallbacks.append(Fallback(operator_of(node), str(refusal), where))
            return self._call_library(node)
        return True

    def _place_nested(self, node: Node) -> None:
        if nodes.is_assertion(node):
            self.subgraph.check(node)
        elif nodes.reads_storage(node) or not self._place_in_subgraph(node):
            raise Unsupported(f"its {operator_of(node)} needs Python around it")

    def _place_assertion(self, node: Node) -> bool:
        """False if it is to be placed like any other node."""
        if self.is_standalone:
            self.subgraph.check(node)
            return True
        if self.writes:  # it must fail before any write
            with suppress(Unsupported):
                self.subgraph.check(node)
                return True
        if nodes.owner(nodes.first_operand(node)) in self.subgraph.results:
            self.assertions.append(node)  # it is asynchronous, so it can follow the subgraph
            return True
        return False

    def _lower(self, node: Node) -> None:
        if node.target is aten.copy_.default:
            target = nodes.first_operand(node)
            is_aliased = any(isinstance(x, Node) and nodes.owner(x) is target for x in self.steps)
            if target not in self.mutated or is_aliased:
                raise Unsupported("it writes to a tensor that is also seen through other strides")
            self.subgraph.assign(node)
            return
        if node.target is nodes.gradient:
            self.subgraph.add_gradient(node)
            return
        if node.target is nodes.barrier:
            self.subgraph.add_barrier(node)
            return
        if nodes.is_item(node):
            self.subgraph.lower_item(node)
            return
        if node.target is aten._assert_scalar.default and self._reads_bound(node):
            self.subgraph.check_sizes(node)
            return
        if node.target is aten.sym_constrain_range_for_size.default and self._reads_bound(node):
            return  # a symbol's range is checked where it is bound
        self._check_storage(node)
        if operator_of(node) in HIGHER_ORDER:
            self.subgraph.lower_higher_order(node, self._place_nested)
            return
        self.subgraph.lower(node)
        if nodes.is_view(node):
            self.views.add(node)

    def _reads_bound(self, node: Node) -> bool:
        return any(self.specs.sizes.reads_bound(example(x)) for x in node.all_input_nodes)

    def _call_library(self, node: Node) -> bool:
        with suppress(Unsupported):
            self._check_storage(node)
            self.subgraph.call_library(node)
            return True
        return False

    def _check_storage(self, node: Node) -> None:
        """A function's results are compact, so nothing may count on the gaps between elements."""
        if self.storage_matters and not nodes.is_view(node):
            tensors = [x for x in pytree.tree_leaves(example(node)) if isinstance(x, Tensor)]
            if not all(map(self.specs.is_compact, tensors)):
                raise Unsupported("the graph may read the memory around its result")

    def _leave_to_glue(self, node: Node) -> None:
        # A node with no tensors is a check on numbers. It can run ahead of the open subgraph, and
        # a standalone graph has it among its guards.
        has_tensors = any(map(nodes.gives_tensors, (node, *node.all_input_nodes)))
        has_tensors |= self._reads_bound(node)
        if self.is_standalone:
            if has_tensors:
                raise self._needs_glue(node)
            return
        if has_tensors:
            self._end_subgraph()
        self.steps.append(node)
        self.specs.sizes.learn(example(node))

    def _needs_glue(self, node: Node) -> Error:
        reason = self.fallbacks[-1].reason if nodes.gives_tensors(node) else "it gives no tensor"
        return Error(
            f"{operator_of(node)} needs Python around it: {reason}",
            where=show_location(location_of(node)),
            hint="write the model without it, or run that part outside the graph",
        )

    def _end_subgraph(self) -> None:
        self.steps += [self.subgraph, *self.assertions]
        self.subgraph = Subgraph(self.specs, self.views, self.mutated)
        self.assertions = []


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
