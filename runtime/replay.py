"""Replays a segment on a device whose recordings hold addresses.

A recording cannot be patched, and a caller's tensors move. Most of them, such as weights, stay
where they are, so there is a recording for each set of addresses that comes up twice. When the sets
keep changing, the tensors that move most get a fixed place, and are copied to and from it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from transroad.runtime.binding import Binding
    from transroad.runtime.devices.base import Stream, StreamDevice
    from transroad.runtime.tasks import SegmentTask

RECORDINGS_KEPT = 4


class Replay:
    def __init__(self, device: StreamDevice, tasks: Sequence[SegmentTask], binding: Binding):
        self._device, self._tasks, self._binding = device, tasks, binding
        self._main = device.current_stream()
        others = (device.stream() for _ in range(max(task.stream for task in tasks)))
        self._streams = [self._main, *others]
        self._written: set[int] = set()
        self._needed: set[int] = set()
        """The slots whose earlier contents the segment uses."""
        for task in tasks:
            self._needed |= {*task.reads, *(task.writes if task.is_partial else ())} - self._written
            self._written.update(task.writes)
        self._moving = sorted((self._needed | self._written) & binding.program.passing)
        self._fixed: dict[int, Tensor] = {}
        self._recordings: dict[tuple[int, ...], Callable[[], None] | None] = {}

    def __call__(self) -> None:
        binding, table = self._binding, self._binding.table
        key = tuple([table[slot] for slot in self._moving])
        if key not in self._recordings and len(self._recordings) >= RECORDINGS_KEPT:
            self._fix_the_most_restless([*self._recordings, key])
            key = tuple([table[slot] for slot in self._moving])
        for slot, fixed in self._fixed.items():
            table[slot] = fixed.data_ptr()
            if slot in self._needed:
                self._main.submit(partial(binding.form(slot).fill, fixed, binding.tensor(slot)))
        self._run(key)
        for slot, fixed in self._fixed.items():
            table[slot] = (tensor := binding.tensor(slot)).data_ptr()
            if slot in self._written:
                self._main.submit(partial(binding.form(slot).fill, tensor, fixed))

    def _run(self, key: tuple[int, ...]) -> None:
        device = self._device
        # The first run is never recorded, since it may have to compile and load kernels.
        if key in self._recordings and not device.is_recording():
            recording = self._recordings[key] or device.record(self._distribute, len(self._streams))
            self._recordings[key] = recording
            recording()
            return
        try:
            self._distribute(self._streams)
        except BaseException:  # the streams have not joined, and the call's memory is about to go
            for stream in self._streams:
                stream.synchronize()
            raise
        self._recordings.setdefault(key, None)

    def _distribute(self, streams: Sequence[Stream]) -> None:
        for task in self._tasks:
            task.distribute(streams[task.stream])

    def _fix_the_most_restless(self, keys: Sequence[tuple[int, ...]]) -> None:
        places = [len(set(addresses)) for addresses in zip(*keys, strict=True)]
        most = max(places)
        chosen = [slot for slot, n in zip(self._moving, places, strict=True) if n == most]
        self._fixed |= {slot: self._binding.spare(slot) for slot in chosen}
        self._moving = [slot for slot in self._moving if slot not in self._fixed]
        self._recordings.clear()
