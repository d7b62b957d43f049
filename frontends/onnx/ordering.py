"""Sorts a graph's nodes. ONNX asks for that of a file, but ONNX Runtime and its tools do not."""

import heapq
from collections import defaultdict
from collections.abc import Iterator

from onnx import GraphProto, NodeProto


def sort_nodes(graph: GraphProto) -> None:
    """Each after those that it reads, in subgraphs too. Nodes that are in order stay so."""
    nodes = list(graph.node)
    writers = {name: at for at, node in enumerate(nodes) for name in node.output if name}
    awaited = [{writers[x] for x in _names_read(node) if x in writers} for node in nodes]
    readers = defaultdict(list)
    for reader, earlier in enumerate(awaited):
        for writer in earlier:
            readers[writer].append(reader)
    order = []
    ready = [at for at, earlier in enumerate(awaited) if not earlier]
    while ready:
        order.append(writer := heapq.heappop(ready))
        for reader in readers[writer]:
            awaited[reader].remove(writer)
            if not awaited[reader]:
                heapq.heappush(ready, reader)
    order += [at for at, earlier in enumerate(awaited) if earlier]  # a cycle, which tracing refuses
    if order != sorted(order):
        graph.CopyFrom(_reordered(graph, order))
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                sort_nodes(attribute.g)


def nodes_in(graph: GraphProto) -> Iterator[NodeProto]:
    """Those of a subgraph come before the node that holds it."""
    for node in graph.node:
        for attribute in node.attribute:
            yield from nodes_in(attribute.g)
        yield node


def _reordered(graph: GraphProto, order: list[int]) -> GraphProto:
    copy = GraphProto()
    copy.CopyFrom(graph)
    copy.ClearField("node")
    copy.node.extend(graph.node[at] for at in order)
    return copy


def _names_read(node: NodeProto) -> Iterator[str]:
    """A subgraph reads those of the graph around it, unless it has its own."""
    yield from node.input
    for inner in (attribute.g for attribute in node.attribute):
        own = {x.name for x in inner.input} | {x.name for x in inner.initializer}
        own.update(name for each in inner.node for name in each.output)
        names = {name for each in inner.node for name in _names_read(each)}
        yield from names.union(x.name for x in inner.output) - own
