"""Keeps eager's answer when a graph writes to an input that shares memory with another.

A functional graph holds only for the sharing that tracing saw, and Dynamo does not guard on it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from transroad.frontends.torch import internals
from transroad.support.utils.overlap import first_overlap
from transroad.support.utils.slow_path import SlowPath

WRITTEN_OVERLAP = (
    "it writes to an input that shares memory with another",
    "pass a clone of one of them",
)
"""A cause, and what to try."""


@dataclass(frozen=True)
class Writes:
    """What a forward graph does to the inputs of Dynamo's graph."""

    positions: frozenset[int | None] = frozenset()
    is_merged: bool = False
    """Whether tracing has turned some into views of one base, at the offsets that it saw."""
    is_unsound: bool = False
    """With merged inputs of symbolic sizes, PyTorch fails, or rebuilds a returned view wrongly."""

    @staticmethod
    def of(forward: GraphModule) -> "Writes":
        """Of the graph that is being compiled."""
        flags = internals.written_inputs()
        origins = [*map(internals.input_position, forward.graph.find_nodes(op="placeholder"))]
        has_other_inputs = None in origins or len(origins) != len(flags)
        is_merged = has_other_inputs and any(flags)
        is_unsound = is_merged and _is_symbolic(forward) and internals.returns_views()
        return Writes(frozenset(compress(origins, flags)), is_merged, is_unsound)


def _is_symbolic(gm: GraphModule) -> bool:
    values = (x.meta.get("val", x.meta.get("example_value")) for x in gm.graph.nodes)
    sizes = (size for x in values if isinstance(x, Tensor) for size in x.shape)
    return any(isinstance(size, torch.SymInt) for size in sizes)


def checked(
    name: str,
    writes: Writes,
    example_inputs: Sequence[Any],
    compiled: Callable[..., Any],
    eager: Callable[..., Any],
) -> Callable[..., Any]:
    """Runs `compiled` on the inputs that it holds for, and `eager` on the others."""
    if writes == Writes():
        return compiled
    dense = [position for position, x in enumerate(example_inputs) if _is_dense(x)]
    written = {slot for slot, position in enumerate(dense) if position in writes.positions}
    seen = _placement([example_inputs[i] for i in dense]) if writes.is_merged else None

    def holds(tensors: Sequence[Tensor]) -> bool:
        if writes.is_merged:
            return not writes.is_unsound and seen is not None and _placement(tensors) == seen
        return not first_overlap(tensors, written)

    slow_path = SlowPath()

    def run(*inputs: Any) -> Any:
        slow_path.calls += 1
        if holds([inputs[i] for i in dense]):
            return compiled(*inputs)
        slow_path.taken(f"PyTorch runs the graph {name!r}", *WRITTEN_OVERLAP)
        return eager(*inputs)

    return run


def _is_dense(x: Any) -> bool:
    return type(x) in (Tensor, nn.Parameter) and x.layout is torch.strided and not x.is_nested


def _placement(tensors: Sequence[Tensor]) -> list[tuple[int, int]] | None:
    """Each tensor's storage, by number, and its offset in that. None if two storages overlap."""
    storages = {x.untyped_storage(): x.device for x in tensors}
    wholes = [torch.empty(0, dtype=torch.uint8, device=at).set_(x) for x, at in storages.items()]
    if first_overlap(wholes, range(len(wholes))):
        return None
    numbers = {storage: number for number, storage in enumerate(storages)}
    return [(numbers[x.untyped_storage()], int(x.storage_offset())) for x in tensors]
