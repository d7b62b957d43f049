"""A program's tasks, prepared for one shape."""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from time import perf_counter

from torch import Tensor

from transroad.runtime.devices.streams import CommandBuffer
from transroad.runtime.execution.buffers import Buffers
from transroad.runtime.execution.control import ControlTask
from transroad.runtime.execution.program import Program, Segment
from transroad.runtime.execution.tasks import EventTask, KernelTask, Task
from transroad.runtime.execution.workspace import Workspace
from transroad.runtime.profiling import ACTIVE, Profile, Row
from transroad.runtime.tensors.memory import has_memory
from transroad.support.target import ALIGNMENT
from transroad.support.utils.interrupts import signal_poll
from transroad.support.utils.overlap import first_overlap


class Binding(Buffers):
    """The tasks of a program, initialised for one set of sizes."""

    def __init__(
        self, program: Program, workspace: Workspace, sizes: dict[str, int], uses_graphs: bool
    ):
        super().__init__(program.slots, workspace)
        self.program, self._uses_graphs = program, uses_graphs
        self._tasks = [copy(task) for task in program.tasks]
        self._steps: list[Callable[[], None]] = []
        self._prepare(sizes, self._tasks)

    def resize(self, sizes: dict[str, int]) -> None:
        """Prepares again only what depends on the sizes. If that fails, it is released."""
        self._prepare(sizes, [task for task in self._tasks if task.sizes])

    def release(self) -> None:
        for task in self._tasks:
            task.release()
        self._steps.clear()

    def _prepare(self, sizes: dict[str, int], stale: Sequence[Task]) -> None:
        try:
            self._lay_out(sizes)
            inputs = range(len(self.program.signature.parameters))
            self._expected = [self.form(slot).outline for slot in inputs]
            self._spans = [self.form(slot).span_bytes for slot in inputs]
            self._stand_ins = self._memory_for_empty(inputs)
            self._fresh = [(slot, self.form(slot).empty) for slot in self.slots.fresh]
            for task in stale:
                task.init(self)
            stream = self.device.current_stream()
            self._steps = [
                self._capture(step)
                if isinstance(step, Segment)
                else partial(self._tasks[step].distribute, stream)
                for step in self.program.steps
            ]
        except BaseException:
            self.release()
            raise

    def _memory_for_empty(self, slots: Iterable[int]) -> list[tuple[int, Tensor]]:
        """An empty tensor has no address, but along a stride of 0 a kernel may load regardless."""
        specs = {slot: self.slots.specs[slot] for slot in slots if 0 in self.form(slot).shape}
        sizes = {slot: self.number(spec.nbytes) for slot, spec in specs.items()}
        return [(slot, self.device.allocate(n).zero_()) for slot, n in sizes.items() if n > 0]

    def _capture(self, segment: Segment, is_alone: bool = False) -> Callable[[], None]:
        """A segment that `is_alone` is on the caller's stream, whichever its tasks name."""
        commands = CommandBuffer(self.table, self.slots.transient, self._uses_graphs)
        for position in segment.positions:
            task = self._tasks[position]
            commands.select(0 if is_alone else task.stream, position in segment.overlapping)
            task.distribute(commands)
        return self.device.capture(commands, self.scratch(self.device.scratch_bytes(commands)))

    def run(self, inputs: Sequence[Tensor], flag: int | None = None) -> list[Tensor]:
        """With a `flag`, again and again until the input at that position holds false."""
        try:  # A tensor that is lazily negated must not fit, so it gives True for its strides.
            fits = self._expected == [
                (x.dtype, x.shape, x.device, x.is_neg() or x.stride()) for x in inputs
            ] and all(map(has_memory, inputs, self._spans))
        except (AttributeError, RuntimeError):
            fits = False
        mutated = self.program.signature.mutated
        if fits and not (mutated and first_overlap(inputs, mutated)):
            return self._run(inputs, flag)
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

    def _run(self, inputs: Sequence[Tensor], flag: int | None) -> list[Tensor]:
        table, transient = self.table, self._transient
        try:
            for slot, tensor in enumerate(inputs):
                transient[slot], table[slot] = tensor, tensor.data_ptr()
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
            return [transient[slot] for slot in self.program.results]
        finally:
            transient.clear()
            self.raise_faults()

    def _go_on(self, steps: Sequence[Callable[[], None]], flag: Tensor) -> None:
        poll = signal_poll()
        while flag:
            self.raise_faults()
            poll()
            for step in steps:
                step()

    def _profile(self, profile: Profile) -> None:
        profile.measure = self.device.limits
        for position, task in enumerate(self._tasks):
            if isinstance(task, ControlTask):  # its callee adds rows of its own
                task.distribute(self.device.current_stream())
            elif not isinstance(task, EventTask):
                profile.rows.append(self._timed(position))
                self.raise_faults()

    def _run_on_copies(self, inputs: Sequence[Tensor], flag: int | None) -> list[Tensor]:
        signature = self.program.signature
        signature.check(inputs, self.sizes, self.device.place)
        copies = [
            self.form(slot).of(tensor) for slot, tensor in enumerate(signature.separated(inputs))
        ]
        results = self._run(copies, flag)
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
        return [min(rows, key=lambda row: row.duration) for rows in zip(*runs, strict=True)]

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
