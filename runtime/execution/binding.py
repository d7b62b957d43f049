"""A program's tasks, prepared for one shape."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from time import perf_counter

from torch import Tensor

from transroad.runtime.devices.streams import CommandBuffer
from transroad.runtime.execution.buffers import Buffers
from transroad.runtime.execution.control import ControlTask
from transroad.runtime.execution.faults import LATE_READER
from transroad.runtime.execution.inputs import InputCheck
from transroad.runtime.execution.program import Program, Segment
from transroad.runtime.execution.tasks import EventTask, KernelTask, Task
from transroad.runtime.execution.workspace import Workspace
from transroad.runtime.profiling import ACTIVE, Profile, Row
from transroad.support.target import ALIGNMENT
from transroad.support.utils.interrupts import signal_poll
from transroad.support.utils.overlap import are_apart, first_overlap


class Binding(Buffers):
    """The tasks of a program, initialised for one set of sizes."""

    def __init__(
        self, program: Program, workspace: Workspace, sizes: dict[str, int], uses_graphs: bool
    ):
        super().__init__(program.slots, workspace)
        self.program, self._uses_graphs = program, uses_graphs
        self._tasks = [copy(task) for task in program.tasks]
        self._steps: list[Callable[[], None]] = []
        self._segments: dict[int, Callable[[], None]] = {}
        """By their places among the program's steps."""
        self._prepare(sizes, self._tasks)

    def resize(self, sizes: dict[str, int]) -> None:
        """Prepares again only what depends on the sizes. If that fails, it is released."""
        self._prepare(sizes, [task for task in self._tasks if task.sizes])

    def release(self) -> None:
        for task in self._tasks:
            task.release()
        self._steps.clear()
        self._segments.clear()

    def _prepare(self, sizes: dict[str, int], stale: Sequence[Task]) -> None:
        try:
            self._lay_out(sizes)
            inputs = range(len(self.program.signature.parameters))
            self._inputs = InputCheck([*map(self.form, inputs)], self.program.comparer)
            self._stand_ins = self._memory_for_empty(inputs)
            self._fresh = [(slot, self.form(slot).empty) for slot in self.slots.fresh]
            for task in stale:
                task.init(self)
            self._steps = [*self._prepared_steps()]
        except BaseException:
            self.release()
            raise

    def _prepared_steps(self) -> Iterator[Callable[[], None]]:
        stream = self.device.current_stream()
        for number, step in enumerate(self.program.steps):
            if not isinstance(step, Segment):
                yield partial(self._tasks[step].distribute, stream)
                continue
            if step.has_checks:
                yield partial(self.faults.expect, step.repeats_checks)
            self._segments[number] = self._capture(step, earlier=self._segments.get(number))
            yield self._segments[number]

    def _memory_for_empty(self, slots: Iterable[int]) -> list[tuple[int, Tensor]]:
        """An empty tensor has no address, but along a stride of 0 a kernel may load regardless."""
        specs = {slot: self.slots.specs[slot] for slot in slots if 0 in self.form(slot).shape}
        sizes = {slot: self.number(spec.nbytes) for slot, spec in specs.items()}
        return [(slot, self.device.allocate(n).zero_()) for slot, n in sizes.items() if n > 0]

    def _capture(
        self, segment: Segment, is_alone: bool = False, earlier: Callable[[], None] | None = None
    ) -> Callable[[], None]:
        """A segment that `is_alone` is on the caller's stream, whichever its tasks name.

        `earlier` is what this gave for the same segment at other sizes.
        """
        commands = CommandBuffer(self.table, self.slots.transient, self._uses_graphs)
        for position in segment.positions:
            task = self._tasks[position]
            commands.select(0 if is_alone else task.stream, position in segment.overlapping)
            task.distribute(commands)
        scratch = self.scratch(self.device.scratch_bytes(commands))
        if earlier is None:
            return self.device.capture(commands, scratch)
        return self.device.recapture(earlier, commands, scratch)

    def run(self, inputs: Sequence[Tensor], flag: int | None = None) -> list[Tensor]:
        """With a `flag`, again and again until the input at that position holds false."""
        addresses, mutated = self._inputs.addresses(inputs), self.program.signature.mutated
        if addresses is not None and (
            not mutated
            or are_apart(addresses, self._inputs.spans)
            or not first_overlap(inputs, mutated)
        ):
            return self._run(inputs, addresses, flag)
        return self._run_on_copies(inputs, flag)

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

    def _run(
        self, inputs: Sequence[Tensor], addresses: Sequence[int], flag: int | None
    ) -> list[Tensor]:
        table, transient = self.table, self._transient
        reader = LATE_READER.get()
        if reader and not (reader.claims(inputs) and self.device.is_asynchronous):
            reader = None
        try:
            transient.update(enumerate(inputs))
            table[: len(addresses)] = array("q", addresses)
            for slot, tensor in self._stand_ins:
                table[slot] = tensor.data_ptr()
            for slot, allocate in self._fresh:
                transient[slot] = tensor = allocate()
                table[slot] = tensor.data_ptr()
            profile = ACTIVE.get()
            steps = self._steps if profile is None else [partial(self._profile, profile)]
            for step in steps:
                step()
            if flag is not None:
                self._go_on(steps, inputs[flag])
            if reader:
                self.faults.hand_over(reader)
            return [transient[slot] for slot in self.program.results]
        finally:
            transient.clear()
            self.under_way.clear()
            self.faults.raise_first()

    def _go_on(self, steps: Sequence[Callable[[], None]], flag: Tensor) -> None:
        poll = signal_poll()
        while flag:
            self.faults.raise_first()
            poll()
            for step in steps:
                step()

    def _profile(self, profile: Profile) -> None:
        profile.measure = self.device.limits
        for position, task in enumerate(self._tasks):
            if isinstance(task, ControlTask):  # its callee adds rows of its own
                task.distribute(self.device.current_stream())
            elif not isinstance(task, EventTask):
                if self.slots.checks:
                    self.faults.expect()
                profile.rows.append(self._timed(position))
                self.faults.raise_first()

    def _run_on_copies(self, inputs: Sequence[Tensor], flag: int | None) -> list[Tensor]:
        signature = self.program.signature
        signature.check(inputs, self.sizes, self.device.place)
        copies = [
            self.form(slot).of(tensor) for slot, tensor in enumerate(signature.separated(inputs))
        ]
        results = self._run(copies, [x.data_ptr() for x in copies], flag)
        for parameter, tensor, written in zip(signature.parameters, inputs, copies, strict=True):
            if parameter.is_mutated and written is not tensor:
                tensor.detach().copy_(written)
        return results

    def benchmark(self, rounds: int) -> list[Row]:
        """The kernels' best times, with ones for all that a caller or PyTorch would give."""
        for slot in self.slots.transient:
            self.adopt(slot, self.form(slot).empty().fill_(1))
        self._arena.zero_()
        runs = [[*map(self._timed, range(len(self._tasks)))] for _ in range(rounds)]
        best = (min(rows, key=lambda row: row.duration) for rows in zip(*runs, strict=True))
        return [self._sharpened(position, row) for position, row in enumerate(best)]

    def _sharpened(self, position: int, row: Row) -> Row:
        """A kernel that is too short for the device's clock is timed as many launches in a row."""
        if (count := self.device.launches_to_time(row.duration)) == 1:
            return row
        run = self._capture(Segment([position] * count), is_alone=True)
        run()  # a segment is a graph from its second call on
        run()
        return replace(row, duration=self.device.seconds(run) / count)

    def _timed(self, position: int) -> Row:
        """Runs a task by itself, on the caller's stream."""
        task = self._tasks[position]
        run: Callable[[], None] = partial(task.distribute, self.device.current_stream())
        if isinstance(task, KernelTask):
            run = self._capture(Segment([position]), is_alone=True)
        start, seconds = perf_counter(), self.device.seconds(run)
        row = Row(task.id, task.name, task.KIND, task.stream, task.ops, task.where, start, seconds)
        if isinstance(task, KernelTask) and task.cost:
            flops, moved = task.cost.at([*map(self.number, task.sizes)])
            return replace(row, flops=flops, bytes=moved)
        return row
