"""Triton kernels: compiled on a GPU, and interpreted on the simulated device for CPU tensors."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp

from transroad.codegen.triton.emitter import triton_source
from transroad.codegen.triton.interpreter import InterpretedKernel
from transroad.dialects import kernel
from transroad.engine import tuning
from transroad.engine.compiling import CompilingEngine
from transroad.engine.options import Options
from transroad.runtime.devices.base import Kernel
from transroad.runtime.devices.cuda import CudaDevice
from transroad.runtime.devices.simulated import SimulatedDevice
from transroad.support.errors import Error
from transroad.support.target import SM80, SM90, GpuTarget
from transroad.support.utils.jobs import parallel_map
from transroad.transforms.algorithms.call_vendor import CallVendor


class TritonEngine(CompilingEngine):
    name = "triton"
    target: GpuTarget

    def initialize(self, place: torch.device, options: Options) -> None:
        super().initialize(place, options)
        if place.type == "cuda":
            self.target = _gpu_at(place)
            from transroad.codegen.triton.graph import CudaGraph  # only a GPU has the bindings

            self.device = CudaDevice(place, CudaGraph)
        elif place.type == "cpu":
            self.target, self.device = SM90, SimulatedDevice()
            self.can_measure = False
        else:
            raise Error(f"the triton engine cannot run on {place}", hint='use engine="reference"')

    def compile_kernels(self, functions: Sequence[kernel.FuncOp]) -> Sequence[Kernel]:
        if self.place.type != "cuda":
            return [InterpretedKernel(function, self.target) for function in functions]
        from transroad.codegen.triton.cuda import CudaKernel

        kernels = [CudaKernel(function, self.target, self.cache.remember) for function in functions]
        parallel_map(CudaKernel.precompile, kernels)
        return kernels

    def optimize_graph(self, module: ModuleOp) -> None:
        super().optimize_graph(module)
        if not self.options.vendor_matmuls:
            return
        if self.options.tune and self.can_measure:
            tuning.choose_library(self, module)
        elif (vendor := CallVendor()).large_products(module):
            self._run_passes(module, [vendor])

    def code_of(self, function: kernel.FuncOp) -> str:
        return triton_source([function], self.target)


def _gpu_at(place: torch.device) -> GpuTarget:
    gpu: Any = torch.cuda.get_device_properties(place)
    capability = 10 * gpu.major + gpu.minor
    if torch.version.hip or capability < SM80.capability:
        hint = 'use an NVIDIA GPU from Ampere (sm_80) on, the CPU, or engine="reference"'
        raise Error(f"the triton engine does not support {gpu.name}, at {place}", hint=hint)
    if not (find_spec("cuda") and find_spec("cuda.bindings")):
        raise Error("a GPU needs NVIDIA's Python bindings", hint="pip install cuda-bindings")
    return GpuTarget(capability, gpu.shared_memory_per_block_optin, gpu.multi_processor_count)
