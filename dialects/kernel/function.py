"""A kernel, and a call of one."""

import re
from collections.abc import Callable, Sequence
from typing import ClassVar, Self, TypeVar

from xdsl.dialects.builtin import (
    ArrayAttr,
    IntegerAttr,
    ModuleOp,
    StringAttr,
    SymbolRefAttr,
    UnitAttr,
)
from xdsl.ir import (
    Block,
    Operation,
    Region,
    SSAValue,
)
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    opt_prop_def,
    prop_def,
    region_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import (
    IsolatedFromAbove,
    NoTerminator,
    Pure,
    SymbolOpInterface,
)

from transroad.dialects.attributes import (
    SizesAttr,
    bracketed,
    parse_bracketed,
    parse_size,
)
from transroad.dialects.kernel.body import (
    AttendOp,
    BufferType,
    ContractOp,
    IndexedOp,
    LoadOp,
    RowReduceOp,
    StoreOp,
)
from transroad.dialects.syntax import TypedOp, number, require
from transroad.support.index import Size, by_axis, variables

OpT = TypeVar("OpT", bound=Operation)

KINDS = {
    "pointwise": r"(d\d+ )*",
    "reduction": r"(d\d+ )*(r\d+ )+",
    "contraction": r"(d\d+ )*m n k ",
    "attention": r"(d\d+ )*m n k j ",
}
"""The axes that each kind of kernel has."""

_OWN_OPS: dict[str, type[Operation]] = {
    "reduction": RowReduceOp,
    "contraction": ContractOp,
    "attention": AttendOp,
}


@irdl_op_definition
class FuncOp(IRDLOperation):
    """A kernel. Its sizes `s0, s1, ...` are arguments, each declared with a typical value.

    One that is `in_place` may be given the same memory for an input and an output.
    """

    name = "kernel.func"
    sym_name = prop_def(StringAttr)
    kind = prop_def(StringAttr)
    axes = prop_def(ArrayAttr[StringAttr])
    extents = prop_def(SizesAttr)
    sizes = prop_def(SizesAttr)
    read_count = prop_def(IntegerAttr)
    tuned = opt_prop_def(IntegerAttr)
    in_place = opt_prop_def(UnitAttr)
    body = region_def("single_block")
    traits = traits_def(SymbolOpInterface(), IsolatedFromAbove(), NoTerminator())

    @classmethod
    def of(
        cls,
        name: str,
        kind: str,
        domain: dict[str, Size],
        size_hints: Sequence[int],
        read_count: int,
        body: Region,
    ) -> Self:
        properties = {
            "sym_name": StringAttr(name),
            "kind": StringAttr(kind),
            "axes": ArrayAttr(map(StringAttr, domain)),
            "extents": SizesAttr(tuple(domain.values())),
            "sizes": SizesAttr(tuple(size_hints)),
            "read_count": number(read_count),
        }
        return cls.create(properties=properties, regions=[body])

    @property
    def domain(self) -> dict[str, Size]:
        return dict(zip((axis.data for axis in self.axes), self.extents.data, strict=True))

    @property
    def size_hints(self) -> dict[str, int]:
        return {name: n for name, n in by_axis(self.sizes.data, "s").items() if isinstance(n, int)}

    @property
    def choice(self) -> int:
        """Which of its back end's ways to run it has measured best. 0 is the cost model's."""
        return 0 if self.tuned is None else self.tuned.value.data

    @choice.setter
    def choice(self, choice: int) -> None:
        self.tuned = IntegerAttr(choice, 64) if choice else None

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

    def colliding_stores(self) -> list[StoreOp]:
        """Those by which several points may write one place, in an order that then matters."""
        return [op for op in self.find(StoreOp) if op.accumulate or op.indices]

    def dependence(self) -> dict[SSAValue, frozenset[str]]:
        """The axes along which each value of the body varies."""
        domain = frozenset(self.domain)
        along: dict[SSAValue, frozenset[str]] = dict.fromkeys(self.buffers, frozenset())
        for op in self.body.block.ops:
            own = variables(*op.expressions) & domain if isinstance(op, IndexedOp) else frozenset()
            axes = own.union(*(along[operand] for operand in op.operands))
            if isinstance(op, RowReduceOp | ContractOp | AttendOp):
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
        if self.size_hints:
            printer.print_string(
                f"sizes {bracketed(f'{s} = {n}' for s, n in self.size_hints.items())} "
            )
        printer.print_string(f"tuned {self.choice} " if self.tuned else "")
        printer.print_string("in_place " if self.in_place else "")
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
        size_hints = [value for _, value in sizes if isinstance(value, int)]
        if list(sizes) != list(by_axis(size_hints, "s").items()) or len(dict(domain)) < len(domain):
            parser.raise_error("sizes are named s0, s1, ... in order, and each axis appears once")
        choice = parser.parse_integer() if parser.parse_optional_keyword("tuned") else 0
        in_place = UnitAttr() if parser.parse_optional_keyword("in_place") else None
        body = parser.parse_region([*inputs, *outputs])
        if not body.blocks:
            body.add_block(Block())
        function = cls.of(name.data, kind, dict(domain), size_hints, len(inputs), body)
        function.choice, function.in_place = choice, in_place
        return function

    def verify_(self) -> None:
        self._verify_header()
        self._verify_kind()
        self._verify_expressions()
        along = self.dependence()
        self._verify_accesses(along)
        self._verify_products(along)

    def _verify_header(self) -> None:
        kind, names = self.kind.data, "".join(f"{axis.data} " for axis in self.axes)
        require(kind in KINDS, f"{kind} is not one of {', '.join(KINDS)}")
        fits = re.fullmatch(KINDS[kind], names) and len(self.axes) == len(self.extents.data)
        require(fits, f"a {kind} kernel cannot have the axes {names}")
        require(
            variables(*self.extents.data) <= self.size_hints.keys(), "extents may use only sizes"
        )
        require(all(isinstance(b.type, BufferType) for b in self.buffers), "expected only buffers")

    def _verify_kind(self) -> None:
        """Each kind has its own op and no other's. Only a reduction may have several."""
        kind = self.kind.data
        for owner, op_type in _OWN_OPS.items():
            count = len(self.find(op_type))
            if kind != owner:
                is_right = count == 0
            else:
                is_right = count >= 1 if kind == "reduction" else count == 1
            require(is_right, f"{count} {op_type.name} in a {kind}")

    def _verify_expressions(self) -> None:
        for op in self.find(IndexedOp):
            known = {*self.domain, *self.size_hints, *op.indices}
            unknown = ", ".join(sorted(variables(*op.expressions) - known))
            require(not unknown, f"{op.name} mentions {unknown}, which is no axis, size or index")

    def _verify_accesses(self, along: dict[SSAValue, frozenset[str]]) -> None:
        for store in self.find(StoreOp):
            require(store.buffer in self.outputs, "only outputs can be stored to")
            placed, varying = variables(store.offset), along[store.value]
            lost = [axis for axis in varying - placed if self.domain[axis] != 1]
            is_placed = not lost or store.indices or 0 in self.domain.values()
            is_inner = not placed.isdisjoint(("k", "j"))
            require(is_placed and not is_inner, "a store needs one offset for each of its values")
        require(all(op.buffer not in self.outputs for op in self.find(LoadOp)), "an output is read")

    def _verify_products(self, along: dict[SSAValue, frozenset[str]]) -> None:
        anchors: list[ContractOp | AttendOp] = [*self.find(ContractOp), *self.find(AttendOp)]
        for anchor in anchors:
            for operand, allowed in zip(anchor.operands, anchor.OPERAND_AXES, strict=False):
                is_right = all(axis[0] in f"d{allowed}" for axis in along[operand])
                require(is_right, f"an operand of {anchor.name} may vary only along {allowed}")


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
