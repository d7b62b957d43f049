"""The interface of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch
from torch import Tensor
from xdsl.dialects.builtin import ModuleOp

from transroad.engine.options import Options
from transroad.runtime.model import NO_SIZES


class Function(Protocol):
    def __call__(
        self, inputs: Sequence[Tensor], sizes: Mapping[str, int] = NO_SIZES, /
    ) -> list[Tensor]: ...


@dataclass(frozen=True)
class Build:
    module: ModuleOp
    """The IR that runs."""
    functions: Mapping[str, Function]


class Engine(ABC):
    name: ClassVar[str]

    def initialize(self, place: torch.device, options: Options) -> None:
        """Prepares to build for tensors at `place`."""
        self.place, self.options = place, options

    def finalize(self) -> None:  # noqa: B027
        """Frees what the engine holds."""

    def optimize_graph(self, module: ModuleOp) -> None:  # noqa: B027
        """Rewrites `module` in place, from `ge` to `ge`."""

    @abstractmethod
    def build_graph(self, module: ModuleOp, variables: Mapping[str, Tensor]) -> Build:
        """Takes `module` over. `variables` has the storage of those that it declares."""
