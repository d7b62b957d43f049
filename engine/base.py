"""The interface of an engine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch
from torch import Tensor
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from transroad.dialects import ge, kernel
from transroad.engine.options import Options
from transroad.runtime.execution.executable import NO_SIZES
from transroad.runtime.profiling import Row
from transroad.support.errors import Error
from transroad.transforms.running import run_passes
from transroad.transforms.training.partition_data import PartitionData


class Function(Protocol):
    """A `ge` function that can be called. `sizes` gives some or all symbols their values."""

    def __call__(
        self, inputs: Sequence[Tensor], sizes: Mapping[str, int] = NO_SIZES, /
    ) -> list[Tensor]: ...


class CodeGenerator(Protocol):
    """What a report asks of an engine that generates kernels, even after that is finalised."""

    def code_of(self, function: kernel.FuncOp) -> str: ...

    def benchmark(self, module: ModuleOp) -> list[Row]: ...


@dataclass(frozen=True)
class Build:
    """What an engine makes of a module."""

    module: ModuleOp
    """The IR that runs."""
    functions: Mapping[str, Function]
    """By name. Each takes a list of tensors and the symbols' values, and gives such a list."""
    parts: Sequence[Build] = ()
    """What other engines built for it."""
    generator: CodeGenerator | None = None
    """What made its kernels."""

    @property
    def modules(self) -> list[ModuleOp]:
        return [module for module, _ in self.generated]

    @property
    def generated(self) -> list[tuple[ModuleOp, CodeGenerator | None]]:
        return [(self.module, self.generator), *(x for part in self.parts for x in part.generated)]


class Engine:
    """A subclass overrides what it does differently. The rest is left to its `compiler`."""

    name: ClassVar[str] = "custom"
    """What errors call it."""
    compiler: Engine | None = None
    """The engine that it delegates to."""

    def set_compiler(self, compiler: Engine) -> None:
        """Gives it the engine to delegate to. Unless it has one, it gets the device's default."""
        if not isinstance(compiler, Engine):
            raise Error(f"a compiler is an Engine, not {compiler!r}", hint="give an instance")
        self.compiler = compiler

    @property
    def last_compiler(self) -> Engine:
        """The end of the chain of compilers, which builds whatever the others decline."""
        return self if self.compiler is None else self.compiler.last_compiler

    def initialize(self, place: torch.device, options: Options) -> None:
        """Prepares to build for tensors at `place`."""
        self.place, self.options = place, options
        if self.compiler is not None:
            self.compiler.initialize(place, options)

    def finalize(self) -> None:
        """Frees what it holds. To repeat this is harmless."""
        if self.compiler is not None:
            self.compiler.finalize()

    def add_graph(self, name: str) -> None:
        """Is told of a new graph, before that is built."""
        if self.compiler is not None:
            self.compiler.add_graph(name)

    def remove_graph(self, name: str) -> None:
        """Is told that a graph has gone."""
        if self.compiler is not None:
            self.compiler.remove_graph(name)

    def supports(self, op: Operation) -> bool:
        """If it declines any op, even a function, it gets just the computations that it accepts."""
        return self.compiler is None or self.compiler.supports(op)

    def partition(self, module: ModuleOp) -> bool:
        """May split the work of `module`, in place, for parallel execution. Tells if it did.

        By default, it makes a step that has a group data-parallel.
        """
        if self.compiler is not None:
            return self.compiler.partition(module)
        is_parallel = any(isinstance(op, ge.ReplicatedOp) for op in module.walk())
        if is_parallel:
            run_passes(module, [PartitionData()])
        return is_parallel

    def optimize_graph(self, module: ModuleOp) -> None:
        """Rewrites `module` in place, from `ge` to `ge`."""
        self._delegate().optimize_graph(module)

    def build_graph(
        self, module: ModuleOp, variables: Mapping[str, Tensor], host: Mapping[str, Function]
    ) -> Build:
        """Builds `module`, which it may change and keep.

        `variables` has the storage of those that it declares, and `host` what `ge.host` calls.
        """
        return self._delegate().build_graph(module, variables, host)

    def _delegate(self) -> Engine:
        if self.compiler is None:
            raise Error(f"the engine {self.name!r} has no compiler", hint="call set_compiler first")
        return self.compiler
