"""What a Session asks of a front end."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any, TypeVar

import torch
from torch import Tensor
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.support.layout import TensorSpec

T = TypeVar("T")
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
    written_inputs: Collection[int] = ()
    """Their positions."""
    finish: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any] | None = None
    """Does what the call does to Python's state, given its results and arguments."""
    differentiated: Sequence[int] = ()
    """The positions of the inputs whose gradients end the list that `finish` gets."""
    cause: str | None = None
    """What in Python's state had changed, so that it was traced."""


@dataclass(frozen=True)
class Leaf:
    """One of a call's arguments, or an element of one."""

    path: str
    """The parameter's name and the keys that lead to it, joined by dots."""
    name: str | None = None
    """A tensor's, among the graph's inputs."""
    value: str | None = None
    """The `repr` of anything else, which the graph is specialised on."""


@dataclass(frozen=True)
class Rules:
    """What a call must keep to, for a saved trace to answer as its source would."""

    named: Sequence[str] = ()
    """The paths of the values that it must give, since to leave one out means another."""
    optional: Sequence[str | None] = ()
    """For each position, the source's parameter there if that has a default."""
    is_contiguous: bool = False
    """Whether its tensors must be, since the source could tell."""
    is_flat: bool = False
    """Whether it must have no lists or dicts, since the source would write to them."""


@dataclass(frozen=True)
class Portable:
    """A graph for one kind of call that needs nothing of its source, and so can be saved."""

    module: ModuleOp
    """Its one function takes the call's tensors, and then the `constants`."""
    call: Sequence[Leaf]
    outputs: Sequence[str]
    constants: Sequence[Tensor] = ()
    fixed: Mapping[str, Tensor] = field(default_factory=dict)
    """The inputs on whose elements it is specialised."""
    rules: Rules = Rules()

    @property
    def inputs(self) -> list[str]:
        return [leaf.name for leaf in self.call if leaf.name is not None]


@dataclass(frozen=True)
class Expected:
    """The tensors that a graph takes, by name, and a fair value for each symbol in their shapes."""

    specs: Mapping[str, TensorSpec]
    size_hints: Mapping[str, int]

    def __str__(self) -> str:
        return ", ".join(f"{name}: {x.dtype}{list(x.shape)}" for name, x in self.specs.items())

    @staticmethod
    def of(module: ModuleOp, names: Sequence[str]) -> "Expected":
        (function,) = (op for op in module.ops if isinstance(op, func.FuncOp))
        specs = dict(zip(names, map(spec_of, function.body.block.args), strict=False))
        return Expected(specs, ge.size_hints(module))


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

    @abstractmethod
    def portable(self) -> list[Portable]:
        """For the kinds of call that it has met, in order of preference. There may be none."""

    def expected(self) -> Expected | None:
        """None if only a call can tell."""
        return None


def small_subsets(symbols: Sequence[T]) -> list[tuple[T, ...]]:
    """Those to try as 1 before a graph is saved: all subsets of a few, or else each alone."""
    counts = range(1, len(symbols) + 1 if len(symbols) <= 3 else 2)
    return [subset for count in counts for subset in combinations(symbols[:8], count)]
