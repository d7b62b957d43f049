"""A built function, which any number of threads may call at once."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from types import MappingProxyType

from torch import Tensor

from transroad.runtime.devices.base import Device
from transroad.runtime.execution.binding import Binding
from transroad.runtime.execution.frame import Frame
from transroad.runtime.execution.program import Program
from transroad.runtime.execution.workspace import Workspace
from transroad.runtime.profiling import Row
from transroad.support.index import evaluate

NO_SIZES: Mapping[str, int] = MappingProxyType({})


class Executable:
    """Each call borrows a frame from a pool. Results belong to the caller."""

    def __init__(self, program: Program, device: Device, uses_graphs: bool = False):
        self._idle: dict[Hashable, list[Frame]] = defaultdict(list)
        self.program, self.device, self.uses_graphs = program, device, uses_graphs

    def __call__(
        self, inputs: Sequence[Tensor], sizes: Mapping[str, int] = NO_SIZES
    ) -> list[Tensor]:
        """`sizes` may give symbols their values. The inputs' shapes decide the others."""
        return self._in_a_frame(Binding.run, inputs, sizes)

    def repeat(self, inputs: Sequence[Tensor], sizes: Mapping[str, int], flag: int) -> object:
        """Calls it until it leaves false in the input at position `flag`."""
        return self._in_a_frame(partial(Binding.run, flag=flag), inputs, sizes)

    def prepare(
        self, inputs: Sequence[Tensor], sizes: Mapping[str, int] = NO_SIZES
    ) -> Callable[[], object]:
        """Allocates and compiles for a call, and gives one that only launches kernels."""
        self.uses_graphs = False
        return partial(self, self._in_a_frame(Binding.fitted, inputs, sizes), sizes)

    def _in_a_frame(
        self,
        work: Callable[[Binding, Sequence[Tensor]], list[Tensor]],
        inputs: Sequence[Tensor],
        sizes: Mapping[str, int],
    ) -> list[Tensor]:
        signature = self.program.signature
        values = signature.solve(inputs, sizes) if signature.limits else ()
        if self.device.is_capturing():
            # The caller's graph keeps the arena's address, so that must come from its own pool.
            frame = Frame(self.program, self.device)
            try:
                return work(frame.bind(values, inputs), inputs)
            finally:
                frame.release()
        idle = self._idle[self.device.context()]
        try:
            frame = idle.pop()
        except IndexError:
            frame = Frame(self.program, self.device, self.uses_graphs)
        try:
            return work(frame.bindings.get(values) or frame.bind(values, inputs), inputs)
        finally:
            idle.append(frame)

    def benchmark(self, sizes: Mapping[str, int], rounds: int = 3) -> list[Row]:
        """Times each kernel by itself. It writes to the variables, and runs no other task."""
        workspace = Workspace(self.device)
        workspace.arena = self.device.allocate(evaluate(self.program.slots.arena_bytes, sizes))
        binding = Binding(self.program.kernels_alone(), workspace, dict(sizes), self.uses_graphs)
        try:
            return binding.benchmark(rounds)
        finally:
            binding.release()

    def release(self) -> None:
        """Frees the working memory. A later call allocates it again."""
        for idle in list(self._idle.values()):
            while idle:
                idle.pop().release()

    # Tasks and bindings refer to each other, so their memory would wait for a collection.
    __del__ = release
