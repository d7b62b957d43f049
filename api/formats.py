"""Converts a tensor between named memory formats, with a generated kernel."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod

import torch
from torch import Tensor

from transroad.dialects.ge.graph import GraphBuilder
from transroad.engine.base import Function
from transroad.engine.options import Options
from transroad.engine.registry import open_engine
from transroad.runtime.tensors.forms import Form, dtype_of
from transroad.runtime.tensors.memory import with_memory
from transroad.support.errors import Error, unknown
from transroad.support.formats import FORMATS, named_tiling
from transroad.support.index import evaluate
from transroad.support.layout import TensorSpec

MATRIX_FORMATS = ("FRACTAL_NZ", "FRACTAL_ZZ")
"""These tile the last two axes as they stand, whatever they are called."""

MERGED_AXES = {"FRACTAL_Z": 3, "FRACTAL_Z_3D": 4}
"""By custom, so many leading axes of these formats are written as one."""


def transdata(
    tensor: Tensor,
    source: str,
    destination: str,
    shape: Sequence[int] | None = None,
    engine: str | None = None,
) -> Tensor:
    """`tensor`, whose axes are those of the format `source`, as a new tensor in `destination`.

    Padding hides the sizes of a tiled source, so that needs `shape`: the shape of the result, or
    if that is tiled too, the shape in the order N, C, (D,) H, W. Padding is filled with zeros.
    """
    _check_arguments(tensor, source, destination, shape)
    is_matrix = source in MATRIX_FORMATS or destination in MATRIX_FORMATS
    old, new = ("ND" if is_matrix and not _is_tiled(x) else x for x in (source, destination))
    # The shape that is known without padding, and the format that orders its axes.
    plain, given = (destination, shape or ()) if _is_tiled(source) else (source, tensor.shape)
    if not _is_tiled(plain):
        named_tiling(plain, len(given), dtype_of(tensor))  # refuses a wrong rank
    logical = _logical_shape("ND" if is_matrix else plain, given)
    padded = (1, *logical) if is_matrix and len(logical) == 1 else logical
    before, after = _spec(old, tensor, padded), _spec(new, tensor, padded)
    expected, result = _written_shape(before, old, logical), _written_shape(after, new, logical)
    if tuple(tensor.shape) != expected:
        raise Error(
            f"{source} of shape {list(given)} is {list(expected)}, not {list(tensor.shape)}"
        )
    if shape is not None and not _is_tiled(source) and tuple(shape) not in (result, tuple(given)):
        raise Error(
            f"the result has the shape {list(result)}, not {list(shape)}", hint="omit shape"
        )
    if 0 in logical:
        return tensor.new_empty(result)
    form = Form.of_spec(before, {}, tensor.device)
    stored = (
        with_memory(tensor, "the tensor").detach().contiguous().as_strided(form.shape, form.strides)
    )
    (converted,) = _conversion(before, after, tensor.device, Options(engine=engine))([stored])
    return converted.as_strided([prod(result)], [1]).view(result)


def _check_arguments(
    tensor: Tensor, source: str, destination: str, shape: Sequence[int] | None
) -> None:
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
        raise Error(f"transdata takes a dense tensor, not {type(tensor).__name__}")
    for name in (source, destination):
        if not isinstance(name, str) or name not in FORMATS:
            raise unknown("format", name, FORMATS)
    if shape is not None and not (
        isinstance(shape, Sequence) and all(isinstance(n, int) and n >= 0 for n in shape)
    ):
        raise Error(f"a shape is a sequence of sizes, not {shape!r}")
    if _is_tiled(source) and shape is None:
        message = f"the padding of {source} hides the tensor's own sizes"
        raise Error(message, hint="give them, as in shape=(1, 17, 4, 4)")


def _is_tiled(name: str) -> bool:
    return "0" in FORMATS[name]


def _logical_shape(name: str, shape: Sequence[int]) -> tuple[int, ...]:
    if name == "ND" or _is_tiled(name):
        return tuple(shape)
    return tuple(shape[name.index(letter)] for letter in "NCDHW" if letter in name)


def _spec(name: str, like: Tensor, shape: tuple[int, ...]) -> TensorSpec:
    dtype = dtype_of(like)
    return TensorSpec(dtype, shape, named_tiling(name, len(shape), dtype))


def _written_shape(spec: TensorSpec, name: str, logical: tuple[int, ...]) -> tuple[int, ...]:
    sizes, merged = [evaluate(n, {}) for n in spec.physical_shape], MERGED_AXES.get(name, 1)
    return logical if name == "ND" else (prod(sizes[:merged]), *sizes[merged:])


@lru_cache(maxsize=64)
def _conversion(
    before: TensorSpec, after: TensorSpec, place: torch.device, options: Options
) -> Function:
    graph = GraphBuilder()
    source = graph.input("source", before.dtype, before.shape, before.layout)
    module = graph.finish(source.transdata(after.layout))
    return open_engine(place, options).last_compiler.build_graph(module, {}, {}).functions["main"]
