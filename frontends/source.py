"""What a Session asks of a front end."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from xdsl.dialects.builtin import ModuleOp

Function = Callable[[Sequence[Tensor], Mapping[str, int]], Sequence[Tensor]]
"""A compiled ge function. Each of its results is a new tensor, in the layout of its type."""

Link = Callable[
    [Mapping[str, Function], Callable[[str], Tensor]], Callable[[Sequence[Tensor]], Any]
]
"""Makes the whole call from the module's functions.

The second argument gives the storage of a variable whose dtype the IR cannot hold.
"""


@dataclass(frozen=True)
class Declaration:
    """A variable that a graph needs."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    value: Tensor | None = None
    is_transient: bool = False
    """Whether it is a buffer that is not persistent."""
    is_optimizers: bool = False


@dataclass(frozen=True)
class Fallback:
    """An operator that PyTorch runs, why, and the user's line that called it."""

    operator: str
    reason: str
    where: str | None


@dataclass(frozen=True, eq=False)
class Traced:
    """A graph for one kind of call."""

    module: ModuleOp
    link: Link
    assigned: Collection[str]
    """The variables that it writes."""
    fallbacks: Sequence[Fallback] = ()
    host: Mapping[str, Function] = field(default_factory=dict)
    """The functions that it calls by name."""


class Source(ABC):
    inputs: Sequence[str]
    outputs: Sequence[str]
    only_trace: Traced | None = None
    """The graph for every call, if no example is needed to find it."""

    @abstractmethod
    def bind(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Traced, Sequence[Tensor]]:
        """The graph for this call, and the tensors to run it on."""
