"""A function's buffers for one shape: their addresses, and tensors that view them."""

from array import array
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from transroad.runtime.devices.base import Kernel
from transroad.runtime.devices.streams import Launch
from transroad.runtime.execution.faults import Faults
from transroad.runtime.execution.slots import Slots
from transroad.runtime.execution.workspace import Workspace
from transroad.runtime.tensors.dense import DenseTensor, TensorMeta
from transroad.runtime.tensors.forms import Form
from transroad.support.index import Size, evaluate


class Buffers:
    """All that a task needs of a call."""

    def __init__(self, slots: Slots, workspace: Workspace):
        self.slots, self.device = slots, workspace.device
        self._workspace, self._arena = workspace, workspace.arena
        self._forms: dict[int, Form] = {}
        self._transient: dict[int, Tensor] = {}
        """The tensors of the call that is running."""
        self.bound: dict[str, int] = {}
        """The sizes that its data has decided."""
        self.under_way: list[Callable[[], None]] = []
        """What waits for each exchange that it has started."""
        self.faults = Faults(slots.checks, self.device)
        self.events = [self.device.event() for _ in range(slots.event_count)]
        self.table = array("q", [0] * len(slots.specs))
        for slot, tensor in slots.variables.items():
            self.table[slot] = tensor.data_ptr()
        self.table.extend(self.faults.addresses)

    def _lay_out(self, sizes: dict[str, int]) -> None:
        self.sizes = sizes
        self._numbers: dict[Size, int] = {}
        self._lasting: dict[int, Tensor] = dict(self.slots.variables)
        self._scratches: dict[int, Tensor] = {}
        for slot in self.slots.symbolic:
            self._forms.pop(slot, None)
        start = self._arena.data_ptr()
        for slot, offset in self.slots.offsets.items():
            self.table[slot] = start + self.number(offset)

    def number(self, size: Size) -> int:
        if isinstance(size, int):
            return size
        if size not in self._numbers:
            self._numbers[size] = evaluate(size, self.sizes)
        return self._numbers[size]

    def bind(self, kernel: Kernel, sizes: Sequence[Size]) -> Launch:
        return self._workspace.launch(kernel, *[self.number(size) for size in sizes])

    def scratch(self, size: int) -> int:
        """The address of `size` bytes that a segment may use while it runs."""
        workspace = self._workspace
        if size > len(workspace.scratch):
            workspace.scratch = self.device.allocate(1 << size.bit_length())
        self._scratches[len(workspace.scratch)] = workspace.scratch  # it may be outgrown later
        return workspace.scratch.data_ptr()

    def form(self, slot: int) -> Form:
        if (slot := self.slots.first_alike[slot]) not in self._forms:
            self._forms[slot] = Form.of_spec(self.slots.specs[slot], self.sizes, self.device.place)
        return self._forms[slot]

    def tensor(self, slot: int) -> Tensor:
        if slot in self._transient:
            return self._transient[slot]
        if slot not in self._lasting:
            form, start = self.form(slot), self.number(self.slots.offsets[slot])
            meta = TensorMeta(form.dtype, form.shape, form.strides, start)
            with torch.inference_mode(False):
                self._lasting[slot] = DenseTensor(self._arena.untyped_storage(), meta).to_torch()
        return self._lasting[slot]

    def adopt(self, slot: int, tensor: Tensor) -> None:
        self._transient[slot], self.table[slot] = tensor, tensor.data_ptr()

    def drop(self, slot: int) -> None:
        del self._transient[slot]
