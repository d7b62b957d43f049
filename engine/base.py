"""The interface of an engine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Protocol

import torch
from torch import Tensor
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from transroad.runtime.model import NO_SIZES
from transroad.support.errors import Error

if TYPE_CHECKING:
    from transroad.engine.options import Options


class Function(Protocol):
    """A `ge` function that can be called. `sizes` gives some or all symbols their values."""

    def __call__(
        self, inputs: Sequence[Tensor], sizes: Mapping[str, int] = NO_SIZES, /
    ) -> list[Tensor]: ...


@dataclass(frozen=True)
class Build:
    module: ModuleOp
    """The IR that runs."""
    functions: Mapping[str, Function]
    parts: Sequence[Build] = ()
    """What other engines built for it."""

    @property
    def modules(self) -> list[ModuleOp]:
        return [self.module, *(module for part in self.parts for module in part.modules)]


class Engine:
    """A subclass overrides what it does differently. The rest is left to its `compiler`."""

    name: ClassVar[str] = "custom"
    compiler: Engine | None = None

    def set_compiler(self, compiler: Engine) -> None:
        """Gives it the engine to delegate to. Unless it has one, it gets the device's default."""
        self.compiler = compiler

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

    def remove_graph(self, name: str) -> None:
        """Is told that a graph has gone."""

    def supports(self, op: Operation) -> bool:
        """If it declines any computation, it is given just the runs of ops that it accepts."""
        return True

    def partition(self, module: ModuleOp) -> bool:
        """May split the work of `module`, in place, for parallel execution. Tells if it did."""
        return False

    def optimize_graph(self, module: ModuleOp) -> None:
        """Rewrites `module` in place, from `ge` to `ge`."""
        self._delegate().optimize_graph(module)

    def build_graph(
        self, module: ModuleOp, variables: Mapping[str, Tensor], host: Mapping[str, Function]
    ) -> Build:
        """Takes `module` over.

        `variables` has the storage of those that it declares, and `host` what `ge.host` calls.
        """
        return self._delegate().build_graph(module, variables, host)

    def _delegate(self) -> Engine:
        if self.compiler is None:
            raise Error(f"the engine {self.name!r} has no compiler", hint="call set_compiler first")
        return self.compiler
