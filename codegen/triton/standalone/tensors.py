"""Sizes, and tensors in their layouts, as Python expressions."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from transroad.dialects.attributes import LayoutAttr
from transroad.support.formats import name_of, outer_shape
from transroad.support.index import Division, Notation, Size, show
from transroad.support.layout import Piece, TensorSpec
from transroad.support.road import Road


def as_tuple(items: Iterable[object]) -> str:
    texts = [*map(str, items)]
    return f"({texts[0]},)" if len(texts) == 1 else f"({', '.join(texts)})"


def described(spec: TensorSpec) -> str:
    """For a comment."""
    if spec.layout is None:
        return f"{spec}, row-major"
    stored = f", held as {list(outer_shape(spec))}" if spec.is_tiled else ""
    return f"{spec} in {name_of(spec) or f'<{LayoutAttr(spec.layout).text}>'}{stored}"


@dataclass(frozen=True)
class Spelling:
    symbols: Mapping[str, str]
    """Their names in Python."""

    def size(self, size: Size) -> str:
        return show(size, Notation(self.symbols.__getitem__, " * ", _division))

    def sizes(self, sizes: Iterable[Size]) -> str:
        return as_tuple(map(self.size, sizes))

    def form(self, spec: TensorSpec) -> str:
        """The dtype and the shape of the torch tensor that holds it."""
        return f"torch.{spec.dtype.name}, {self.sizes(outer_shape(spec))}"

    def empty(self, spec: TensorSpec) -> str:
        """Padding holds zeros."""
        rest = f"dtype=torch.{spec.dtype.name}, device=device"
        if spec.layout is None or spec.is_tiled:
            maker = "zeros" if spec.is_padded else "empty"
            return f"torch.{maker}({self.sizes(outer_shape(spec))}, {rest})"
        return f"torch.empty_strided({self.sizes(spec.shape)}, {self.sizes(spec.strides)}, {rest})"

    def laid_out(self, held: str, spec: TensorSpec, copy: bool = False) -> str:
        """A tensor of the right shape, with the right strides too."""
        strides = (TensorSpec(spec.dtype, outer_shape(spec)) if spec.is_tiled else spec).strides
        return f"_strided({held}, {self.sizes(strides)}{', copy=True' * copy})"

    def stored(self, logical: str, road: Road, spec: TensorSpec, copy: bool = False) -> str:
        """A variable as declared, taken along its road to the form `spec`."""
        for step in road:
            if step.op != "transdata":
                call = f"permute({step.order})" if step.order else f"reshape({step.result.shape})"
                logical = f"{logical}.{call}"
        if not spec.is_tiled:
            return self.laid_out(logical, spec, copy)
        return f"_tiled({logical}, {_tiles(spec)}).view({self.sizes(outer_shape(spec))})"

    def logical(self, stored: str, road: Road, spec: TensorSpec, declared: TensorSpec) -> str:
        """The way back."""
        if spec.is_tiled:
            stored = f"_untiled({stored}, {_tiles(spec)}, {self.sizes(spec.shape)})"
        for old, step in [*zip((declared, *(x.result for x in road)), road, strict=False)][::-1]:
            if step.op == "transpose":
                stored += f".permute({as_tuple(map(step.order.index, range(old.rank)))})"
            elif step.op == "reshape":
                stored += f".reshape({old.shape})"
        return stored


def _tiles(spec: TensorSpec) -> str:
    """The tile of each axis, and the order of their halves. A whole axis has a tile of 1."""
    pieces = spec.tiling.pieces
    tiles = [x.tile for x in sorted(pieces, key=lambda x: x.axis) if not x.is_inner]
    order = [2 * x.axis + x.is_inner for x in pieces]
    order += [2 * axis + 1 for axis in range(spec.rank) if Piece(axis) in pieces]
    return f"tiles={as_tuple(tiles)}, order={as_tuple(order)}"


def _division(atom: Division, top: str, bottom: str) -> str:
    """Only an empty tensor divides by its size."""
    divisor = bottom if isinstance(atom.denominator, int) else f"max({bottom}, 1)"
    return f"{top} {'%' if atom.is_remainder else '//'} {divisor}"
