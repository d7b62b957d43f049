"""What one call at a time works in: an arena, and tasks that are bound to it for some shapes."""

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from transroad.runtime.devices.base import Device
from transroad.runtime.execution.binding import Binding
from transroad.runtime.execution.program import Program
from transroad.runtime.execution.workspace import Workspace
from transroad.support.errors import InputError
from transroad.support.index import evaluate
from transroad.support.utils.bounded_cache import BoundedCache

SHAPES_KEPT = 32


class _Bindings(BoundedCache[tuple[int, ...], Binding]):
    def evicted(self, value: Binding) -> None:
        value.release()


class Frame:
    def __init__(self, program: Program, device: Device, uses_graphs: bool = False):
        self.program, self.device, self.uses_graphs = program, device, uses_graphs
        self.workspace, self.bindings = Workspace(device), _Bindings(SHAPES_KEPT)
        self._recent: deque[tuple[int, ...]] = deque(maxlen=SHAPES_KEPT)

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
            needed, held = (
                evaluate(self.program.slots.arena_bytes, sizes),
                len(self.workspace.arena),
            )
            if needed > held:
                self.release()
                # With room to spare, a size that creeps up does not move the arena every time.
                self.workspace.arena = self.device.allocate(max(needed, held * 3 // 2) // 64 * 64)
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
        return Binding(self.program, self.workspace, sizes, self.uses_graphs)

    def release(self) -> None:
        while self.bindings:
            self.bindings.popitem()[1].release()
        self.workspace.release()
