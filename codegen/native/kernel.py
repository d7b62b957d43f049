"""A compiled kernel, and its work for one shape."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from transroad.codegen.native.algorithms.base import Algorithm
from transroad.codegen.native.emitter import algorithms, new_module
from transroad.codegen.native.jit import LoadedCode, object_code
from transroad.dialects import kernel
from transroad.dialects.fingerprint import fingerprint
from transroad.support.index import Size, evaluate
from transroad.support.target import CpuTarget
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


class _EntryPoint(NamedTuple):
    algorithm: Algorithm[Any]
    code: LoadedCode
    address: int
    scratch_bytes: Size


class NativeKernel:
    """It has the code of all its schedules, so that no shape compiles anything."""

    def __init__(
        self,
        function: kernel.FuncOp,
        target: CpuTarget,
        memo: Memo = forget,
        assemble: Callable[[str, CpuTarget], bytes] = object_code,
    ):
        self._domain, self._sizes = function.domain, list(function.size_hints)
        self._may_collide = bool(function.colliding_stores())
        self._algorithms, self._target = algorithms(function, target), target

        def compile() -> bytes:
            module = new_module(target)
            for number, algorithm in enumerate(self._algorithms):
                algorithm.write(module, f"item{number}")
            return assemble(str(module), target)

        self._code = memo(f"{target} {fingerprint(function)}", compile)

    @cached_property
    def _entries(self) -> list[_EntryPoint]:
        code = LoadedCode(self._code, self._target)
        return [
            _EntryPoint(x, code, code.address(f"item{number}"), 4 * x.scratch_offsets()[-1])
            for number, x in enumerate(self._algorithms)
        ]

    def bind(
        self, sizes: Mapping[str, int], is_deterministic: bool, threads: int = 1
    ) -> NativeLaunch:
        threads = 1 if is_deterministic and self._may_collide else threads
        extents = {axis: evaluate(extent, sizes) for axis, extent in self._domain.items()}
        entry = next(x for x in self._entries if x.algorithm.schedule.takes(extents))
        work = entry.algorithm.partition(extents, threads)
        numbers = [sizes[name] for name in self._sizes]
        numbers += [work.parameters[name] for name in entry.algorithm.PARAMETERS]
        return NativeLaunch(
            entry.code,
            entry.address,
            work.items,
            tuple(numbers),
            scratch_bytes=evaluate(entry.scratch_bytes, {**sizes, **work.parameters}),
            has_checks=entry.algorithm.has_checks,
        )
