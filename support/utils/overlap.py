"""Whether tensors share elements."""

from collections.abc import Container, Iterable, Iterator, Sequence
from operator import add, le
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

Tensor: TypeAlias = Any
"""PyTorch's, which this layer does not import."""

_MOST_WORK = 100_000
"""The exact question is NP-hard. Tensors for which it takes longer count as overlapping."""


def shares_elements(a: Tensor, b: Tensor) -> bool:
    if a.device != b.device or not a.numel() or not b.numel():
        return False
    if a.data_ptr() + _span(a) <= b.data_ptr() or b.data_ptr() + _span(b) <= a.data_ptr():
        return False
    try:
        return bool(np.shares_memory(_addresses(a), _addresses(b), max_work=_MOST_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def repeats_elements(tensor: Tensor) -> bool:
    """Whether it is expanded, so that a write to one element would change others."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return bool(tensor.numel()) and any(size > 1 and not step for size, step in steps)


def first_overlap(tensors: Sequence[Tensor], written: Container[int]) -> tuple[int, int] | None:
    """The positions of two tensors that share elements, of which one is `written`."""
    # Under `torch.compile`, a decoder asks this of all its weights on each call.
    spans = [x.nbytes if x.is_contiguous() else _span(x) for x in tensors]
    if are_apart([x.data_ptr() for x in tensors], spans):
        return None
    return next(overlaps(tensors, written), None)


def are_apart(starts: Sequence[int], lengths: Iterable[int]) -> bool:
    """Whether each of these runs of memory ends before the next one starts."""
    return all(map(le, sorted(map(add, starts, lengths)), sorted(starts)[1:]))


def overlaps(tensors: Sequence[Tensor], written: Container[int]) -> Iterator[tuple[int, int]]:
    open_spans: list[tuple[int, int]] = []
    spans = [(x.data_ptr(), _span(x), position) for position, x in enumerate(tensors)]
    for start, length, position in sorted(spans):
        open_spans = [(end, other) for end, other in open_spans if end > start]
        for _, other in open_spans:
            is_written = position in written or other in written
            if is_written and shares_elements(tensors[position], tensors[other]):
                yield min(position, other), max(position, other)
        open_spans.append((start + length, position))


def _span(tensor: Tensor) -> int:
    if tensor.is_contiguous():
        return int(tensor.nbytes)
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return int((last + 1) * tensor.itemsize)


def _addresses(tensor: Tensor) -> Any:
    """An array at the same addresses. It is never read, so they may be a GPU's."""
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{tensor.itemsize}",
        "shape": tuple(tensor.shape),
        "strides": tuple(step * tensor.itemsize for step in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
