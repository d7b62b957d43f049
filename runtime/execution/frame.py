"""What one call at a time works in: an arena, and tasks that are bound to it for some shapes."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from transroad.runtime.devices.base import Device, Kernel, Launch
from transroad.runtime.execution.binding import Binding
from transroad.runtime.execution.program import Program
from transroad.support.errors import InputError
from transroad.support.index import evaluate

SHAPES_KEPT = 32
LAUNCHES_KEPT = 1024


class Frame:
    def __init__(self, program: Program, device: Device, uses_graphs: bool = False):
        self.program, self.device, self.uses_graphs = program, device, uses_graphs
        self.arena = self.scratch = self._nothing = device.allocate(0)
        self.bindings: dict[tuple[int, ...], Binding] = {}
        self._recent: deque[tuple[int, ...]] = deque(maxlen=SHAPES_KEPT)
        self._launches: dict[tuple[object, ...], Launch] = {}

    def bind(self, values: tuple[int, ...], inputs: Sequence[Tensor]) -> Binding:
        """Prepares the tasks for these values of the symbols."""
        signature = self.program.signature
        sizes = dict(zip(signature.limits, values, strict=True))
        try:
            signature.check_sizes(sizes)
        except InputError:
            signature.check(inputs, sizes, self.device.place)  # a wrong shape is the better message
            raise
        # Memory that outlives a call must not become an inference tensor.
        with torch.inference_mode(False):
            if (needed := evaluate(self.program.arena_bytes, sizes)) > len(self.arena):
                # With room to spare, a size that creeps up does not move the arena every time.
                grown = max(needed, len(self.arena) * 3 // 2) // 64 * 64
                self.release()
                self.arena = self.device.allocate(grown)
            self.bindings[values] = self._binding_for(values, sizes)
        return self.bindings[values]

    def _binding_for(self, values: tuple[int, ...], sizes: dict[str, int]) -> Binding:
        """A growing cache brings each shape once. So new ones take turns in one binding."""
        if values not in self._recent:
            binding = self.bindings.pop(self._recent[-1], None) if self._recent else None
            self._recent.append(values)
            if binding is not None:
                binding.resize(sizes)
                return binding
        if len(self.bindings) >= SHAPES_KEPT:
            self.bindings.pop(next(iter(self.bindings))).release()
        return Binding(self, sizes)

    def launch(self, kernel: Kernel, *sizes: int) -> Launch:
        """Kept across shapes: when a cache grows, most kernels' sizes stay as they were."""
        if (key := (kernel, *sizes)) not in self._launches:
            if len(self._launches) >= LAUNCHES_KEPT:
                self._launches.clear()
            named = {f"s{position}": size for position, size in enumerate(sizes)}
            self._launches[key] = self.device.bind(kernel, named)
        return self._launches[key]

    def release(self) -> None:
        while self.bindings:
            self.bindings.popitem()[1].release()
        self.arena = self.scratch = self._nothing  # a finalizer calls this, so it allocates nothing
