"""What one call at a time works in: an arena, and tasks that are bound to it for some shapes."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from copy import copy
from itertools import groupby

import torch
from torch import Tensor

from transroad.runtime.devices.base import Device, Kernel, Launch
from transroad.runtime.program import Program
from transroad.runtime.tasks import LibraryTask, StreamTask
from transroad.runtime.tensors import Form
from transroad.support.index import Size, by_axis, evaluate
from transroad.support.overlap import first_overlap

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


class Binding:
    """The tasks of a program, initialised for one set of sizes, and their table of addresses."""

    def __init__(self, frame: Frame, sizes: dict[str, int]):
        program, self.device = frame.program, frame.device
        self.program, self.sizes, self._frame, self._arena = program, sizes, frame, frame.arena
        self._numbers: dict[Size, int] = {}
        self._launches: dict[tuple[object, ...], Launch] = {}
        self._forms: dict[int, Form] = {}
        self._lasting: dict[int, Tensor] = dict(program.variables)
        self._passing: dict[int, Tensor] = {}
        """The tensors of the call that is running."""
        self._scratches: list[Tensor] = []
        self._status = torch.zeros(len(program.checks), dtype=torch.int32, device=self.device.place)
        self.table = self._new_table()
        self._expected = [self.form(slot)[:4] for slot in range(len(program.signature.parameters))]
        self._fresh = [(slot, self.form(slot).empty) for slot in program.fresh]
        self._tasks = [copy(task) for task in program.tasks]
        self._steps: list[Callable[[], None]] = []
        try:
            self._prepare()
        except BaseException:
            self.release()
            raise

    def _new_table(self) -> array[int]:
        table = array("q", [0] * len(self.program.specs))
        start = self._arena.data_ptr()
        for slot, offset in self.program.offsets.items():
            table[slot] = start + self.number(offset)
        for slot, tensor in self.program.variables.items():
            table[slot] = tensor.data_ptr()
        table.extend(self._status.data_ptr() + 4 * word for word in range(len(self._status)))
        return table

    def _prepare(self) -> None:
        for task in self._tasks:
            task.init(self)
        for _, run in groupby(self._tasks, key=lambda task: isinstance(task, StreamTask)):
            tasks = list(run)
            if segment := [task for task in tasks if isinstance(task, StreamTask)]:
                self._steps.append(self.device.capture(segment, self))
            self._steps += [task.distribute for task in tasks if isinstance(task, LibraryTask)]

    def release(self) -> None:
        for task in self._tasks:
            task.release()
        self._steps.clear()

    def number(self, size: Size) -> int:
        if size not in self._numbers:
            self._numbers[size] = evaluate(size, self.sizes)
        return self._numbers[size]

    def bind(self, kernel: Kernel, sizes: Sequence[Size]) -> Launch:
        numbers = [self.number(size) for size in sizes]
        if (key := (kernel, *numbers)) not in self._launches:
            self._launches[key] = self.device.bind(kernel, by_axis(numbers, "s"))  # type: ignore[arg-type]
        return self._launches[key]

    def scratch(self, size: int) -> int:
        """The address of `size` bytes that a segment may use while it runs."""
        if size > len(self._frame.scratch):
            self._frame.scratch = self.device.allocate(1 << size.bit_length())
        self._scratches.append(self._frame.scratch)
        return self._frame.scratch.data_ptr()

    def form(self, slot: int) -> Form:
        if slot not in self._forms:
            self._forms[slot] = Form.of_spec(
                self.program.specs[slot], self.sizes, self.device.place
            )
        return self._forms[slot]

    def tensor(self, slot: int) -> Tensor:
        if slot in self._passing:
            return self._passing[slot]
        if slot not in self._lasting:
            form, start = self.form(slot), self.number(self.program.offsets[slot])
            with torch.inference_mode(False):
                memory = self._arena[start:].view(form.dtype)
                self._lasting[slot] = memory.as_strided(form.shape, form.strides)
        return self._lasting[slot]

    def adopt(self, slot: int, tensor: Tensor) -> None:
        self._passing[slot], self.table[slot] = tensor, tensor.data_ptr()

    def drop(self, slot: int) -> None:
        del self._passing[slot]

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        try:
            fits = self._expected == [
                (x.dtype, x.shape, x.device, x.is_neg() or x.stride()) for x in inputs
            ]
        except (AttributeError, RuntimeError):
            fits = False
        mutated = self.program.signature.mutated
        if fits and not (mutated and first_overlap(inputs, mutated)):
            return self._run(inputs)
        return self._run_on_copies(inputs)

    def _run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        table, passing = self.table, self._passing
        try:
            for slot, tensor in enumerate(inputs):
                passing[slot], table[slot] = tensor, tensor.data_ptr()
            for slot, allocate in self._fresh:
                passing[slot] = tensor = allocate()
                table[slot] = tensor.data_ptr()
            for step in self._steps:
                step()
            return [passing[slot] for slot in self.program.results]
        finally:
            passing.clear()
            if self.program.checks:
                self._raise_faults()

    def _run_on_copies(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        signature = self.program.signature
        signature.check(inputs, self.sizes, self.device.place)
        copies = [
            self.form(slot).of(tensor) for slot, tensor in enumerate(signature.separated(inputs))
        ]
        results = self._run(copies)
        for parameter, tensor, written in zip(signature.parameters, inputs, copies, strict=True):
            if parameter.is_mutated and written is not tensor:
                tensor.detach().copy_(written)
        return results

    def _raise_faults(self) -> None:
        for checks, word in zip(self.program.checks, self._status.tolist(), strict=True):
            if word:
                self._status.zero_()
                raise checks[word - 1].error()
