"""A kernel, and a call of one."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar, Self, TypeAlias, TypeVar

from xdsl.dialects.builtin import (
    ArrayAttr,
    IntegerAttr,
    ModuleOp,
    StringAttr,
    SymbolRefAttr,
    UnitAttr,
)
from xdsl.dialects.utils import EnumAttribute
from xdsl.ir import (
    Block,
    Data,
    Operation,
    Region,
    SpacedOpaqueSyntaxAttribute,
    SSAValue,
)
from xdsl.irdl import (
    IRDLOperation,
    irdl_attr_definition,
    irdl_op_definition,
    opt_prop_def,
    prop_def,
    region_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer
from xdsl.traits import (
    IsolatedFromAbove,
    NoTerminator,
    Pure,
    SymbolOpInterface,
)
from xdsl.utils.exceptions import VerifyException

from transroad.dialects.attributes import (
    SizesAttr,
    bracketed,
    parse_bracketed,
    parse_size,
)
from transroad.dialects.kernel.access import Accesses, stored_operand
from transroad.dialects.kernel.body import (
    AttendGradientOp,
    AttendOp,
    BufferType,
    CheckOp,
    ContractOp,
    IndexedOp,
    LoadOp,
    MatrixOp,
    RowReduceOp,
    StoreOp,
)
from transroad.dialects.kernel.code_schedules import CODE_SCHEDULES, IntegerGemm
from transroad.dialects.kernel.cpu_schedules import CPU_SCHEDULES, CpuSchedule
from transroad.dialects.kernel.gpu_schedules import GPU_SCHEDULES, GpuSchedule, SerialScatter
from transroad.dialects.kernel.schedule import KernelKind, Schedule
from transroad.dialects.records import parse_record, show_record
from transroad.dialects.syntax import TypedOp, number, require
from transroad.dialects.traits import FixedLayouts
from transroad.support.index import (
    Size,
    by_axis,
    divide,
    evaluate,
    is_nonnegative,
    product,
    substitute,
    var,
    variables,
)

OpT = TypeVar("OpT", bound=Operation)

Schedules: TypeAlias = tuple[Schedule, ...]

SCHEDULES: dict[str, type[Schedule]] = {
    x.NAME: x for x in (*CPU_SCHEDULES, *CODE_SCHEDULES, *GPU_SCHEDULES)
}

_AXES = {
    KernelKind.pointwise: r"(d\d+ )*",
    KernelKind.reduction: r"(d\d+ )*(r\d+ )+",
    KernelKind.contraction: r"(d\d+ )*m n k ",
    KernelKind.attention: r"(d\d+ )*m n k j ",
    KernelKind.attention_gradient: r"(d\d+ )*m n k j (v )?",
}
_OWN_OPS: dict[KernelKind, type[Operation]] = {
    KernelKind.reduction: RowReduceOp,
    KernelKind.contraction: ContractOp,
    KernelKind.attention: AttendOp,
    KernelKind.attention_gradient: AttendGradientOp,
}


@irdl_attr_definition
class KindAttr(EnumAttribute[KernelKind], SpacedOpaqueSyntaxAttribute):
    """`pointwise`, `reduction`, `contraction`, `attention` or `attention_gradient`."""

    name = "kernel.kind"


@irdl_attr_definition
class SchedulesAttr(Data[Schedules]):
    """`<gemv<lanes = 16, unroll = 8>, packed_gemm<...>>`, in order of preference."""

    name = "kernel.schedules"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Schedules:
        schedule = partial(parse_record, parser, SCHEDULES)
        return tuple(parser.parse_comma_separated_list(parser.Delimiter.ANGLE, schedule))

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{', '.join(show_record(x.NAME, x) for x in self.data)}>")


@irdl_op_definition
class FuncOp(IRDLOperation):
    """A kernel: a scalar body over a domain, which a back end runs as its `schedule` says.

    Its sizes `s0, s1, ...` are arguments, each declared with a typical value. One that is
    `in_place` may be given the same memory for an input and an output. One that is `checked` is
    proved, for each new shape, to stay in bounds and to leave no element out.
    """

    name = "kernel.func"
    SYNTAX: ClassVar[str] = (
        "@name(%read: buffer, ...) -> (%written: buffer, ...) kind [axis < size, ...] "
        "(sizes [s0 = integer, ...])? (schedule [schedule, ...])? (in_place)? (checked)? { ... }"
    )
    sym_name = prop_def(StringAttr)
    kind_attr = prop_def(KindAttr, prop_name="kind")
    axes = prop_def(ArrayAttr[StringAttr])
    extents = prop_def(SizesAttr)
    sizes = prop_def(SizesAttr)
    read_count = prop_def(IntegerAttr)
    schedule = opt_prop_def(SchedulesAttr)
    in_place = opt_prop_def(UnitAttr)
    checked = opt_prop_def(UnitAttr)
    body = region_def("single_block")
    traits = traits_def(SymbolOpInterface(), IsolatedFromAbove(), NoTerminator())

    @classmethod
    def of(
        cls,
        name: str,
        kind: KernelKind,
        domain: dict[str, Size],
        size_hints: Sequence[int],
        read_count: int,
        body: Region,
    ) -> Self:
        properties = {
            "sym_name": StringAttr(name),
            "kind": KindAttr(kind),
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
    def kind(self) -> KernelKind:
        return KernelKind(self.kind_attr.data)

    @property
    def schedules(self) -> Schedules:
        return self.schedule.data if self.schedule else ()

    @schedules.setter
    def schedules(self, schedules: Schedules) -> None:
        self.schedule = SchedulesAttr(schedules) if schedules else None

    def is_scheduled_for(self, back_end: type[Schedule]) -> bool:
        return bool(self.schedules) and all(isinstance(x, back_end) for x in self.schedules)

    def hint(self, *axes: str) -> int:
        """How many points these axes have together, at the hinted sizes."""
        return evaluate(product(self.domain[axis] for axis in axes), self.size_hints)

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

    def separates(self, axis: str, store: StoreOp) -> bool:
        """Whether the place that a point stores to tells its position along `axis`."""
        extents, offset = dict(self.domain), store.offset
        for check in self.find(CheckOp):  # a store is masked unless its indices pass
            index, end = check.expressions
            for name, value in store.indices.items():
                if any(value is x and index == var(own) for own, x in check.indices.items()):
                    extents[name] = end
        if not variables(offset) <= {*extents, *self.size_hints}:
            return False
        stride = substitute(offset, {axis: var(axis) + 1}) - offset
        if stride == 0 or not variables(stride) <= self.size_hints.keys() or 0 in extents.values():
            return False
        position, _ = divide(offset, stride, extents)
        return divide(position, extents[axis], extents)[1] == var(axis)

    def are_independent(self, load: LoadOp, store: StoreOp) -> bool:
        """Whether no point of the domain loads what another one stores."""
        if load.indices or store.indices or store.accumulate:
            return False
        domain = self.domain
        if load.offset == store.offset:
            # Along an axis that it omits, other programs store what this one has yet to load.
            parallel = (axis for axis, extent in domain.items() if axis[0] in "dmn" and extent != 1)
            return variables(store.offset).issuperset(parallel)
        # Otherwise all loads must lie on one side of all stores, whichever two points make them.
        other_point = {axis: var(f"other_{axis}") for axis in domain}
        extents = domain | {str(other_point[axis]): extent for axis, extent in domain.items()}
        gap = load.offset - substitute(store.offset, other_point)
        return is_nonnegative(gap - 1, extents) or is_nonnegative(-gap - 1, extents)

    def colliding_stores(self) -> list[StoreOp]:
        """Those by which several points may write one place, in an order that then matters."""
        return [op for op in self.find(StoreOp) if op.accumulate or op.indices]

    def accesses(self) -> Accesses:
        return Accesses(self.body.block.ops, self.domain)

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_symbol_name(self.sym_name)
        count, arguments = self.read_count.value.data, self.body.block.args
        for lead, buffers in (("", arguments[:count]), (" -> ", arguments[count:])):
            printer.print_string(lead)
            with printer.in_parens():
                printer.print_list(buffers, printer.print_block_argument)
        domain = bracketed(f"{axis} < {extent}" for axis, extent in self.domain.items())
        printer.print_string(f" {self.kind} {domain} ")
        if self.size_hints:
            printer.print_string(
                f"sizes {bracketed(f'{s} = {n}' for s, n in self.size_hints.items())} "
            )
        if self.schedules:
            printer.print_string(
                f"schedule {bracketed(show_record(x.NAME, x) for x in self.schedules)} "
            )
        printer.print_string("in_place " if self.in_place else "")
        printer.print_string("checked " if self.checked else "")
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
        outputs, kind = buffers(), parser.parse_str_enum(KernelKind)
        domain = parse_bracketed(parser, lambda: named("<", lambda: parse_size(parser)))
        sizes: Sequence[tuple[str, Size]] = ()
        if parser.parse_optional_keyword("sizes"):
            sizes = parse_bracketed(parser, lambda: named("=", parser.parse_integer))
        size_hints = [value for _, value in sizes if isinstance(value, int)]
        if list(sizes) != list(by_axis(size_hints, "s").items()) or len(dict(domain)) < len(domain):
            parser.raise_error("sizes are named s0, s1, ... in order, and each axis appears once")
        schedules: Schedules = ()
        if parser.parse_optional_keyword("schedule"):
            schedules = parse_bracketed(parser, partial(parse_record, parser, SCHEDULES))
        flags = [x for x in ("in_place", "checked") if parser.parse_optional_keyword(x)]
        body = parser.parse_region([*inputs, *outputs])
        if not body.blocks:
            body.add_block(Block())
        function = cls.of(name.data, kind, dict(domain), size_hints, len(inputs), body)
        function.schedules = schedules
        function.properties |= dict.fromkeys(flags, UnitAttr())
        return function

    def verify_(self) -> None:
        self._verify_header()
        self._verify_kind()
        self._verify_expressions()
        accesses = self.accesses()
        self._verify_accesses(accesses.along)
        self._verify_products(accesses.along)
        self._verify_panels(accesses)
        self._verify_schedules(accesses)

    def _verify_header(self) -> None:
        kind, names = self.kind, "".join(f"{axis.data} " for axis in self.axes)
        fits = re.fullmatch(_AXES[kind], names) and len(self.axes) == len(self.extents.data)
        require(fits, f"a {kind} kernel cannot have the axes {names}")
        require(
            variables(*self.extents.data) <= self.size_hints.keys(), "extents may use only sizes"
        )
        require(all(isinstance(b.type, BufferType) for b in self.buffers), "expected only buffers")

    def _verify_kind(self) -> None:
        """Each kind has its own op and no other's. Only a reduction may have several."""
        kind = self.kind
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
            is_inner = not placed.isdisjoint(("k", "j", "v"))
            require(is_placed and not is_inner, "a store needs one offset for each of its values")
        require(all(op.buffer not in self.outputs for op in self.find(LoadOp)), "an output is read")

    def _verify_products(self, along: dict[SSAValue, frozenset[str]]) -> None:
        for op in self.find(AttendGradientOp):
            has_axis = "v" in self.domain
            require(has_axis == bool(op.slopes), 'just a "query" or a "key" has the axis v')
        for anchor in (op for op in self.body.block.ops if isinstance(op, MatrixOp)):
            for operand, allowed in zip(anchor.operands, anchor.operand_axes, strict=False):
                is_right = all(axis[0] in f"d{allowed}" for axis in along[operand])
                require(is_right, f"an operand of {anchor.name} may vary only along {allowed}")

    def _verify_panels(self, accesses: Accesses) -> None:
        for op in self.find(ContractOp):
            load = stored_operand(op.rhs).owner
            buffer = load.buffer.type if isinstance(load, LoadOp) else None
            if isinstance(buffer, BufferType) and (panels := buffer.panels):
                message = f"the right operand is not loaded as panels of {panels.width}"
                require(accesses.is_in_panels(op.rhs, panels), message)

    def _verify_schedules(self, accesses: Accesses) -> None:
        if not self.schedules:
            return
        is_uniform = any(map(self.is_scheduled_for, (CpuSchedule, GpuSchedule)))
        require(is_uniform, "its schedules must be all for a CPU or all for a GPU")
        combines = any(op.combiner for op in self.find(StoreOp))
        is_integer = any(op.is_integer for op in self.find(ContractOp))
        for schedule in self.schedules:
            try:
                require(schedule.KIND is self.kind, f"it is for a {schedule.KIND} kernel")
                is_for_floats = isinstance(schedule, CpuSchedule) and not isinstance(
                    schedule, IntegerGemm
                )
                require(not (is_integer and is_for_floats), "it multiplies only floats")
                takes_turns = isinstance(schedule, CpuSchedule | SerialScatter)
                require(takes_turns or not combines, "a store with a combiner needs serial_scatter")
                schedule.verify(accesses)
            except VerifyException as error:
                raise VerifyException(f"{schedule.NAME}: {error}") from None
        if not any(schedule.is_general for schedule in self.schedules):
            shape = {axis: n for axis, n in self.domain.items() if isinstance(n, int)}
            is_static = isinstance(self.schedules[0], CpuSchedule) and shape == self.domain
            is_taken = is_static and any(schedule.takes(shape) for schedule in self.schedules)
            require(is_taken, "it needs a schedule that takes every shape it can have")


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
    traits = traits_def(Pure(), FixedLayouts())

    @property
    def reads(self) -> Sequence[SSAValue]:
        return self.inputs[:-1] if self.partial else self.inputs

    def verify_(self) -> None:
        fits = not self.partial or (self.inputs and len(self.outputs) == 1)
        require(fits, "a partial kernel has one output, and an operand that it starts as")


def kernels(module: ModuleOp) -> dict[str, FuncOp]:
    return {op.sym_name.data: op for op in module.ops if isinstance(op, FuncOp)}
