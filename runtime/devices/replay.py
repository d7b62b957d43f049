"""Runs a segment as one CUDA graph, from its second call on.

A caller's tensors move, so before each launch the nodes whose addresses have changed are patched.
So are those whose sizes have, which lets one graph serve a cache that grows with each call.
"""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from transroad.runtime.devices.base import LaunchGraph, StreamDevice
from transroad.runtime.devices.streams import CommandBuffer, Launch, LaunchCommand, Stream
from transroad.support.errors import Error


class ReplayDevice(StreamDevice):
    """A device whose `capture` gives a `Replay`, which serves other sizes too."""

    def recapture(
        self, earlier: Callable[[], None], commands: CommandBuffer, scratch: int
    ) -> Callable[[], None]:
        assert isinstance(earlier, Replay)
        earlier.resize(commands)
        return earlier


class Replay:
    def __init__(self, device: StreamDevice, segment: CommandBuffer):
        self._device, self._segment, self._main = device, segment, device.current_stream()
        commands = segment.commands
        # A caller's capture would swallow what other threads queue on a stream that joins it.
        other = device.current_stream if device.is_capturing() else device.stream
        self._streams = [self._main, *(other() for _ in range(max(x.stream for x in commands)))]
        self._wants_graph, self._has_run = segment.may_be_a_graph and len(commands) > 1, False
        self._graph: _PatchedGraph | None = None

    def resize(self, segment: CommandBuffer) -> None:
        """Takes the same commands, for other sizes."""
        self._segment = segment
        if self._graph and not self._graph.resize([x.launch for x in segment.launches]):
            self._graph = None

    def __call__(self) -> None:
        # A graph would never repay its cost for a segment that runs only once.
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
            self._queue()
        except BaseException:  # the streams have not joined, and the call's memory is about to go
            for stream in self._streams[1:] if not self._device.is_capturing() else ():
                stream.synchronize()
            raise
        self._has_run = True

    def _queue(self) -> None:
        for command in self._segment.commands:
            stream = self._streams[command.stream]
            if isinstance(command, LaunchCommand):
                stream.launch(command.launch, self._segment.table, command.slots)
            elif command.is_wait:
                stream.wait(command.event)
            else:
                stream.record(command.event)

    def _build(self) -> _PatchedGraph:
        """Launches become nodes, and streams and events the edges between them."""
        nodes: list[_GraphNode] = []
        tails: dict[int, frozenset[int]] = defaultdict(frozenset)
        events: dict[int, frozenset[int]] = defaultdict(frozenset)
        for command in self._segment.commands:
            if isinstance(command, LaunchCommand):
                nodes.append(_GraphNode(command.launch, command.slots, tails[command.stream]))
                tails[command.stream] = frozenset({len(nodes) - 1})
            elif command.is_wait:
                tails[command.stream] |= events[id(command.event)]
            else:
                events[id(command.event)] = tails[command.stream]
        return _PatchedGraph(self._device, nodes, self._segment.table, self._segment.transient)


class _GraphNode(NamedTuple):
    launch: Launch
    slots: Sequence[int]
    follows: frozenset[int]


class _PatchedGraph:
    """A graph that keeps up with a table of addresses, of which the `transient` slots change."""

    def __init__(
        self,
        device: StreamDevice,
        nodes: Sequence[_GraphNode],
        table: Sequence[int],
        transient: set[int],
    ):
        self._nodes, self._table = nodes, table
        self._users: dict[int, list[int]] = defaultdict(list)
        for number, node in enumerate(nodes):
            for slot in transient.intersection(node.slots):
                self._users[slot].append(number)
        self._held = {slot: table[slot] for slot in self._users}
        self._launches = [node.launch for node in nodes]
        self._patched = [*map(self._addresses, nodes)]
        """The addresses that each node has now."""
        self._stale: set[int] = set()
        self._graph: LaunchGraph = device.graph(
            [(x.launch, own, x.follows) for x, own in zip(nodes, self._patched, strict=True)]
        )

    def resize(self, launches: list[Launch]) -> bool:
        """Any slot may have moved, since offsets in the arena follow the sizes."""
        for number, node in enumerate(self._nodes):
            is_same = launches[number] is self._launches[number]
            if not is_same or self._addresses(node) != self._patched[number]:
                self._stale.add(number)
        self._launches = launches
        return self._graph.relaunch(launches)

    def launch(self, stream: Stream) -> None:
        table = self._table
        if moved := [slot for slot, address in self._held.items() if table[slot] != address]:
            self._stale.update(number for slot in moved for number in self._users[slot])
            self._held |= {slot: table[slot] for slot in moved}
        if self._stale:  # they stay so until the patch is whole, whatever interrupts it
            changes = [(x, self._addresses(self._nodes[x])) for x in sorted(self._stale)]
            self._graph.patch(changes)
            for number, addresses in changes:
                self._patched[number] = addresses
            self._stale.clear()
        stream.launch(self._graph, table, ())

    def _addresses(self, node: _GraphNode) -> list[int]:
        return [self._table[slot] for slot in node.slots]
