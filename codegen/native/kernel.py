"""A compiled kernel, and its work for one shape."""

from collections.abc import Mapping
from dataclasses import dataclass

from transroad.codegen.native.algorithms.base import Algorithm
from transroad.codegen.native.emitter import new_module, schedules
from transroad.codegen.native.jit import LoadedCode
from transroad.codegen.native.workers import object_code
from transroad.dialects import kernel
from transroad.dialects.fingerprint import fingerprint
from transroad.support.index import Size, evaluate
from transroad.support.target import CpuTarget
from transroad.support.utils.jobs import start
from transroad.support.utils.lazy import cached_property
from transroad.support.utils.memo import Memo, forget


@dataclass(frozen=True)
class NativeLaunch:
    loaded: LoadedCode
    """Keeps the code loaded."""
    address: int
    items: int
    numbers: tuple[int, ...]
    """The sizes, and then the schedule's parameters."""
    scratch_bytes: int
    has_checks: bool


class NativeKernel:
    def __init__(self, function: kernel.FuncOp, target: CpuTarget, memo: Memo = forget):
        self._domain, self._sizes = function.domain, list(function.size_hints)
        self.may_collide = bool(function.colliding_stores())
        found = list(schedules(function, target).values())

        def compile() -> bytes:
            module = new_module(target)
            for number, schedule in enumerate(found):
                schedule.write(module, f"item{number}")
            return object_code(str(module), target)

        key = f"{target} {fingerprint(function)}"
        self._code, self._target, self._schedules = start(lambda: memo(key, compile)), target, found

    @cached_property
    def _loaded(self) -> tuple[LoadedCode, list[tuple[Algorithm, int, Size]]]:
        loaded = LoadedCode(self._code(), self._target)
        return loaded, [
            (schedule, loaded.address(f"item{number}"), schedule.scratch_offsets()[-1] * 4)
            for number, schedule in enumerate(self._schedules)
        ]

    def bind(self, sizes: Mapping[str, int], threads: int) -> NativeLaunch:
        extents = {axis: evaluate(extent, sizes) for axis, extent in self._domain.items()}
        loaded, variants = self._loaded
        suited = (variant for variant in variants if variant[0].suits(extents))
        schedule, address, scratch = next(suited)
        work = schedule.partition(extents, threads)
        numbers = [sizes[name] for name in self._sizes]
        numbers += [work.parameters[name] for name in schedule.PARAMETERS]
        scratch_bytes = evaluate(scratch, {**sizes, **work.parameters})
        return NativeLaunch(
            loaded, address, work.items, tuple(numbers), scratch_bytes, schedule.has_checks
        )
