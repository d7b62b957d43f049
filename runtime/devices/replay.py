"""Runs a segment as one CUDA graph, from its second call on.

A caller's tensors move, so before each launch the nodes whose addresses have changed are patched.
"""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from transroad.runtime.devices.base import Event, Launch, LaunchGraph, Stream, StreamDevice
from transroad.support.errors import Error, InternalError

if TYPE_CHECKING:
    from transroad.runtime.execution.binding import Binding
    from transroad.runtime.execution.tasks import SegmentTask


class Replay:
    def __init__(self, device: StreamDevice, tasks: Sequence[SegmentTask], binding: Binding):
        self._device, self._tasks, self._table = device, tasks, binding.table
        self._passing, self._main = binding.program.passing, device.current_stream()
        # A caller's capture would swallow what other threads queue on a stream that joins it.
        other = device.current_stream if device.is_capturing() else device.stream
        self._streams = [self._main, *(other() for _ in range(max(x.stream for x in tasks)))]
        self._wants_graph, self._has_run = binding.uses_graphs and len(tasks) > 1, False
        self._graph: _PatchedGraph | None = None

    def __call__(self) -> None:
        # Many shapes come only once, and a graph for them would never repay its cost.
        if self._wants_graph and self._has_run:
            try:
                self._graph = self._graph or self._build()
                self._graph.launch(self._main)
                return
            except Error as error:  # nothing has been queued
                self._wants_graph, self._graph = False, None
                message = f"kernels are launched one by one, since {error.message}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
        try:
            self._distribute(self._streams)
        except BaseException:  # the streams have not joined, and the call's memory is about to go
            for stream in self._streams[1:] if not self._device.is_capturing() else ():
                stream.synchronize()
            raise
        self._has_run = True

    def _distribute(self, streams: Sequence[Stream]) -> None:
        for task in self._tasks:
            task.distribute(streams[task.stream])

    def _build(self) -> _PatchedGraph:
        nodes: list[_GraphNode] = []
        events: dict[int, frozenset[int]] = {}
        self._distribute([_Recorder(nodes, events) for _ in self._streams])
        return _PatchedGraph(self._device, nodes, self._table, self._passing)


class _GraphNode(NamedTuple):
    launch: Launch
    slots: Sequence[int]
    follows: frozenset[int]


class _PatchedGraph:
    """A graph that keeps up with a table of addresses, of which the `passing` slots change."""

    def __init__(
        self,
        device: StreamDevice,
        nodes: Sequence[_GraphNode],
        table: Sequence[int],
        passing: set[int],
    ):
        self._nodes, self._table = nodes, table
        self._users: dict[int, list[int]] = defaultdict(list)
        for number, node in enumerate(nodes):
            for slot in passing.intersection(node.slots):
                self._users[slot].append(number)
        self._held = {slot: table[slot] for slot in self._users}
        self._graph: LaunchGraph = device.graph(
            [(node.launch, self._addresses(node), node.follows) for node in nodes]
        )

    def launch(self, stream: Stream) -> None:
        table = self._table
        if moved := [slot for slot, address in self._held.items() if table[slot] != address]:
            self._held |= dict.fromkeys(moved, -1)  # an interrupt leaves them unknown
            stale = sorted({number for slot in moved for number in self._users[slot]})
            self._graph.patch([(number, self._addresses(self._nodes[number])) for number in stale])
            self._held |= {slot: table[slot] for slot in moved}
        stream.launch(self._graph, table, ())

    def _addresses(self, node: _GraphNode) -> list[int]:
        return [self._table[slot] for slot in node.slots]


class _Recorder(Stream):
    """Runs nothing. It turns launches into nodes, and events into the edges between them."""

    def __init__(self, nodes: list[_GraphNode], events: dict[int, frozenset[int]]):
        self._nodes, self._events, self._last = nodes, events, frozenset[int]()

    def launch(self, launch: Launch, table: Sequence[int], slots: Sequence[int]) -> None:
        self._nodes.append(_GraphNode(launch, slots, self._last))
        self._last = frozenset({len(self._nodes) - 1})

    def record(self, event: Event) -> None:
        self._events[id(event)] = self._last

    def wait(self, event: Event) -> None:
        self._last |= self._events.get(id(event), frozenset())

    def submit(self, work: Callable[[], object]) -> None:
        raise InternalError("a segment holds only kernels and events")

    def synchronize(self) -> None:
        pass
