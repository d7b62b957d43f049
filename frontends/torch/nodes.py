"""What kind of thing an FX node is."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from transroad.frontends.torch.internals import OpOverload, pytree, saved_outputs, schema

aten = torch.ops.aten

_SIZE_QUERIES = frozenset({aten.sym_size, aten.sym_stride, aten.sym_numel, aten.sym_storage_offset})
_STORAGE_READERS = ("as_strided", "resize", "set")
NUMBERS = (bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat)

VARIABLE = "transroad_variable"
"""The key in a placeholder's `meta` for the name of the variable that it stands for."""


def gradient(variable: Tensor, value: Tensor, *rows: Tensor) -> None:
    """The target of a node that stands for `ge.gradient`. It is never called."""


def barrier(value: Tensor) -> Tensor:
    """The target of a node that stands for `ge.optimization_barrier`."""
    return value.clone()


class Unsupported(Exception):
    """A node cannot be imported in the way that was tried. The message is the reason."""


def example(node: Node) -> Any:
    """The fake tensors and symbolic numbers that `node` gave when it was traced."""
    return node.meta.get("val")


def gives_tensors(node: Node) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(example(node)))


def is_size_query(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target.overloadpacket in _SIZE_QUERIES


def is_item(node: Node) -> bool:
    return node.target is aten._local_scalar_dense.default


def is_arithmetic(node: Node) -> bool:
    """Whether `node` computes a number from sizes and other numbers."""
    is_plain = all(isinstance(example(x), NUMBERS) for x in (node, *node.all_input_nodes))
    return is_size_query(node) or (is_plain and not isinstance(node.target, OpOverload))


def is_work(node: Node) -> bool:
    """Whether `node` is imported in program order. Other nodes are computed where they are used."""
    is_free = node.target in (operator.getitem, aten._assert_tensor_metadata.default)
    return node.op == "call_function" and not is_free and not is_arithmetic(node)


def is_differentiated(graph: Graph) -> bool:
    """Whether it is a forward pass that a backward pass will follow, or holds both."""
    return bool(saved_outputs(graph) or graph.find_nodes(op="call_function", target=gradient))


def is_assertion(node: Node) -> bool:
    return node.target in (aten._assert_async.default, aten._assert_async.msg)


def is_view(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and bool(node.target.is_view)


def reads_storage(node: Node) -> bool:
    """Whether the result depends on the memory around its operand's elements."""
    if not isinstance(node.target, OpOverload):
        return False
    name = node.target.overloadpacket.__name__
    return any(name == stem or name.startswith(f"{stem}_") for stem in _STORAGE_READERS)


def first_operand(node: Node) -> Node:
    assert isinstance(node.args[0], Node)
    return node.args[0]


def schema_arguments(node: Node) -> list[tuple[str, Any]]:
    """The type and value of each of an operator's arguments, given or not."""
    assert isinstance(node.target, OpOverload)
    declared = schema(node.target).arguments
    given = dict(zip((argument.name for argument in declared), node.args, strict=False))
    given.update(node.kwargs)
    return [(str(a.type), given.get(a.name, a.default_value)) for a in declared]


def mutated_inputs(graph: Graph) -> set[Node]:
    """A functional graph writes them with `copy_` nodes at its end."""
    copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
    return {node.args[0] for node in copies if node.args[0].op == "placeholder"}


def producer(node: Node) -> Node:
    """The operator that gave this tensor, alone or as one of several."""
    return first_operand(node) if node.target is operator.getitem else node


def owner(node: Node) -> Node:
    """The tensor in whose memory this one lies."""
    while is_view(producer(node)) or node.target is aten.copy_.default:
        node = first_operand(producer(node))
    return node


def used_results(node: Node) -> dict[Node, int]:
    """The nodes that stand for the tensors that `node` gives, each with its position."""
    if isinstance(example(node), Tensor):
        return {node: 0}
    is_flat = isinstance(example(node), list | tuple) and not any(
        isinstance(result, list | tuple) for result in example(node)
    )
    if not is_flat or any(user.target is not operator.getitem for user in node.users):
        raise Unsupported("its results are not plain tensors")
    positions: dict[Node, Any] = {user: user.args[1] for user in node.users if user.users}
    return {user: position for user, position in positions.items() if example(user) is not None}
