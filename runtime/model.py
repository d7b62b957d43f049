"""A built function, which any number of threads may call at once."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from copy import copy
from types import MappingProxyType

from torch import Tensor

from transroad.runtime.binding import Binding
from transroad.runtime.devices.base import Device
from transroad.runtime.frame import Frame
from transroad.runtime.profiling import Row
from transroad.runtime.program import Program
from transroad.runtime.tasks import KernelTask
from transroad.support.index import evaluate

NO_SIZES: Mapping[str, int] = MappingProxyType({})


class Model:
    """Each call borrows a frame from a pool. Results belong to the caller."""

    def __init__(self, program: Program, device: Device):
        self._idle: dict[Hashable, list[Frame]] = defaultdict(list)
        self.program, self.device = program, device

    def __call__(
        self, inputs: Sequence[Tensor], sizes: Mapping[str, int] = NO_SIZES
    ) -> list[Tensor]:
        """`sizes` may give symbols their values. The inputs' shapes decide the others."""
        return self._in_a_frame(inputs, sizes, runs=True)

    def prepare(self, inputs: Sequence[Tensor], sizes: Mapping[str, int] = NO_SIZES) -> None:
        """Does all that can fail in a call, so that the same call next only runs kernels."""
        self._in_a_frame(inputs, sizes, runs=False)

    def _in_a_frame(
        self, inputs: Sequence[Tensor], sizes: Mapping[str, int], runs: bool
    ) -> list[Tensor]:
        signature = self.program.signature
        values = signature.solve(inputs, sizes) if signature.limits else ()
        idle = self._idle[self.device.context()]
        try:
            frame = idle.pop()
        except IndexError:
            frame = Frame(self.program, self.device)
        try:
            binding = frame.bindings.get(values) or frame.bind(values, inputs)
            return binding.run(inputs) if runs else []
        finally:
            idle.append(frame)

    def rehearse(self, sizes: Mapping[str, int], rounds: int = 3) -> list[Row]:
        """Times each kernel by itself. It writes to the variables, and runs no other task."""
        program = copy(self.program)
        program.tasks = [task for task in program.tasks if isinstance(task, KernelTask)]
        frame = Frame(program, self.device)
        try:
            frame.arena = self.device.allocate(evaluate(program.arena_bytes, sizes))
            frame.bindings[()] = Binding(frame, dict(sizes))
            return frame.bindings[()].rehearse(rounds)
        finally:
            frame.release()

    def release(self) -> None:
        """Frees the working memory. A later call allocates it again."""
        for idle in list(self._idle.values()):
            while idle:
                idle.pop().release()

    # Tasks and bindings refer to each other, so their memory would wait for a collection.
    __del__ = release
