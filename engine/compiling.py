"""What the engines that generate kernels share: the pipeline, the caches and the runtime."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import copy
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from transroad.dialects import flat, ge, kernel
from transroad.dialects.fingerprint import fingerprint
from transroad.engine import tuning
from transroad.engine.base import Build, Engine, Function
from transroad.engine.cache import DiskCache
from transroad.engine.options import Options
from transroad.frontends.torch.internals import comparer_of
from transroad.runtime.devices.base import Device, Kernel
from transroad.runtime.execution.executable import Executable
from transroad.runtime.execution.program import Program
from transroad.runtime.profiling import Row
from transroad.runtime.tensors.forms import empty
from transroad.support.target import Target
from transroad.transforms.analysis.effects import functions
from transroad.transforms.history import record
from transroad.transforms.pipeline import graph_passes, remaining_passes
from transroad.transforms.running import run_passes
from transroad.transforms.simplification.decompose import Decompose


class CompilingEngine(Engine, ABC):
    target: Target
    device: Device

    can_measure: bool = True
    """Whether the times of its kernels mean anything."""

    @abstractmethod
    def compile_kernels(self, functions: Sequence[kernel.FuncOp]) -> Sequence[Kernel]:
        """Each has its schedules already."""

    def code_of(self, function: kernel.FuncOp) -> str:
        """The source that is generated for it, if the engine can show that."""
        return ""

    def initialize(self, place: torch.device, options: Options) -> None:
        super().initialize(place, options)
        self.cache = DiskCache.from_environment()
        self._kernels: WeakValueDictionary[str, Kernel] = WeakValueDictionary()

    def finalize(self) -> None:
        vars(self).pop("device", None)
        super().finalize()

    def optimize_graph(self, module: ModuleOp) -> None:
        derives, narrows = self.options.variable_fusion, self.options.precision == "bf16"
        Decompose().apply(Context(), module)  # the cache would not see a plugin change
        self._run_passes(module, graph_passes(self.target, derives, narrows, self.options.winograd))

    def build_graph(
        self, module: ModuleOp, variables: Mapping[str, Tensor], host: Mapping[str, Function]
    ) -> Build:
        self._run_passes(module, remaining_passes(module, self.target, self.options.streams))
        if self.options.tune and self.can_measure:
            tuning.choose_schedules(self, module)
        return Build(module, self._executables(module, variables, host), generator=self)

    def _executables(
        self, module: ModuleOp, variables: Mapping[str, Tensor], host: Mapping[str, Function]
    ) -> dict[str, Executable]:
        kernels = self._kernels_of(module)
        made: dict[str, Executable] = {}
        for op in reversed([*functions(module)]):  # a callee comes after its caller
            program = Program(
                op, module, kernels, variables, host, self.device.place, {**made}, comparer_of
            )
            made[op.sym_name.data] = Executable(program, self.device, self.options.cuda_graphs)
        return dict(reversed(made.items()))

    def benchmark(self, module: ModuleOp) -> list[Row]:
        """Times the kernels of a build at its typical sizes, on memory of their own."""
        scratch_engine = copy(self)
        scratch_engine.initialize(self.place, self.options)
        specs = ge.stored_forms(module)
        variables = {name: empty(spec, {}, self.place).zero_() for name, spec in specs.items()}
        executables = scratch_engine._executables(module, variables, {}).values()
        return [
            row for executable in executables for row in executable.benchmark(ge.size_hints(module))
        ]

    def _run_passes(self, module: ModuleOp, passes: Sequence[ModulePass]) -> None:
        """Or takes what they gave before from the cache."""
        record(module, passes)
        is_fresh = False

        def run() -> bytes:
            nonlocal is_fresh
            run_passes(module, passes)
            is_fresh = True
            return flat.to_bytes(module)

        data = self.cache.remember(f"{passes}\n{flat.digest(module)}", run)
        if not is_fresh:
            flat.restore(module, data)

    def _kernels_of(self, module: ModuleOp) -> dict[str, Kernel]:
        """Builds share a kernel for as long as one of them lives."""
        definitions = kernel.kernels(module)
        # As text, since a key is hashed again when its kernel dies, which may be during exit.
        keys = {name: f"{name!r} {fingerprint(op)}" for name, op in definitions.items()}
        known = {name: x for name, key in keys.items() if (x := self._kernels.get(key))}
        missing = [name for name in definitions if name not in known]
        compiled = self.compile_kernels([definitions[name] for name in missing])
        for name, new in zip(missing, compiled, strict=True):
            known[name] = self._kernels[keys[name]] = new
        return known
