"""What the engines that generate kernels share: the pipeline and the runtime."""

from abc import abstractmethod
from collections.abc import Mapping

from torch import Tensor
from xdsl.dialects.builtin import ModuleOp

from transroad.dialects import kernel
from transroad.engine.base import Build, Engine
from transroad.runtime.devices.base import Device, Kernel
from transroad.runtime.model import Model
from transroad.runtime.program import Program
from transroad.support.target import Target
from transroad.transforms.driver import functions
from transroad.transforms.pipeline import graph_passes, lowering_passes, run_passes


class CompilingEngine(Engine):
    target: Target
    device: Device

    @abstractmethod
    def compile_kernel(self, function: kernel.FuncOp) -> Kernel: ...

    def optimize_graph(self, module: ModuleOp) -> None:
        run_passes(module, graph_passes(self.target, self.options.variable_fusion))

    def build_graph(self, module: ModuleOp, variables: Mapping[str, Tensor]) -> Build:
        run_passes(module, lowering_passes())
        kernels = {name: self.compile_kernel(op) for name, op in kernel.kernels(module).items()}
        models = {
            op.sym_name.data: Model(Program(op, module, kernels, variables), self.device)
            for op in functions(module)
        }
        return Build(module, models)
