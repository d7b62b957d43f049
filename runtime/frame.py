"""What one call at a time works in: an arena, and tasks that are bound to it for some shapes."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from transroad.runtime.binding import Binding
from transroad.runtime.devices.base import Device
from transroad.runtime.program import Program
from transroad.support.index import evaluate

SHAPES_KEPT = 32


class Frame:
    def __init__(self, program: Program, device: Device):
        self.program, self.device = program, device
        self.arena = self.scratch = self._nothing = device.allocate(0)
        self.bindings: dict[tuple[int, ...], Binding] = {}

    def bind(self, values: tuple[int, ...], inputs: Sequence[Tensor]) -> Binding:
        """Prepares the tasks for these values of the symbols."""
        signature = self.program.signature
        sizes = dict(zip(signature.limits, values, strict=True))
        signature.check(inputs, sizes, self.device.place)
        signature.check_sizes(sizes)
        # Memory that outlives a call must not become an inference tensor.
        with torch.inference_mode(False):
            if (needed := evaluate(self.program.arena_bytes, sizes)) > len(self.arena):
                # With room to spare, a size that creeps up does not move the arena every time.
                grown = max(needed, len(self.arena) * 3 // 2) // 64 * 64
                self.release()
                self.arena = self.device.allocate(grown)
            elif len(self.bindings) >= SHAPES_KEPT:
                self.bindings.pop(next(iter(self.bindings))).release()
            self.bindings[values] = Binding(self, sizes)
        return self.bindings[values]

    def release(self) -> None:
        while self.bindings:
            self.bindings.popitem()[1].release()
        self.arena = self.scratch = self._nothing  # a finalizer calls this, so it allocates nothing
