"""The names that memory formats go by. Each is one value of `Tiling`.

A named tensor's logical axes are N, C, H, W, or N, C, D, H, W, whatever order they are stored in.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache

from transroad.support.dtypes import DType
from transroad.support.errors import Error, unknown
from transroad.support.index import Shape, axes, evaluate, product
from transroad.support.layout import Piece, TensorSpec, Tiling

# The pieces from outermost to innermost. `X1` numbers the tiles of axis X and `X0` is a place in
# one. I and J are the last two axes of a tensor of any rank, and the others stay in front.
FORMATS = {
    "ND": "",
    "NCHW": "N C H W",
    "NHWC": "N H W C",
    "HWCN": "H W C N",
    "CHWN": "C H W N",
    "NCDHW": "N C D H W",
    "NDHWC": "N D H W C",
    "DHWCN": "D H W C N",
    "NC1HWC0": "N C1 H W C0",
    "NDC1HWC0": "N D C1 H W C0",
    "FRACTAL_Z": "C1 H W N1 N0 C0",
    "FRACTAL_Z_3D": "D C1 H W N1 N0 C0",
    "FRACTAL_NZ": "J1 I1 I0 J0",
    "FRACTAL_ZZ": "I1 J1 I0 J0",
}

MATRIX_FORMATS = ("FRACTAL_NZ", "FRACTAL_ZZ")
"""These tile the last two axes as they stand, whatever they are called."""

MERGED_AXES = {"FRACTAL_Z": 3, "FRACTAL_Z_3D": 4}
"""By custom, so many leading axes of these formats are written as one."""


def is_tiled(name: str) -> bool:
    return "0" in FORMATS[name]


def logical_order(name: str, rank: int) -> list[int]:
    """For each logical axis, its position in a format that has no tiles."""
    if name == "ND":
        return list(range(rank))
    if rank != len(name):
        message = f"{name} needs a tensor of rank {len(name)}, not {rank}"
        raise Error(message, hint="ND fits any rank")
    return [name.index(letter) for letter in "NCDHW" if letter in name]


def named_spec(name: str, dtype: DType, shape: Sequence[int]) -> TensorSpec:
    """This logical shape in the format `name`. In a matrix format a vector is a row."""
    if name in MATRIX_FORMATS and len(shape) == 1:
        shape = (1, *shape)
    return TensorSpec(dtype, tuple(shape), named_tiling(name, len(shape), dtype))


def stored_shape(name: str, dtype: DType, shape: Sequence[int]) -> tuple[int, ...]:
    """The shape that a tensor of this logical shape has in the format `name`."""
    return tuple(evaluate(n, {}) for n in merged_shape(named_spec(name, dtype, shape)))


def merged_shape(spec: TensorSpec) -> Shape:
    """The physical shape, as custom writes it."""
    sizes, merged = spec.physical_shape, MERGED_AXES.get(name_of(spec) or "")
    return (product(sizes[:merged]), *sizes[merged:]) if merged else sizes


def outer_shape(spec: TensorSpec) -> Shape:
    """That of the torch tensor which holds it. Strides can express any layout without tiles."""
    return merged_shape(spec) if spec.is_tiled else spec.shape


def name_of(spec: TensorSpec) -> str | None:
    """The format that has just its layout."""
    if not isinstance(spec.layout, Tiling):
        return None
    return _names(spec.rank, spec.dtype).get(spec.layout)


@cache
def _names(rank: int, dtype: DType) -> dict[Tiling, str]:
    names = {}
    for name in FORMATS:
        with suppress(Error):
            names[named_tiling(name, rank, dtype)] = name
    return names


def named_tiling(name: str, rank: int, dtype: DType) -> Tiling:
    """What the format `name` means for a tensor of this rank and dtype."""
    if not isinstance(name, str) or name not in FORMATS:
        raise unknown("format", name, FORMATS)
    words = FORMATS[name].split()
    letters = [letter for letter in "NCDHWIJ" if any(word[0] == letter for word in words)]
    leading = rank - len(letters)
    if leading < 0 or (leading and "N" in letters):
        needed = f"{len(letters)}{'' if 'N' in letters else ' or more'}"
        raise Error(f"{name} needs a tensor of rank {needed}, not {rank}", hint="ND fits any rank")
    channel_tile = 32 if dtype.itemsize == 1 else 16

    def piece(word: str) -> Piece:
        axis = leading + letters.index(word[0])
        if len(word) == 1:
            return Piece(axis)
        is_row = word[0] == "N" or (word[0], name) == ("I", "FRACTAL_NZ")
        return Piece(axis, 16 if is_row else channel_tile, word.endswith("0"))

    return Tiling((*map(Piece, range(leading)), *map(piece, words)))


def describe(spec: TensorSpec) -> str:
    """A name for the layout of `spec` if it has one, and otherwise its pieces."""
    for name in FORMATS:
        with suppress(Error):
            if spec.laid_out(named_tiling(name, spec.rank, spec.dtype)) == spec:
                return name
    return ", ".join(str(piece.coordinate(axes(spec.rank))) for piece in spec.tiling.pieces)
