"""The Triton engine, with each kernel compiled for sm_90 and then executed under ttsem."""

from dataclasses import replace
from typing import ClassVar

from compiled.execution import Buffer, Executable, Fault

from transroad.codegen.triton.compiler import compile_variant
from transroad.codegen.triton.emitter import TritonKernel
from transroad.codegen.triton.variants import GENERAL, is_aligned
from transroad.dialects.attributes import dtype_of
from transroad.engine.triton import TritonEngine
from transroad.support.index import evaluate

STATUS_BYTES = 4


def checked_engine(**target):
    """A new class of engine. `target` is how its GPU differs from an H100."""

    class CheckedEngine(TritonEngine):
        executables: ClassVar = {}
        """What has been launched, by plan and variant."""

        def initialize(self, place, options):
            super().initialize(place, options)
            self.target = replace(self.target, **target)

        def compile_kernels(self, functions):
            plans = [TritonKernel(function, self.target) for function in functions]
            return [CheckedKernel(plan, self.executables) for plan in plans]

    return CheckedEngine


class CheckedKernel:
    def __init__(self, plan, executables):
        self._plan, self._executables = plan, executables

    def bind(self, sizes, is_deterministic=False):
        plan = self._plan.deterministic if is_deterministic else self._plan
        named = plan.named_sizes(sizes)
        programs, best = plan.programs(named), plan.variants.choose(named)

        def launch(stream, addresses):
            if programs:
                variant = best if is_aligned(addresses[: len(plan.func.buffers)]) else GENERAL
                self._run(plan, variant, named, addresses)

        return launch

    def _run(self, plan, variant, sizes, addresses):
        if (plan, variant) not in self._executables:
            plan.uses_ptx = False  # ttsem knows none of ours
            self._executables[plan, variant] = Executable(compile_variant(plan, variant))
        emitted = plan.emit(variant)
        names = [parameter.name for parameter in emitted.parameters]
        spans = [_bytes(buffer.type, sizes) for buffer in plan.func.buffers]
        buffers = list(map(Buffer, names, addresses, spans))
        if plan.has_status:  # any of the checks that fail may be the one reported
            buffers.append(Buffer("status", addresses[-1], STATUS_BYTES, may_race=True))
        try:
            self._executables[plan, variant].launch(plan.programs(sizes), buffers, sizes.values())
        except Fault as fault:
            fault.add_note(emitted.definition)
            raise


def _bytes(buffer, sizes):
    return evaluate(buffer.span.data[0], sizes) * dtype_of(buffer.element).itemsize
