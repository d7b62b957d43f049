"""What a convolution's forward pass saves for its backward pass keeps its channels last.

PyTorch would have it in the input's layout, which costs a conversion on either side.
"""

from collections.abc import Container

from torch import Tensor
from torch.fx import GraphModule, Node

from transroad.frontends.torch import internals, nodes
from transroad.frontends.torch.nodes import aten, example


def save_channels_last(forward: GraphModule) -> set[str]:
    """Gives the names of the tensors that it has changed, which are the same in both graphs."""
    graph, convolved = forward.graph, set[Node]()
    for node in graph.nodes:
        follows = not convolved.isdisjoint(node.all_input_nodes) and not nodes.is_view(node)
        if node.target is aten.convolution.default or (follows and _has_positions(example(node))):
            convolved.add(node)
    output = graph.output_node()
    saved = internals.saved_outputs(graph)
    results = internals.pytree.tree_leaves(output.args[0])
    seen = {
        nodes.owner(x) for at, x in enumerate(results) if at not in saved and isinstance(x, Node)
    }
    names, copies = set(), dict[Node, Node]()
    for position in saved:
        if (node := _unaliased(results[position])) in convolved and node not in seen:
            names.add(results[position].name)
            with graph.inserting_before(output):
                copies[node] = copies.get(node) or _copy(node, _channels_last(example(node)))
            results[position] = copies[node]
    if names:
        output.args = (tuple(results),)
    return names


def expect_channels_last(backward: GraphModule, names: Container[str]) -> None:
    inputs = list(backward.graph.find_nodes(op="placeholder"))
    for node in (x for x in inputs if x.name in names):
        users = list(node.users)
        with backward.graph.inserting_after(inputs[-1]):
            as_traced = _copy(node, example(node))
        node.meta["val"] = _channels_last(example(node))
        for user in users:
            user.replace_input_with(node, as_traced)


def _unaliased(node: Node) -> Node:
    is_alias = node.target in (aten.alias.default, aten.detach.default)
    return _unaliased(nodes.first_operand(node)) if is_alias else node


def _has_positions(value: object) -> bool:
    first = value[0] if isinstance(value, tuple | list) and value else value
    return isinstance(first, Tensor) and first.ndim > 2


def _channels_last(x: Tensor) -> Tensor:
    with internals.fake_mode_of(x):
        return x.new_empty(x.movedim(1, -1).shape).movedim(-1, 1)


def _copy(node: Node, value: Tensor) -> Node:
    """A clone with the strides of `value`. The importer lays a clone out as its example is."""
    copy = node.graph.call_function(aten.clone.default, (node,))
    copy.meta = {"val": value}
    return copy
