"""The kernel dialect: what one fused kernel computes.

A kernel has an iteration domain and a flat, scalar body in `arith` and `math`. A value depends on
the axes that its loads mention, and a reduction, contraction or attention removes some of them
again. Layouts and views are gone: all that is left of them is offsets. Loops, tiles, vectors and
threads are for a back end to decide.

| Kind        | Axes                                                              |
|-------------|-------------------------------------------------------------------|
| pointwise   | `d0, d1, ...`                                                     |
| reduction   | `d0, ...` are kept and `r0, ...` are reduced                      |
| contraction | `d0, ...` batch, `m` rows, `n` columns, `k` summed                |
| attention   | `d0, ...` batch, `m` queries, `n` value, `k` features, `j` keys   |

At each point of the domain, all loads happen before any store.
"""

import re
import sys
from collections.abc import Callable, Sequence
from typing import ClassVar, Self, TypeVar

from xdsl.dialects.builtin import (
    ArrayAttr,
    IntegerAttr,
    ModuleOp,
    StringAttr,
    SymbolRefAttr,
    UnitAttr,
    f32,
    i1,
    i64,
)
from xdsl.ir import (
    Attribute,
    Block,
    Dialect,
    Operation,
    ParametrizedAttribute,
    Region,
    SSAValue,
    TypeAttribute,
)
from xdsl.irdl import (
    IRDLOperation,
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    opt_result_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer
from xdsl.traits import (
    IsolatedFromAbove,
    MemoryReadEffect,
    MemoryWriteEffect,
    NoTerminator,
    Pure,
    SymbolOpInterface,
)

from transroad.dialects.attributes import (
    ELEMENT_TYPES,
    SizesAttr,
    bracketed,
    parse_bracketed,
    parse_size,
)
from transroad.dialects.syntax import CompactOp, Number, TypedOp, number, ops_of, require
from transroad.support.dtypes import DType
from transroad.support.index import Size, by_axis, variables
from transroad.support.layout import TensorSpec

OpT = TypeVar("OpT", bound=Operation)

KINDS = {
    "pointwise": r"(d\d+ )*",
    "reduction": r"(d\d+ )*(r\d+ )+",
    "contraction": r"(d\d+ )*m n k ",
    "attention": r"(d\d+ )*m n k j ",
}


def scalar_type(dtype: DType) -> Attribute:
    """Integers have no sign in `arith`: its ops say how they read them."""
    return ELEMENT_TYPES[DType.int8 if dtype is DType.uint8 else dtype]


@irdl_attr_definition
class BufferType(ParametrizedAttribute, TypeAttribute):
    """Flat memory: an element type and how many elements there are."""

    name = "kernel.buffer"
    element: Attribute
    span: SizesAttr

    @staticmethod
    def of(spec: TensorSpec) -> "BufferType":
        return BufferType(scalar_type(spec.dtype), SizesAttr((spec.span,)))

    @classmethod
    def parse_parameters(cls, parser: AttrParser) -> Sequence[Attribute]:
        with parser.in_angle_brackets():
            element = parser.parse_type()
            parser.parse_punctuation(",")
            return element, SizesAttr((parse_size(parser),))

    def print_parameters(self, printer: Printer) -> None:
        printer.print_string(f"<{self.element}, {self.span.data[0]}>")


@irdl_op_definition
class FuncOp(IRDLOperation):
    """A kernel. Its sizes `s0, s1, ...` are arguments, each declared with a typical value."""

    name = "kernel.func"
    sym_name = prop_def(StringAttr)
    kind = prop_def(StringAttr)
    axes = prop_def(ArrayAttr[StringAttr])
    extents = prop_def(SizesAttr)
    sizes = prop_def(SizesAttr)
    read_count = prop_def(IntegerAttr)
    tuned = opt_prop_def(IntegerAttr)
    body = region_def("single_block")
    traits = traits_def(SymbolOpInterface(), IsolatedFromAbove(), NoTerminator())

    @classmethod
    def of(
        cls,
        name: str,
        kind: str,
        domain: dict[str, Size],
        typical: Sequence[int],
        read_count: int,
        body: Region,
    ) -> Self:
        properties = {
            "sym_name": StringAttr(name),
            "kind": StringAttr(kind),
            "axes": ArrayAttr(map(StringAttr, domain)),
            "extents": SizesAttr(tuple(domain.values())),
            "sizes": SizesAttr(tuple(typical)),
            "read_count": number(read_count),
        }
        return cls.create(properties=properties, regions=[body])

    @property
    def domain(self) -> dict[str, Size]:
        return dict(zip((axis.data for axis in self.axes), self.extents.data, strict=True))

    @property
    def typical(self) -> dict[str, int]:
        return {name: n for name, n in by_axis(self.sizes.data, "s").items() if isinstance(n, int)}

    @property
    def choice(self) -> int:
        """Which of its back end's ways to run it has measured best. 0 is the cost model's."""
        return 0 if self.tuned is None else self.tuned.value.data

    @property
    def buffers(self) -> Sequence[SSAValue]:
        return self.body.block.args

    @property
    def outputs(self) -> Sequence[SSAValue]:
        return self.buffers[self.read_count.value.data :]

    def axes_named(self, letter: str) -> list[str]:
        return [axis.data for axis in self.axes if axis.data[0] == letter]

    def find(self, kind: type[OpT]) -> list[OpT]:
        return [op for op in self.body.block.ops if isinstance(op, kind)]

    def dependence(self) -> dict[SSAValue, frozenset[str]]:
        """The axes along which each value of the body varies."""
        domain = frozenset(self.domain)
        along: dict[SSAValue, frozenset[str]] = dict.fromkeys(self.buffers, frozenset())
        for op in self.body.block.ops:
            own = variables(*op.expressions) & domain if isinstance(op, IndexedOp) else frozenset()
            axes = own.union(*(along[operand] for operand in op.operands))
            if isinstance(op, ReduceOp | ContractOp | AttendOp):
                axes = frozenset(axis for axis in domain if axis[0] in "dmn")
            along.update(dict.fromkeys(op.results, axes))
            if isinstance(op, AttendOp) and op.log_sum_exp:
                along[op.log_sum_exp] = axes - {"n"}
        return along

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_symbol_name(self.sym_name)
        count, arguments = self.read_count.value.data, self.body.block.args
        for lead, buffers in (("", arguments[:count]), (" -> ", arguments[count:])):
            printer.print_string(lead)
            with printer.in_parens():
                printer.print_list(buffers, printer.print_block_argument)
        domain = bracketed(f"{axis} < {extent}" for axis, extent in self.domain.items())
        printer.print_string(f" {self.kind.data} {domain} ")
        if self.typical:
            printer.print_string(
                f"sizes {bracketed(f'{s} = {n}' for s, n in self.typical.items())} "
            )
        printer.print_string(f"tuned {self.choice} " if self.tuned else "")
        printer.print_region(self.body, print_entry_block_args=False, print_empty_block=False)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        def buffers() -> list[Parser.Argument]:
            def buffer() -> Parser.Argument:
                argument = parser.parse_argument()
                parser.parse_optional_location()
                return argument

            return parser.parse_comma_separated_list(parser.Delimiter.PAREN, buffer)

        def named(sign: str, value: Callable[[], Size]) -> tuple[str, Size]:
            name = parser.parse_identifier()
            parser.parse_characters(sign)
            return name, value()

        name, inputs = parser.parse_symbol_name(), buffers()
        parser.parse_punctuation("->")
        outputs, kind = buffers(), parser.parse_identifier()
        domain = parse_bracketed(parser, lambda: named("<", lambda: parse_size(parser)))
        sizes: Sequence[tuple[str, Size]] = ()
        if parser.parse_optional_keyword("sizes"):
            sizes = parse_bracketed(parser, lambda: named("=", parser.parse_integer))
        typical = [value for _, value in sizes if isinstance(value, int)]
        if list(sizes) != list(by_axis(typical, "s").items()) or len(dict(domain)) < len(domain):
            parser.raise_error("sizes are named s0, s1, ... in order, and each axis appears once")
        choice = parser.parse_integer() if parser.parse_optional_keyword("tuned") else 0
        body = parser.parse_region([*inputs, *outputs])
        if not body.blocks:
            body.add_block(Block())
        function = cls.of(name.data, kind, dict(domain), typical, len(inputs), body)
        function.tuned = IntegerAttr(choice, 64) if choice else None
        return function

    def verify_(self) -> None:
        kind, names = self.kind.data, "".join(f"{axis.data} " for axis in self.axes)
        require(kind in KINDS, f"{kind} is not one of {', '.join(KINDS)}")
        fits = re.fullmatch(KINDS[kind], names) and len(self.axes) == len(self.extents.data)
        require(fits, f"a {kind} kernel cannot have the axes {names}")
        require(variables(*self.extents.data) <= self.typical.keys(), "extents may use only sizes")
        require(all(isinstance(b.type, BufferType) for b in self.buffers), "expected only buffers")
        for owner, op_type in (
            ("reduction", ReduceOp),
            ("contraction", ContractOp),
            ("attention", AttendOp),
        ):
            count = len(self.find(op_type))
            is_right = (count >= 1 if owner == "reduction" else count == 1) == (kind == owner)
            require(
                is_right and (kind == owner or not count), f"{count} {op_type.name} in a {kind}"
            )
        for op in self.find(IndexedOp):
            known = {*self.domain, *self.typical, *op.indices}
            unknown = ", ".join(sorted(variables(*op.expressions) - known))
            require(not unknown, f"{op.name} mentions {unknown}, which is no axis, size or index")
        along = self.dependence()
        for store in self.find(StoreOp):
            require(store.buffer in self.outputs, "only outputs can be stored to")
            placed, varying = variables(store.offset), along[store.value]
            lost = [axis for axis in varying - placed if self.domain[axis] != 1]
            is_placed = not lost or store.indices or 0 in self.domain.values()
            is_inner = not placed.isdisjoint(("k", "j"))
            require(is_placed and not is_inner, "a store needs one offset for each of its values")
        require(all(op.buffer not in self.outputs for op in self.find(LoadOp)), "an output is read")
        anchors: list[ContractOp | AttendOp] = [*self.find(ContractOp), *self.find(AttendOp)]
        for anchor in anchors:
            for operand, allowed in zip(anchor.operands, anchor.OPERAND_AXES, strict=False):
                is_right = all(axis[0] in f"d{allowed}" for axis in along[operand])
                require(is_right, f"an operand of {anchor.name} may vary only along {allowed}")


class IndexedOp(CompactOp):
    """An op with index expressions. In them `i0, i1, ...` stand for its `inputs` of type i64.

    An input of type i1 is a mask: where it is false, the op does nothing and gives zero.
    """

    at = prop_def(SizesAttr)
    EXPRESSIONS: ClassVar[int] = 1
    FIXED_OPERANDS: ClassVar[int] = 0

    @property
    def expressions(self) -> tuple[Size, ...]:
        return self.at.data

    @property
    def indices(self) -> dict[str, SSAValue]:
        found = (value for value in self.operands[self.FIXED_OPERANDS :] if value.type == i64)
        return {f"i{position}": value for position, value in enumerate(found)}

    @property
    def mask(self) -> SSAValue | None:
        return next((v for v in self.operands[self.FIXED_OPERANDS :] if v.type == i1), None)

    def verify_(self) -> None:
        require(len(self.at.data) == self.EXPRESSIONS, f"expected {self.EXPRESSIONS} expressions")
        known = self.FIXED_OPERANDS + len(self.indices) + (self.mask is not None)
        require(len(self.operands) == known, "expected i64 indices and at most one i1 mask")


@irdl_op_definition
class IndexOp(IndexedOp):
    """The value of an index expression."""

    name = "kernel.index"
    inputs = var_operand_def()
    result = result_def(i64)
    traits = traits_def(Pure())


@irdl_op_definition
class WithinOp(IndexedOp):
    """With `at [x, end]`, whether `0 <= x < end`."""

    name = "kernel.within"
    EXPRESSIONS: ClassVar[int] = 2
    inputs = var_operand_def()
    result = result_def(i1)
    traits = traits_def(Pure())


@irdl_op_definition
class CheckOp(IndexedOp):
    """As `kernel.within`, but an `x` outside makes the call fail with this kind of `fault`."""

    name = "kernel.check"
    EXPRESSIONS: ClassVar[int] = 2
    SUBJECT: ClassVar[str | None] = "fault"
    fault = prop_def(StringAttr)
    inputs = var_operand_def()
    result = result_def(i1)
    traits = traits_def(MemoryWriteEffect())

    def verify_(self) -> None:
        super().verify_()
        require(self.fault.data in ("index", "division"), 'a fault is "index" or "division"')


class AccessOp(IndexedOp):
    # xDSL puts inherited operands last, so each subclass repeats this one.
    buffer = operand_def(BufferType)

    @property
    def offset(self) -> Size:
        return self.at.data[0]

    def verify_(self) -> None:
        super().verify_()
        assert isinstance(self.buffer.type, BufferType)
        element = self.buffer.type.element
        moved = self.results[0] if self.results else self.operands[1]
        require(moved.type == element, f"the buffer holds {element}")


@irdl_op_definition
class LoadOp(AccessOp):
    name = "kernel.load"
    FIXED_OPERANDS: ClassVar[int] = 1
    buffer = operand_def(BufferType)
    inputs = var_operand_def()
    result = result_def()
    traits = traits_def(MemoryReadEffect())


@irdl_op_definition
class StoreOp(AccessOp):
    """With `accumulate` it adds to what is there, and several points may add to one place."""

    name = "kernel.store"
    FIXED_OPERANDS: ClassVar[int] = 2
    buffer = operand_def(BufferType)
    value = operand_def()
    inputs = var_operand_def()
    accumulate = opt_prop_def(UnitAttr)
    traits = traits_def(MemoryWriteEffect())


@irdl_op_definition
class FmodOp(TypedOp):
    """C's `fmod`, which xDSL's `arith` lacks."""

    name = "kernel.fmod"
    lhs = operand_def()
    rhs = operand_def()
    result = result_def()
    traits = traits_def(Pure())


@irdl_op_definition
class ReduceOp(TypedOp):
    """The sum, product, max or min of a value over the axes `r0, r1, ...`. NaN propagates."""

    name = "kernel.reduce"
    SUBJECT: ClassVar[str | None] = "combiner"
    combiner = prop_def(StringAttr)
    source = operand_def()
    result = result_def()
    traits = traits_def(Pure())

    def verify_(self) -> None:
        is_known = self.combiner.data in ("sum", "product", "max", "min")
        require(is_known, 'expected "sum", "product", "max" or "min"')
        require(self.source.type == self.result.type, "cannot change the type")


@irdl_op_definition
class ContractOp(TypedOp):
    """The sum over `k` of `lhs * rhs`."""

    name = "kernel.contract"
    OPERAND_AXES: ClassVar[tuple[str, ...]] = ("mk", "kn")
    lhs = operand_def()
    rhs = operand_def()
    result = result_def(f32)
    tf32 = opt_prop_def(UnitAttr)
    traits = traits_def(Pure())


@irdl_op_definition
class AttendOp(TypedOp):
    """One element of `ge.attention`."""

    name = "kernel.attend"
    OPERAND_AXES: ClassVar[tuple[str, ...]] = ("mk", "jk", "jn", "mj")
    query = operand_def()
    key = operand_def()
    value = operand_def()
    bias = opt_operand_def()
    result = result_def(f32)
    log_sum_exp = opt_result_def(f32)
    scale = prop_def(Number)
    causal = opt_prop_def(UnitAttr)
    traits = traits_def(Pure())

    @property
    def factor(self) -> float:
        assert isinstance(self.scale, Number)
        return float(self.scale.value.data)


@irdl_op_definition
class CallOp(TypedOp):
    """Runs a kernel on tensors, and gives its outputs as new tensors.

    A `partial` kernel leaves elements of its one output unwritten. They are the last operand's.
    """

    name = "kernel.call"
    SUBJECT: ClassVar[str | None] = "callee"
    callee = prop_def(SymbolRefAttr)
    sizes = opt_prop_def(SizesAttr)
    partial = opt_prop_def(UnitAttr)
    inputs = var_operand_def()
    outputs = var_result_def()
    traits = traits_def(Pure())

    @property
    def reads(self) -> Sequence[SSAValue]:
        return self.inputs[:-1] if self.partial else self.inputs

    def verify_(self) -> None:
        fits = not self.partial or (self.inputs and len(self.outputs) == 1)
        require(fits, "a partial kernel has one output, and an operand that it starts as")


def kernels(module: ModuleOp) -> dict[str, FuncOp]:
    return {op.sym_name.data: op for op in module.ops if isinstance(op, FuncOp)}


KERNEL = Dialect("kernel", ops_of(sys.modules[__name__]), [BufferType])
