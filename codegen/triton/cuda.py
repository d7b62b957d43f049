"""Launches compiled kernels on a GPU."""

import struct
import threading
from collections.abc import Iterable, Mapping, Sequence
from ctypes import addressof, byref, c_uint64, c_void_p
from functools import cache

from transroad.codegen.triton.compiler import Binary, remembered
from transroad.codegen.triton.driver import Driver, LaunchConfig
from transroad.codegen.triton.emitter import Launch, Plan
from transroad.codegen.triton.variants import GENERAL, Variant, is_aligned
from transroad.dialects import kernel
from transroad.support.lazy import cached_property
from transroad.support.memo import Memo, forget
from transroad.support.target import GpuTarget

SCRATCH_PARAMETERS = 2
"""Triton appends two pointers to scratch memory, which these kernels never use."""


class CudaKernel:
    """A kernel whose variants are each compiled and loaded when first needed."""

    def __init__(self, func: kernel.FuncOp, target: GpuTarget, memo: Memo = forget):
        self._plan, self._memo = Plan(func, target), memo
        self._binaries: dict[Variant, Binary] = {}
        self._functions: dict[tuple[Variant, int], c_void_p] = {}

    def precompile(self) -> None:
        """The variant for the typical sizes."""
        variant = self._plan.variants.choose(self._plan.func.typical)
        self._binaries[variant] = remembered(self._plan, variant, self._memo)

    def bind(self, sizes: Mapping[str, int] | Iterable[int]) -> Launch:
        """A launch on the device that is current now, which any thread may call."""
        plan = self._plan
        named = plan.named_sizes(sizes)
        if not (programs := plan.programs(named)):
            return lambda stream, addresses: None
        context, buffers = self._driver.current_context(), len(plan.func.buffers)

        @cache
        def prepared(variant: Variant) -> Launch:
            return self._prepare(variant, context, programs, [*named.values()])

        best = prepared(plan.variants.choose(named))

        def launch(stream: int, addresses: Sequence[int]) -> None:
            (best if is_aligned(addresses[:buffers]) else prepared(GENERAL))(stream, addresses)

        return launch

    @cached_property
    def _driver(self) -> Driver:
        return Driver()

    def _load(self, variant: Variant, context: int) -> tuple[Binary, c_void_p]:
        if variant not in self._binaries:
            self._binaries[variant] = remembered(self._plan, variant, self._memo)
        if (variant, context) not in self._functions:
            with self._driver.using(context):
                self._functions[variant, context] = self._driver.load(self._binaries[variant])
        return self._binaries[variant], self._functions[variant, context]

    def _prepare(self, variant: Variant, context: int, programs: int, sizes: list[int]) -> Launch:
        plan, driver = self._plan, self._driver
        binary, function = self._load(variant, context)
        config = LaunchConfig((programs, 1, 1), (binary.threads, 1, 1), binary.shared_bytes)
        # The driver reads each parameter through a pointer, so an i32 is the low half of its slot.
        values = [*[0] * plan.address_count, *sizes, *[0] * SCRATCH_PARAMETERS]
        slots = (c_uint64 * len(values))(*values)
        pointers = (c_void_p * len(values))(*(addressof(slots) + 8 * n for n in range(len(values))))
        arguments = byref(config), function, pointers, None
        fill, call = struct.Struct(f"{plan.address_count}Q").pack_into, driver.launch
        lock, count = threading.Lock(), plan.address_count

        def launch(stream: int, addresses: Sequence[int]) -> None:
            if len(addresses) != count:
                raise plan.wrong_addresses(len(addresses))
            with lock:
                fill(slots, 0, *addresses)
                config.stream = stream
                if call(*arguments):  # most often, a thread that has not used this device yet
                    with driver.using(context):
                        driver.check(call(*arguments), f"launching {binary.name}")

        return launch
