"""A stand-in for a GPU: interpreted kernels on host memory, queued on streams.

Nothing runs until the host waits for it, and then streams take turns at random. So a missing event
shows as a wrong result, with no GPU.
"""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from threading import RLock

import torch

from transroad.runtime.devices.base import LaunchGraph, Nodes
from transroad.runtime.devices.replay import Replay, ReplayDevice
from transroad.runtime.devices.streams import CommandBuffer, Event, Launch, Stream
from transroad.support.errors import InternalError


@dataclass
class _QueuedWork:
    run: Callable[[], object] = lambda: None
    after: _QueuedWork | None = None
    is_done: bool = False


@dataclass
class SimulatedEvent:
    latest: _QueuedWork | None = None


class SimulatedStream(Stream):
    def __init__(self, device: SimulatedDevice):
        self._device = device

    def launch(self, launch: Launch, table: Sequence[int], slots: Sequence[int]) -> None:
        self.submit(partial(launch, 0, [table[slot] for slot in slots]))

    def submit(self, work: Callable[[], object]) -> None:
        self._device.enqueue(self, _QueuedWork(work))

    def record(self, event: Event) -> None:
        event.latest = _QueuedWork()
        self._device.enqueue(self, event.latest)

    def wait(self, event: Event) -> None:
        self._device.enqueue(self, _QueuedWork(after=event.latest))

    def synchronize(self) -> None:
        self._device.drain(self)


class SimulatedGraph:
    """Runs its nodes in any order that their edges allow."""

    def __init__(self, nodes: Nodes, chance: random.Random):
        self._nodes, self._random = nodes, chance
        self._launches: Sequence[Launch] = [launch for launch, _, _ in nodes]
        self._work = {number: node[:2] for number, node in enumerate(nodes)}

    def patch(self, changes: Sequence[tuple[int, Sequence[int]]]) -> None:
        self._work |= {number: (self._launches[number], new) for number, new in changes}

    def relaunch(self, launches: Sequence[Launch]) -> bool:
        self._launches = launches
        return True

    def __call__(self, stream: int, addresses: Sequence[int]) -> None:
        waiting = dict(enumerate(follows for _, _, follows in self._nodes))
        while waiting:
            ready = [number for number, x in waiting.items() if waiting.keys().isdisjoint(x)]
            del waiting[number := self._random.choice(ready)]
            launch, addresses = self._work[number]
            launch(stream, addresses)


class _SimulatedReplay(Replay):
    _device: SimulatedDevice

    def __call__(self) -> None:
        with self._device.lock:
            super().__call__()
            self._main.synchronize()  # PyTorch reads host memory without asking a stream


class SimulatedDevice(ReplayDevice):
    place = torch.device("cpu")

    def __init__(self, seed: int = 0):
        self.lock = RLock()
        self._random = random.Random(seed)
        self._queues: dict[Stream, deque[_QueuedWork]] = {}
        self._main = SimulatedStream(self)

    def current_stream(self) -> Stream:
        return self._main

    def stream(self) -> Stream:
        return SimulatedStream(self)

    def event(self) -> Event:
        return SimulatedEvent()

    def graph(self, nodes: Nodes) -> LaunchGraph:
        return SimulatedGraph(nodes, self._random)

    def capture(self, commands: CommandBuffer, scratch: int) -> Callable[[], None]:
        return _SimulatedReplay(self, commands)

    def enqueue(self, stream: Stream, work: _QueuedWork) -> None:
        with self.lock:
            self._queues.setdefault(stream, deque()).append(work)

    def drain(self, stream: Stream) -> None:
        """Runs work of any stream that is free to go on, until `stream` has none left."""
        with self.lock:
            try:
                while stream in self._queues:
                    self._step()
            except BaseException:
                self._queues.clear()  # what is queued may point at memory that is about to go
                raise

    def _step(self) -> None:
        heads = {stream: queue[0] for stream, queue in self._queues.items()}
        ready = [stream for stream, work in heads.items() if not work.after or work.after.is_done]
        if not ready:
            raise InternalError("every stream waits for another")
        stream = self._random.choice(ready)
        work = self._queues[stream].popleft()
        if not self._queues[stream]:
            del self._queues[stream]
        work.run()
        work.is_done = True
