"""Native kernels on the CPU."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial

import torch

from transroad.codegen.native import llvmlite_patches
from transroad.codegen.native.emitter import llvm_source
from transroad.codegen.native.jit import host_target, optimized
from transroad.codegen.native.kernel import NativeKernel
from transroad.codegen.native.peak import measure
from transroad.codegen.native.segment import Linker
from transroad.codegen.native.workers import Workers
from transroad.dialects import kernel
from transroad.engine.compiling import CompilingEngine
from transroad.engine.options import Options
from transroad.runtime.devices.base import Kernel
from transroad.runtime.devices.native import NativeDevice, parallel_entry
from transroad.support.errors import Error
from transroad.support.target import CpuTarget
from transroad.support.utils.jobs import parallel_map


class NativeEngine(CompilingEngine):
    name = "native"
    target: CpuTarget

    def __init__(self, target: CpuTarget | None = None):
        """`target` is this machine by default, and must be one whose code it can run."""
        self.target = target or host_target()

    def initialize(self, place: torch.device, options: Options) -> None:
        if place.type != "cpu":
            raise Error(f"the native engine cannot run on {place}", hint='use engine="triton"')
        super().initialize(place, options)
        linker = Linker(self.target, parallel_entry(), self.cache.remember)
        self.device = NativeDevice(linker, partial(measure, self.target, linker))

    def compile_kernels(self, functions: Sequence[kernel.FuncOp]) -> Sequence[Kernel]:
        def compile(function: kernel.FuncOp) -> Kernel:
            return NativeKernel(function, self.target, self.cache.remember, workers.object_code)

        llvmlite_patches.fill_escape_table()
        with closing(Workers()) as workers:
            return parallel_map(compile, functions)

    def code_of(self, function: kernel.FuncOp) -> str:
        return optimized(llvm_source([function], self.target), self.target)
