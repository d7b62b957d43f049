"""Converts a tensor between named memory formats, with a generated kernel."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any

import torch
from torch import Tensor

from transroad.dialects.ge.graph import GraphBuilder
from transroad.engine.base import Function
from transroad.engine.options import Options
from transroad.engine.registry import open_engine
from transroad.runtime.tensors.dense import DenseTensor
from transroad.runtime.tensors.forms import Form, dtype_of
from transroad.runtime.tensors.memory import with_memory
from transroad.support.errors import Error, unknown
from transroad.support.formats import (
    FORMATS,
    MATRIX_FORMATS,
    is_tiled,
    logical_order,
    named_spec,
    stored_shape,
)
from transroad.support.layout import TensorSpec
from transroad.support.selected_rows import SelectedRows


def transdata(
    tensor: Tensor | DenseTensor | SelectedRows[Any],
    source: str | None = None,
    destination: str | None = None,
    shape: Sequence[int] | None = None,
    engine: str | None = None,
) -> Any:
    """`tensor`, whose axes are those of the format `source`, as a new tensor in `destination`.

    Padding hides the sizes of a tiled source, so that needs `shape`: the shape of the result, or
    if that is tiled too, the shape in the order N, C, (D,) H, W. Padding is filled with zeros.

    A `DenseTensor` knows its format and sizes, so `transdata(dense, "NC1HWC0")` is enough. The
    result is one too, with the same `to_logical()`. A `SelectedRows` counts as its `to_dense()`.
    """
    if isinstance(tensor, SelectedRows):
        tensor = tensor.to_dense()
    if isinstance(tensor, DenseTensor):
        return _transdata_dense(tensor, source, destination, shape, engine)
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
        raise Error(f"transdata takes a dense tensor, not {type(tensor).__name__}")
    if source is None or destination is None:
        raise Error(
            "a torch tensor does not know its format",
            hint='give both, as in transdata(x, "NCHW", "NC1HWC0")',
        )
    source, destination = _checked(source), _checked(destination)
    # A matrix format tiles the last two axes as they stand, so the other side's names are ignored.
    ignores_names = source in MATRIX_FORMATS or destination in MATRIX_FORMATS
    return _convert(tensor, source, destination, shape, engine, ignores_names)[0]


def _transdata_dense(
    dense: DenseTensor,
    source: str | None,
    destination: str | None,
    shape: Sequence[int] | None,
    engine: str | None,
) -> DenseTensor:
    meta = dense.meta
    if destination is None:
        source, destination = None, source
    if destination is None:
        raise Error("transdata needs a format", hint='as in transdata(dense, "NC1HWC0")')
    destination = _checked(destination)
    source = _checked(meta.format if source is None else source)
    if meta.format not in ("ND", source):
        raise Error(f"the tensor is in {meta.format}, not {source}", hint="leave the source out")
    if meta.is_tiled and meta.logical_shape is not None:
        known = meta.logical_shape
        if not is_tiled(destination):
            known = stored_shape(destination, meta.spec.dtype, known)
        if shape is not None and not (isinstance(shape, Sequence) and tuple(shape) == known):
            raise Error(f"the tensor has the shape {list(known)}, not {shape!r}", hint="omit shape")
        shape = known
    result, logical = _convert(dense.to_torch(), source, destination, shape, engine)
    return DenseTensor.from_torch(result, destination, logical if is_tiled(destination) else None)


def _convert(
    tensor: Tensor,
    source: str,
    destination: str,
    shape: Sequence[int] | None,
    engine: str | None,
    ignores_names: bool = False,
) -> tuple[Tensor, tuple[int, ...]]:
    """The result, and its logical shape."""
    _check_shape(source, shape)
    dtype = dtype_of(tensor)
    is_matrix = source in MATRIX_FORMATS or destination in MATRIX_FORMATS

    # One side tells the sizes without padding, in the order of its own axes.
    if is_tiled(source):
        given, given_format = tuple(shape or ()), destination
    else:
        given, given_format = tuple(tensor.shape), source
    logical = given
    if not is_tiled(given_format):
        order = logical_order(given_format, len(given))
        if not ignores_names:
            logical = tuple(given[axis] for axis in order)

    old, new = source, destination
    if ignores_names:
        old = source if is_tiled(source) else "ND"
        new = destination if is_tiled(destination) else "ND"
    expected = stored_shape(old, dtype, logical)
    result = stored_shape(new, dtype, logical)
    if tuple(tensor.shape) != expected:
        message = f"{source} of shape {list(given)} is {list(expected)}, not {list(tensor.shape)}"
        raise Error(message)
    if shape is not None and not is_tiled(source) and tuple(shape) not in (result, given):
        message = f"the result has the shape {list(result)}, not {list(shape)}"
        raise Error(message, hint="omit shape")
    if 0 in logical:
        return tensor.new_empty(result), logical

    sizes = (1, *logical) if is_matrix and len(logical) == 1 else logical
    before = named_spec(old, dtype, sizes)
    after = named_spec(new, dtype, sizes)
    form = Form.of_spec(before, {}, tensor.device)
    contiguous = with_memory(tensor, "the tensor").detach().contiguous()
    function = _conversion(before, after, tensor.device, Options(engine=engine))
    (converted,) = function([contiguous.as_strided(form.shape, form.strides)])
    return converted.as_strided([prod(result)], [1]).view(result), logical


def _checked(name: object) -> str:
    if not isinstance(name, str) or name not in FORMATS:
        raise unknown("format", name, FORMATS)
    return name


def _check_shape(source: str, shape: Sequence[int] | None) -> None:
    if shape is None:
        if is_tiled(source):
            message = f"the padding of {source} hides the tensor's own sizes"
            raise Error(message, hint="give them, as in shape=(1, 17, 4, 4)")
    elif not isinstance(shape, Sequence) or not all(isinstance(n, int) and n >= 0 for n in shape):
        raise Error(f"a shape is a sequence of sizes, not {shape!r}")


@lru_cache(maxsize=64)
def _conversion(
    before: TensorSpec, after: TensorSpec, place: torch.device, options: Options
) -> Function:
    graph = GraphBuilder()
    source = graph.input("source", before.dtype, before.shape, before.layout)
    module = graph.finish(source.transdata(after.layout))
    return open_engine(place, options).last_compiler.build_graph(module, {}, {}).functions["main"]
