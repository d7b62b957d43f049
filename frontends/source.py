"""What a Session asks of a front end, and the traces that it gets."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any, TypeVar

import torch
from torch import Tensor
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.dialects.stages import entry_points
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
    is_buffer: bool = False
    is_optimizers: bool = False
    has_master: bool = True
    """Otherwise it needs no memory, since a file has its codes and scales."""
    stream: Any = None
    """A `LazyTensor` with the elements. Then `value` only tells which names are tied."""


@dataclass(frozen=True)
class Fallback:
    """An operator that PyTorch runs, why, and the user's line that called it."""

    operator: str
    reason: str
    where: str | None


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
    """The paths of the values that it must give, since they were not the source's defaults."""
    optional: Sequence[str | None] = ()
    """For each position, the source's parameter there if that has a default."""
    is_contiguous: bool = False
    """Whether its tensors must be contiguous, since the source's results depend on strides."""
    is_flat: bool = False
    """Whether it must have no lists or dicts, since the source would write to them."""


@dataclass(frozen=True)
class CallingConvention:
    """How a call's arguments become a trace's inputs, and what its results are named."""

    call: Sequence[Leaf] = ()
    outputs: Sequence[str] = ()
    constants: Sequence[Tensor] = ()
    """A standalone trace's function takes these after the call's tensors."""
    fixed: Mapping[str, Tensor] = field(default_factory=dict)
    """The inputs on whose elements the trace is specialised."""
    rules: Rules = Rules()
    lifted: Callable[[], Sequence[Tensor]] | None = None
    """Fetches the tensors of Python's state that the trace takes after the call's."""

    @property
    def inputs(self) -> list[str]:
        return [leaf.name for leaf in self.call if leaf.name is not None]

    @staticmethod
    def by_name(inputs: Sequence[str], outputs: Sequence[str]) -> "CallingConvention":
        """For a graph whose arguments are all tensors."""
        return CallingConvention([Leaf(name, name) for name in inputs], outputs)


class Guard:
    """Tells the dispatcher which calls a trace serves. This one lets it serve all."""

    kind: Hashable = None
    """Stands for all that must be equal in those calls, such as their Python values."""
    is_cacheable = True
    """Whether `accepts` gives one answer for all tensors of the same dtypes and shapes."""

    def accepts(self, tensors: Sequence[Tensor]) -> bool:
        return True

    def holds(self) -> bool:
        """Whether what the trace has read outside the call is still as it was."""
        return True


@dataclass(frozen=True, eq=False)
class Trace:
    """A graph for some of a source's calls: its IR, how to call it, and which calls it serves.

    It is *standalone* if it is one function with no Python around it. Only then can it be saved.
    """

    module: ModuleOp
    link: Link
    assigned: Collection[str]
    """The variables that it writes."""
    convention: CallingConvention = field(default_factory=CallingConvention)
    guard: Guard = field(default_factory=Guard)
    fallbacks: Sequence[Fallback] = ()
    host: Mapping[str, Function] = field(default_factory=dict)
    """The functions that it calls by name."""
    written_inputs: Collection[int] = ()
    """Their positions."""
    finish: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any] | None = None
    """Replays the call's effects on Python's state, given its results and arguments."""
    differentiated: Sequence[int] = ()
    """The positions of the inputs whose gradients end the list that `finish` gets."""
    cause: str | None = None
    """What in Python's state had changed, so that an earlier trace could not be used."""

    @property
    def input_specs(self) -> list[TensorSpec]:
        """Those of the call's tensors, if it is standalone."""
        arguments = only_function(self.module).body.block.args
        return [spec_of(x) for x in arguments[: len(self.convention.inputs)]]


def only_function(module: ModuleOp) -> func.FuncOp:
    """Beside those that it calls."""
    (function,) = entry_points(module)
    return function


@dataclass(frozen=True)
class Expected:
    """The tensors that a graph takes, by name, and a size hint for each symbol in their shapes."""

    specs: Mapping[str, TensorSpec]
    size_hints: Mapping[str, int]

    def __str__(self) -> str:
        return ", ".join(f"{name}: {x.dtype}{list(x.shape)}" for name, x in self.specs.items())

    @staticmethod
    def of(trace: Trace) -> "Expected":
        """The trace is standalone."""
        specs = dict(zip(trace.convention.inputs, trace.input_specs, strict=True))
        return Expected(specs, ge.input_hints(trace.module))


class Source(ABC):
    inputs: Sequence[str]
    outputs: Sequence[str]
    only_trace: Trace | None = None
    """The trace for every call, if no example is needed to find it."""

    @abstractmethod
    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Trace, Sequence[Tensor]]:
        """The trace for this call, and the tensors to run it on."""

    @abstractmethod
    def standalone_traces(self) -> list[Trace]:
        """For the kinds of call that it has met, in order of preference. There may be none."""

    def standalone(self, trace: Trace) -> Trace:
        """One of its traces, with no Python around it."""
        return trace

    def general_trace(self) -> Trace | None:
        """A standalone trace with as many symbols as any, if it can give one without a call."""
        traces = self.standalone_traces()
        return max(traces, key=lambda x: len(ge.symbols(x.module)), default=None)

    def expected(self) -> Expected | None:
        """None if only a call can tell."""
        return None


def small_subsets(symbols: Sequence[T]) -> list[tuple[T, ...]]:
    """Those to try as 1 before a graph is saved: all subsets of a few, or else each alone."""
    counts = range(1, len(symbols) + 1 if len(symbols) <= 3 else 2)
    return [subset for count in counts for subset in combinations(symbols[:8], count)]
