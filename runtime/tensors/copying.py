"""Copies between tensors and between places."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from transroad.runtime.tensors.dense import DenseTensor, TensorMeta, check_plain
from transroad.runtime.tensors.forms import place_of
from transroad.runtime.tensors.selected_rows import logical_tensor
from transroad.support.errors import Error
from transroad.support.selected_rows import SelectedRows
from transroad.support.utils.overlap import repeats_elements, shares_elements

Place = str | torch.device
"""`"host"` or `"cpu"`, `"pinned"`, or a CUDA device."""

_COPYABLE = Tensor, DenseTensor, SelectedRows


class WorkQueue(Protocol):
    """What a copy needs of a device's `Stream`."""

    def submit(self, work: Callable[[], object]) -> None: ...

    def synchronize(self) -> None: ...


def copy(
    src: Tensor | DenseTensor | SelectedRows[Any],
    dst: Tensor | DenseTensor | SelectedRows[Any] | None = None,
    place: Place | None = None,
    blocking: bool = True,
    stream: WorkQueue | torch.cuda.Stream | None = None,
) -> Any:
    """Copies `src` into `dst`, or into a new tensor, and gives that. Nothing is converted.

    A `DenseTensor` takes the source's shape and dtype, and keeps its memory if that has room and is
    at `place`. The two may overlap. Unless `blocking`, the copy may be queued on `stream`.
    """
    if not isinstance(src, _COPYABLE):
        raise Error(f"cannot copy a {type(src).__name__}", hint="give a tensor or SelectedRows")
    if dst is not None and isinstance(src, SelectedRows) != isinstance(dst, SelectedRows):
        raise Error(f"cannot copy {type(src).__name__} into {type(dst).__name__}")
    if not (stream is None or isinstance(stream, torch.cuda.Stream) or hasattr(stream, "submit")):
        raise Error(f"{stream!r} is not a stream", hint="give a torch.cuda.Stream, or None")
    if isinstance(src, SelectedRows):
        return _copy_rows(src, dst, place, blocking, stream)
    if isinstance(src, Tensor):
        check_plain(src)
    values = src.detach() if isinstance(src, Tensor) else src.to_torch()
    if dst is not None and not isinstance(dst, DenseTensor):
        _transfer(values, _checked(dst, values, place), blocking, stream)
        return dst
    source = src if isinstance(src, DenseTensor) else DenseTensor.from_torch(src)
    result = DenseTensor(None, source.meta) if dst is None else dst
    _make_room(result, source, values, place)
    target = result.to_torch()
    _transfer(values, target, blocking, stream)
    return target if dst is None and isinstance(src, Tensor) else result


def _copy_rows(
    src: SelectedRows[Any], dst: Any, place: Place | None, blocking: bool, stream: Any
) -> SelectedRows[Any]:
    target = None if dst is None else dst.value
    if isinstance(target, Tensor) and not _fits(target, logical_tensor(src.value), place):
        place = place or _place_of(target)
        target = None
    value = copy(src.value, target, place, blocking, stream)
    device = (value.to_torch() if isinstance(value, DenseTensor) else value).device
    # The constructor would check the ids again, and so wait for the GPU.
    result: SelectedRows[Any] = dst or SelectedRows.__new__(SelectedRows)
    result.rows = src.rows.to(device, copy=True)
    result.value = value
    result.height = src.height
    return result


def _resolved(place: Place) -> tuple[torch.device, bool]:
    """The device, and whether the memory is pinned."""
    if place == "pinned" and not torch.cuda.is_available():
        raise Error("pinned memory needs a GPU", hint='use place="host"')
    return place_of("cpu" if place in ("host", "pinned") else place), place == "pinned"


def _place_of(tensor: Tensor) -> Place:
    return "pinned" if tensor.is_pinned() else tensor.device


def _fits(dst: Tensor, values: Tensor, place: Place | None) -> bool:
    return (dst.dtype, dst.shape) == (values.dtype, values.shape) and _lies_at(dst, place)


def _lies_at(tensor: Tensor, place: Place | None) -> bool:
    return place is None or _resolved(place) == (tensor.device, tensor.is_pinned())


def _make_room(dst: DenseTensor, source: DenseTensor, values: Tensor, place: Place | None) -> None:
    old, new = dst.meta, source.meta
    if old.format != new.format:
        raise Error(f"cannot copy {new.format} into {old.format}", hint="use transroad.transdata")
    plain = TensorMeta(new.dtype, new.shape, format=new.format, logical_shape=new.logical_shape)
    current = None if dst.holder is None else dst.to_torch()
    if current is not None and _lies_at(current, place):
        if (old.dtype, old.shape) == (new.dtype, new.shape):
            dst.meta = replace(old, logical_shape=new.logical_shape)
            return
        # Only its own bytes count as room: the rest of the holder may be a neighbour's.
        is_aligned = old.offset % new.dtype.itemsize == 0
        if current.is_contiguous() and values.nbytes <= current.nbytes and is_aligned:
            dst.meta = replace(plain, offset=old.offset)
            return
    device, is_pinned = _resolved(place or _place_of(values if current is None else current))
    memory = torch.empty(values.nbytes, dtype=torch.uint8, device=device, pin_memory=is_pinned)
    dst.reset(memory.untyped_storage(), plain)


def _checked(dst: object, values: Tensor, place: Place | None) -> Tensor:
    if not isinstance(dst, Tensor):
        raise Error(f"cannot copy into a {type(dst).__name__}", hint="give a tensor, or None")
    check_plain(dst)
    if not _fits(dst, values, place):
        found = f"{values.dtype}{list(values.shape)} into {dst.dtype}{list(dst.shape)}"
        raise Error(f"cannot copy {found} on {dst.device}", hint="a DenseTensor would make room")
    return dst.detach()


def _transfer(source: Tensor, target: Tensor, blocking: bool, stream: Any) -> None:
    is_same_address = source.device == target.device and source.data_ptr() == target.data_ptr()
    if is_same_address and source.stride() == target.stride():
        return
    if not target.is_contiguous() and repeats_elements(target):
        raise Error("the destination holds one element in several places", hint="clone it first")
    if stream is None:
        _move(source, target, blocking)
        if blocking and target.is_cuda:
            torch.cuda.current_stream(target.device).synchronize()
        return
    if isinstance(stream, torch.cuda.Stream):
        _wait_for_current(stream, source, target)
        with torch.cuda.stream(stream):
            _move(source, target, blocking=False)
    else:
        stream.submit(partial(_move, source, target, blocking=False))
    if blocking:
        stream.synchronize()


def _wait_for_current(stream: torch.cuda.Stream, *tensors: Tensor) -> None:
    """Makes `stream` wait for the current one, which must not reuse their memory meanwhile."""
    for tensor in tensors:
        if tensor.is_cuda:
            stream.wait_stream(torch.cuda.current_stream(tensor.device))
            tensor.record_stream(stream)


def _move(source: Tensor, target: Tensor, blocking: bool) -> None:
    # PyTorch refuses to copy within one storage wherever it suspects an overlap.
    is_same_storage = source.untyped_storage() is target.untyped_storage()
    if is_same_storage or shares_elements(source, target):
        source = source.clone()
    target.copy_(source, non_blocking=not blocking)
