"""A program's tasks, prepared for one shape."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import groupby
from time import perf_counter
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from transroad.runtime.devices.base import Kernel, Launch
from transroad.runtime.execution.library import assert_on_device
from transroad.runtime.execution.tasks import EventTask, KernelTask, SegmentTask, Task
from transroad.runtime.profiling import ACTIVE, Row
from transroad.runtime.tensors.dense import DenseTensor, TensorMeta
from transroad.runtime.tensors.forms import Form
from transroad.runtime.tensors.memory import has_memory
from transroad.support.index import Size, evaluate
from transroad.support.target import ALIGNMENT
from transroad.support.utils.overlap import first_overlap

if TYPE_CHECKING:
    from transroad.runtime.execution.frame import Frame

_FAULT_IN_A_GRAPH = "an index is out of range, or an integer was divided by zero"


class Binding:
    """The tasks of a program, initialised for one set of sizes, and their table of addresses."""

    def __init__(self, frame: Frame, sizes: dict[str, int]):
        program, self.device = frame.program, frame.device
        self.program, self._frame, self._arena = program, frame, frame.arena
        self.uses_graphs = frame.uses_graphs
        self._forms: dict[int, Form] = {}
        self._passing: dict[int, Tensor] = {}
        """The tensors of the call that is running."""
        self._status = torch.zeros(len(program.checks), dtype=torch.int32, device=self.device.place)
        self.table = self._new_table()
        self.events = [self.device.event() for _ in range(program.event_count)]
        self._tasks = [copy(task) for task in program.tasks]
        self._steps: list[Callable[[], None]] = []
        self._prepare(sizes, self._tasks)

    def resize(self, sizes: dict[str, int]) -> None:
        """Prepares again only what depends on the sizes. If that fails, it is released."""
        for slot in self.program.symbolic:
            self._forms.pop(slot, None)
        self._prepare(sizes, [task for task in self._tasks if task.sizes])

    def _new_table(self) -> array[int]:
        table = array("q", [0] * len(self.program.specs))
        for slot, tensor in self.program.variables.items():
            table[slot] = tensor.data_ptr()
        table.extend(self._status.data_ptr() + 4 * word for word in range(len(self._status)))
        return table

    def _prepare(self, sizes: dict[str, int], stale: Sequence[Task]) -> None:
        program, self.sizes = self.program, sizes
        self._numbers: dict[Size, int] = {}
        self._lasting: dict[int, Tensor] = dict(program.variables)
        self._scratches: dict[int, Tensor] = {}
        try:
            start = self._arena.data_ptr()
            for slot, offset in program.offsets.items():
                self.table[slot] = start + self.number(offset)
            inputs = range(len(program.signature.parameters))
            self._expected = [self.form(slot).outline for slot in inputs]
            self._spans = [self.form(slot).span_bytes for slot in inputs]
            self._stand_ins = self._memory_for_empty(inputs)
            self._fresh = [(slot, self.form(slot).empty) for slot in program.fresh]
            for task in stale:
                task.init(self)
            self._steps = list(self._captured())
        except BaseException:
            self.release()
            raise

    def _memory_for_empty(self, slots: Iterable[int]) -> list[tuple[int, Tensor]]:
        """An empty tensor has no address, but along a stride of 0 a kernel may load regardless."""
        specs = {slot: self.program.specs[slot] for slot in slots if 0 in self.form(slot).shape}
        sizes = {slot: self.number(spec.nbytes) for slot, spec in specs.items()}
        return [(slot, self.device.allocate(n).zero_()) for slot, n in sizes.items() if n > 0]

    def _captured(self) -> Iterator[Callable[[], None]]:
        stream = self.device.current_stream()
        for _, run in groupby(self._tasks, key=lambda task: isinstance(task, SegmentTask)):
            tasks = list(run)
            if segment := [task for task in tasks if isinstance(task, SegmentTask)]:
                yield self.device.capture(segment, self)
            else:
                yield from (partial(task.distribute, stream) for task in tasks)

    def release(self) -> None:
        for task in self._tasks:
            task.release()
        self._steps.clear()

    def number(self, size: Size) -> int:
        if isinstance(size, int):
            return size
        if size not in self._numbers:
            self._numbers[size] = evaluate(size, self.sizes)
        return self._numbers[size]

    def bind(self, kernel: Kernel, sizes: Sequence[Size]) -> Launch:
        return self._frame.launch(kernel, *[self.number(size) for size in sizes])

    def scratch(self, size: int) -> int:
        """The address of `size` bytes that a segment may use while it runs."""
        if size > len(self._frame.scratch):
            self._frame.scratch = self.device.allocate(1 << size.bit_length())
        self._scratches[len(self._frame.scratch)] = self._frame.scratch
        return self._frame.scratch.data_ptr()

    def form(self, slot: int) -> Form:
        if (slot := self.program.twins[slot]) not in self._forms:
            self._forms[slot] = Form.of_spec(
                self.program.specs[slot], self.sizes, self.device.place
            )
        return self._forms[slot]

    def tensor(self, slot: int) -> Tensor:
        if slot in self._passing:
            return self._passing[slot]
        if slot not in self._lasting:
            form, start = self.form(slot), self.number(self.program.offsets[slot])
            meta = TensorMeta(form.dtype, form.shape, form.strides, start)
            with torch.inference_mode(False):
                self._lasting[slot] = DenseTensor(self._arena.untyped_storage(), meta).to_torch()
        return self._lasting[slot]

    def adopt(self, slot: int, tensor: Tensor) -> None:
        self._passing[slot], self.table[slot] = tensor, tensor.data_ptr()

    def drop(self, slot: int) -> None:
        del self._passing[slot]

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        try:  # A tensor that is lazily negated must not fit, so it gives True for its strides.
            fits = self._expected == [
                (x.dtype, x.shape, x.device, x.is_neg() or x.stride()) for x in inputs
            ] and all(map(has_memory, inputs, self._spans))
        except (AttributeError, RuntimeError):
            fits = False
        mutated = self.program.signature.mutated
        if fits and not (mutated and first_overlap(inputs, mutated)):
            return self._run(inputs)
        return self._run_on_copies(inputs)

    def fitted(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """What `run` takes with no copy and no other variant of a kernel."""
        pairs = zip(self.program.signature.parameters, inputs, strict=True)
        fitted = []
        for slot, (parameter, tensor) in enumerate(pairs):
            form = self.form(slot)
            if not parameter.is_mutated:
                tensor = form.copy_of(tensor) if tensor.data_ptr() % ALIGNMENT else form.of(tensor)
            fitted.append(tensor.as_strided(form.shape, form.strides))
        return fitted

    def _run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        table, passing = self.table, self._passing
        try:
            for slot, tensor in enumerate(inputs):
                passing[slot], table[slot] = tensor, tensor.data_ptr()
            for slot, tensor in self._stand_ins:
                table[slot] = tensor.data_ptr()
            for slot, allocate in self._fresh:
                passing[slot] = tensor = allocate()
                table[slot] = tensor.data_ptr()
            if (profile := ACTIVE.get()) is None:
                for step in self._steps:
                    step()
            else:
                profile.measure = self.device.limits
                for task in (x for x in self._tasks if not isinstance(x, EventTask)):
                    profile.rows.append(self._timed(task))
                    self.raise_faults()
            return [passing[slot] for slot in self.program.results]
        finally:
            passing.clear()
            self.raise_faults()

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

    def benchmark(self, rounds: int) -> list[Row]:
        """The kernels' best times, with ones for all that a caller or PyTorch would give."""
        for slot in self.program.passing:
            self.adopt(slot, self.form(slot).empty().fill_(1))
        self._arena.zero_()
        kernels = [task for task in self._tasks if isinstance(task, KernelTask)]
        runs = [[*map(self._timed, kernels)] for _ in range(rounds)]
        return [min(rows, key=lambda row: row.duration) for rows in zip(*runs, strict=True)]

    def _timed(self, task: Task) -> Row:
        """Runs `task` by itself, on the caller's stream."""
        run: Callable[[], None] = partial(task.distribute, self.device.current_stream())
        if isinstance(task, KernelTask):
            alone = copy(task)
            alone.stream = 0
            run = self.device.capture([alone], self)
        start, seconds = perf_counter(), self.device.seconds(run)
        row = Row(
            task.number, task.name, task.KIND, task.stream, task.ops, task.where, start, seconds
        )
        if isinstance(task, KernelTask) and task.cost:
            flops, moved = task.cost.at([*map(self.number, task.sizes)])
            return replace(row, flops=flops, bytes=moved)
        return row

    def raise_faults(self) -> None:
        if not self.program.checks:
            return
        if self.device.is_capturing():  # the host cannot look, so the GPU does, as eager's would
            assert_on_device(~self._status.any(), _FAULT_IN_A_GRAPH)
            return
        for checks, word in zip(self.program.checks, self._status.tolist(), strict=True):
            if word:
                self._status.zero_()
                raise checks[word - 1].error()
