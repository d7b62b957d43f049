"""CUDA graphs, built node by node.

No stream is captured, so no other thread is restricted, and a node can be patched.
"""

import weakref
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from cuda.bindings import driver as cu

from transroad.codegen.triton import driver
from transroad.codegen.triton.cuda import CudaLaunch


class CudaGraph:
    def __init__(self, nodes: Sequence[tuple[CudaLaunch, Sequence[int], Collection[int]]]):
        """A node is a launch, its addresses, and the earlier nodes that it follows."""
        self._launches = [launch for launch, _, _ in nodes]
        self._context = self._launches[0].context
        self._rooms = [launch.scratch_bytes for launch in self._launches]
        self._handles: list[Any] = []
        with driver.using(self._context):
            graph = driver.call(cu.cuGraphCreate, 0)
            self._own(cu.cuGraphDestroy, graph)  # a patch names a node of this graph
            self._scratch = [self._allocate(x.scratch_bytes) for x in self._launches]
            for (launch, addresses, follows), scratch in zip(nodes, self._scratch, strict=True):
                after = [self._handles[number] for number in sorted(follows)]
                chain = launch, *(self._launches[number] for number in follows)
                is_early = len(after) == 1 and all(x.may_start_early for x in chain)
                place = (graph, after, len(after)) if after and not is_early else (graph, None, 0)
                self._handles.append(
                    launch.call_with_node(addresses, scratch, cu.cuGraphAddKernelNode, *place)
                    if launch.programs
                    else driver.call(cu.cuGraphAddEmptyNode, *place)
                )
                if is_early:
                    _add_programmatic_edge(graph, after[0], self._handles[-1])
            self._executable = driver.call(cu.cuGraphInstantiate, graph, 0)
            self._own(cu.cuGraphExecDestroy, self._executable)

    def patch(self, changes: Sequence[tuple[int, Sequence[int]]]) -> None:
        """Gives nodes other addresses. What has been queued keeps the old ones."""
        with driver.using(self._context):
            for number, addresses in changes:
                if (launch := self._launches[number]).programs:
                    node = self._executable, self._handles[number]
                    memory = addresses, self._scratch[number]
                    launch.call_with_node(*memory, cu.cuGraphExecKernelNodeSetParams, *node)

    def relaunch(self, launches: Sequence[CudaLaunch]) -> bool:
        """From its next patch on, a node has its launch's function, grid and sizes.

        A launch of no programs is an empty node, and no patch changes a node's kind. Nor does a
        node's scratch memory grow.
        """
        pairs = zip(self._launches, launches, strict=True)
        if any(bool(old.programs) != bool(new.programs) for old, new in pairs):
            return False
        if any(new.scratch_bytes > room for new, room in zip(launches, self._rooms, strict=True)):
            return False
        self._launches = list(launches)
        return True

    def __call__(self, stream: int, addresses: Sequence[int]) -> None:
        # The default stream is the current context's, and a graph would run on any GPU's.
        with driver.using(self._context):
            driver.call(cu.cuGraphLaunch, self._executable, driver.stream_of(stream))

    def _allocate(self, size: int) -> int:
        """A graph's launches never overlap each other, so they share its scratch memory."""
        if not size:
            return 0
        self._own(cu.cuMemFree, address := driver.call(cu.cuMemAlloc, size))
        return int(address)

    def _own(self, destroy: Any, handle: Any) -> None:
        weakref.finalize(self, _destroy, self._context, destroy, handle).atexit = False


def _add_programmatic_edge(graph: Any, first: Any, second: Any) -> None:
    """Programmatic dependent launch: `second` starts once the programs of `first` have ended.

    It then waits, in its first line, until their writes can be seen.
    """
    edge = cu.CUgraphEdgeData()
    edge.type = cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
    edge.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
    add = getattr(cu, "cuGraphAddDependencies_v2", cu.cuGraphAddDependencies)  # before CUDA 13
    driver.call(add, graph, [first], [second], [edge], 1)


def _destroy(context: int, destroy: Any, handle: Any) -> None:
    """The driver lets a launch that is under way finish first."""
    with suppress(driver.DriverError), driver.using(context):
        destroy(handle)
