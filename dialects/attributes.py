"""Attributes and types that the three dialects share."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import Any, TypeVar

from xdsl.dialects import builtin
from xdsl.dialects.builtin import DYNAMIC_INDEX, ArrayAttr, NoneAttr, TensorType
from xdsl.ir import Attribute, Data, ParametrizedAttribute, SSAValue, TypeAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from transroad.dialects.xdsl_patches import cache_of
from transroad.support import limits
from transroad.support.dtypes import DType
from transroad.support.formats import name_of, named_tiling
from transroad.support.index import Division, Shape, Size, axes, terms, var
from transroad.support.layout import Layout, Piece, Strides, TensorSpec, Tiling
from transroad.support.road import Road, RoadStep

T = TypeVar("T")
TYPES_KEPT = 4096

ELEMENT_TYPES: dict[DType, Attribute] = {
    DType.bool: builtin.i1,
    DType.uint8: builtin.IntegerType(8, builtin.Signedness.UNSIGNED),
    DType.int8: builtin.i8,
    DType.int16: builtin.i16,
    DType.int32: builtin.i32,
    DType.int64: builtin.i64,
    DType.float16: builtin.f16,
    DType.bfloat16: builtin.bf16,
    DType.float32: builtin.f32,
    DType.float64: builtin.f64,
}
_DTYPES = {element: dtype for dtype, element in ELEMENT_TYPES.items()}


def dtype_of(element: Attribute) -> DType:
    if element not in _DTYPES:
        known = ", ".join(map(str, _DTYPES))
        raise VerifyException(f"{element} is not an element type; use one of {known}")
    return _DTYPES[element]


def parse_size(parser: AttrParser) -> Size:
    """An index expression, as in `384*d0 + d1 mod 16`."""

    def factor() -> Size:
        if parser.parse_optional_punctuation("-"):
            return -factor()
        if parser.parse_optional_punctuation("("):
            inner = parse_size(parser)
            parser.parse_punctuation(")")
            return inner
        if (name := parser.parse_optional_identifier()) is not None:
            return var(name)
        number = parser.parse_integer(False, context_msg=" or a name")
        if number > 1 << 63:
            parser.raise_error("the number before this does not fit in 64 bits")
        return number

    def term() -> Size:
        result = factor()
        while True:
            if parser.parse_optional_punctuation("*"):
                other = factor()
                if len(terms(result)) * len(terms(other)) > limits.TERMS:
                    parser.raise_error(f"more than {limits.TERMS:,} terms, which is the limit")
                result = result * other
            elif word := parser.parse_optional_keyword_in(("floordiv", "mod")):
                divisor = factor()
                if isinstance(divisor, int) and divisor <= 0:
                    parser.raise_error(f"the right side of {word} must be positive")
                result = result % divisor if word == "mod" else result // divisor
            else:
                return result

    total = term()
    while sign := parser.parse_optional_punctuation("+") or parser.parse_optional_punctuation("-"):
        total = total + term() if sign == "+" else total - term()
    return total


def parse_bracketed(parser: AttrParser, item: Callable[[], T]) -> tuple[T, ...]:
    return tuple(parser.parse_comma_separated_list(parser.Delimiter.SQUARE, item))


def bracketed(items: Iterable[object]) -> str:
    return f"[{', '.join(map(str, items))}]"


@irdl_attr_definition
class SizesAttr(Data[tuple[Size, ...]]):
    """A list of index expressions. In a tensor's encoding, they are the sizes written as `?`."""

    name = "ge.sizes"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Shape:
        angles = parser.Delimiter.ANGLE
        return tuple(parser.parse_comma_separated_list(angles, lambda: parse_size(parser)))

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{', '.join(map(str, self.data))}>")


@irdl_attr_definition
class LayoutAttr(Data[Tiling | Strides | str]):
    """`<d1 floordiv 16, d0, d1 mod 16>`, `<strides [1, 64]>`, or a name such as `<NHWC>`.

    What a name means depends on the tensor's rank and dtype. A layout that has one prints by it.
    """

    name = "ge.layout"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Tiling | Strides | str:
        with parser.in_angle_brackets():
            if parser.parse_optional_keyword("strides"):
                return Strides(parse_bracketed(parser, lambda: parse_size(parser)))
            sizes = parser.parse_comma_separated_list(
                parser.Delimiter.NONE, lambda: parse_size(parser)
            )
            if len(sizes) == 1 and str(sizes[0]).isidentifier() and str(sizes[0]) != "d0":
                return str(sizes[0])
            return Tiling(tuple(cls._piece(parser, size) for size in sizes))

    @staticmethod
    def _piece(parser: AttrParser, size: Size) -> Piece:
        axis, tile, is_inner = size, 1, False
        match list(terms(size).items()):
            case [((Division(numerator, int(denominator), is_remainder),), 1)]:
                axis, tile, is_inner = numerator, denominator, is_remainder
        if str(axis)[0] != "d" or not str(axis)[1:].isdigit():
            parser.raise_error(f"expected a piece like d0, d0 floordiv 16 or d0 mod 16, not {size}")
        return Piece(int(str(axis)[1:]), tile, is_inner)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.text}>")

    @property
    def text(self) -> str:
        if isinstance(self.data, Tiling):
            index = axes(max(piece.axis for piece in self.data.pieces) + 1)
            return ", ".join(str(piece.coordinate(index)) for piece in self.data.pieces)
        if isinstance(self.data, Strides):
            return f"strides {bracketed(self.data.strides)}"
        return self.data


@irdl_attr_definition
class RoadAttr(Data[Road]):
    """`<transpose [1, 0] to tensor<...>, reshape to tensor<...>, transdata to tensor<...>>`."""

    name = "ge.road"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Road:
        def step() -> RoadStep:
            op: Any = parser.parse_keyword_in(("transdata", "transpose", "reshape"))
            order = parse_bracketed(parser, parser.parse_integer) if op == "transpose" else ()
            parser.parse_keyword("to")
            return RoadStep(op, spec_of(parser.parse_type()), order)

        return tuple(parser.parse_comma_separated_list(parser.Delimiter.ANGLE, step))

    def print_parameter(self, printer: Printer) -> None:
        def show(step: RoadStep) -> str:
            order = f" {bracketed(step.order)}" if step.op == "transpose" else ""
            return f"{step.op}{order} to {tensor_type(step.result)}"

        printer.print_string(f"<{', '.join(map(show, self.data))}>")


@irdl_attr_definition
class RefType(ParametrizedAttribute, TypeAttribute):
    """Storage that can be read and assigned: a variable, or an input that the graph mutates."""

    name = "ge.ref"
    tensor: TensorType


@lru_cache(TYPES_KEPT)
def tensor_type(spec: TensorSpec) -> TensorType:
    encoding: list[Attribute] = []
    if symbolic := tuple(size for size in spec.shape if not isinstance(size, int)):
        encoding.append(SizesAttr(symbolic))
    if spec.layout is not None:
        encoding.append(LayoutAttr(name_of(spec) or spec.layout))
    shape = (size if isinstance(size, int) else DYNAMIC_INDEX for size in spec.shape)
    element = ELEMENT_TYPES[spec.dtype]
    if len(encoding) > 1:
        return TensorType(element, shape, ArrayAttr(encoding))
    return TensorType(element, shape, encoding[0] if encoding else NoneAttr())


def spec_of(source: SSAValue | Attribute) -> TensorSpec:
    """The tensor that a value or type is, or refers to."""
    type = source.type if isinstance(source, SSAValue) else source
    if isinstance(type, RefType):
        type = type.tensor
    if not isinstance(type, TensorType):
        raise VerifyException(f"expected a tensor, not {type}")
    cache = cache_of(type)
    spec: TensorSpec | None = cache.get("spec")
    if spec is None:
        spec = cache["spec"] = _read_spec(type)
    return spec


def _read_spec(type: TensorType) -> TensorSpec:
    symbolic: list[Size] = []
    layout: Layout | str = None
    parts = type.encoding.data if isinstance(type.encoding, ArrayAttr) else (type.encoding,)
    for part in parts:
        if isinstance(part, SizesAttr):
            symbolic = list(part.data)
        elif isinstance(part, LayoutAttr):
            layout = part.data
        elif not isinstance(part, NoneAttr):
            raise VerifyException(f"{part} is neither #ge.layout nor #ge.sizes")
    dims = type.get_shape()
    if dims.count(DYNAMIC_INDEX) != len(symbolic):
        raise VerifyException(
            f"{type} needs one size for each ?, as in tensor<?xf32, #ge.sizes<n>>"
        )
    shape = tuple(symbolic.pop(0) if size == DYNAMIC_INDEX else size for size in dims)
    spec = TensorSpec(dtype_of(type.element_type), shape)
    if isinstance(layout, str):
        layout = named_tiling(layout, spec.rank, spec.dtype)
    if layout is not None and not layout.fits(spec.rank):
        raise VerifyException(f"the layout of {type} must place each of its axes exactly once")
    spec = replace(spec, layout=layout) if layout else spec
    _check_size(spec)
    return spec


def _check_size(spec: TensorSpec) -> None:
    limits.check(spec.rank, limits.RANK, "axes in a tensor", "merge some of them")
    strides = spec.layout.strides if isinstance(spec.layout, Strides) else ()
    if any(isinstance(n, int) and n < 0 for n in (*spec.shape, *strides)):
        raise VerifyException(f"a size or a stride of {spec} is negative")
    term_count = prod(len(terms(size)) or 1 for size in spec.shape)
    limits.check(term_count, limits.TERMS, "terms in a tensor's size", "use a symbol for each sum")
    stored = spec.physical_shape if spec.is_tiled else spec.shape
    # Of a symbolic size, only the coefficients are known.
    count = prod(_largest_coefficient(size) for size in stored)
    if strides:
        count = max(count, _largest_coefficient(spec.span))
    limits.check(count, limits.ELEMENTS, "elements in a tensor", "check its shape")


def _largest_coefficient(size: Size) -> int:
    return max(map(abs, terms(size).values()), default=1)
