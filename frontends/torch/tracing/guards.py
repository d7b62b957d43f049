"""The calls, and the states of Python, for which a module's trace holds."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from transroad.frontends.source import Guard
from transroad.frontends.torch import internals
from transroad.frontends.torch.nodes import example
from transroad.frontends.torch.python.state import PythonState
from transroad.frontends.torch.tracing.modes import GraphModes, StepModes

Shapes = Sequence[tuple[int, ...]]
Axes = set[tuple[int, int]]
"""Each is the position of a tensor among the inputs, and an axis of it."""


@dataclass
class ModuleStatus:
    """What a source knows of its module now. All of its guards share this."""

    modes: GraphModes | StepModes
    trained: Sequence[str] = ()
    """The parameters that get gradients."""
    has_effects: bool = False
    """Whether any call writes to Python's state."""


class ModuleGuard(Guard):
    def __init__(
        self,
        kind: Hashable,
        accepts_shapes: Callable[[Shapes], bool],
        python: PythonState,
        status: ModuleStatus,
        switches: Callable[[], Hashable] | None,
    ):
        """`switches` reads those of PyTorch's settings that the trace has baked in."""
        self.kind = kind
        self._accepts_shapes = accepts_shapes
        self._state_guard = python.guard
        self._status = status
        self._trained = status.trained
        self._flags = status.modes.flags if python.reads_mode else None
        self._switches = switches
        self._switched = switches and switches()

    def accepts(self, tensors: Sequence[Tensor]) -> bool:
        return self._accepts_shapes([tuple(x.shape) for x in tensors])

    def holds(self) -> bool:
        status = self._status
        return (
            self._trained == status.trained
            and (self._flags is None or self._flags == status.modes.flags)
            and (self._switches is None or self._switches() == self._switched)
            and not self._state_guard.broken_by(status.has_effects)
        )


def dynamic_axes_of(tensors: Sequence[Node]) -> Axes:
    return {
        (position, axis)
        for position, node in enumerate(tensors)
        for axis, size in enumerate(example(node).shape)
        if not _is_static(size)
    }


def _is_static(size: int | torch.SymInt) -> bool:
    return isinstance(size, int) or bool(internals.expression_of(size).is_number)


def shape_guard_of(fakes: Sequence[Tensor]) -> Callable[[Shapes], bool]:
    """Tells whether the trace holds for contiguous tensors of other shapes."""
    static = [[int(n) if _is_static(n) else None for n in fake.shape] for fake in fakes]
    torch_guards_hold = internals.guards_as_function(fakes)

    def accepts(shapes: Shapes) -> bool:
        if not all(_fits(shape, sizes) for shape, sizes in zip(shapes, static, strict=True)):
            return False
        return torch_guards_hold([torch.empty(shape, device="meta") for shape in shapes])

    return accepts


def _fits(shape: Sequence[int], static: Sequence[int | None]) -> bool:
    """None stands for a symbol, which tracing takes to be neither 0 nor 1."""
    pairs = zip(shape, static, strict=True)
    return all(size >= 2 if wanted is None else size == wanted for size, wanted in pairs)
