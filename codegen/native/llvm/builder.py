"""Writes the control flow of one LLVM function.

Counters and addresses are index expressions, whose variables name LLVM registers. So the simplifier
that removed the views also sees through tiles and lanes. A Python `for` over one of the generators
here runs its body once for each copy of it that the generated code holds.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from llvmlite import ir

from transroad.codegen.native.llvm.values import F32, I64, PTR, VOID, Register, shaped
from transroad.dialects.kernel.access import LANE
from transroad.support.index import Atom, Size, is_nonnegative, terms, var, variables

USUAL_TRIPS, HOT_TRIPS = 4, 4096
"""How often LLVM is told that a loop runs. By itself it takes the deepest loop for the hottest, and
spills a matmul's accumulators to keep an epilogue's constants in registers."""


@dataclass(frozen=True)
class Local:
    """A variable that a loop updates. LLVM keeps it in a register."""

    address: Register
    type: ir.Type

    def get(self) -> Register:
        return self.address.load(self.type)

    def set(self, value: Register) -> None:
        self.address.store(value)


class Code:
    def __init__(self, module: ir.Module, name: str, parameters: Sequence[ir.Type], lanes: int):
        self.function = ir.Function(module, ir.FunctionType(VOID, parameters), name)
        self.function.attributes.add("nounwind")
        self._entry = ir.IRBuilder(self.function.append_basic_block("entry"))
        self.builder = ir.IRBuilder(self.function.append_basic_block("start"))
        self._entry.position_before(self._entry.branch(self.builder.block))
        self.arguments = [Register(self.builder, argument) for argument in self.function.args]
        self.lanes = lanes
        steps = ir.Constant(ir.VectorType(I64, lanes), list(range(lanes)))
        self.registers = {str(LANE): Register(self.builder, steps)}
        self.extents = {str(LANE): lanes}
        """What some of the registers are known to stay below."""

    def number(self, value: float, type: ir.Type = I64) -> Register:
        return Register(self.builder, ir.Constant(type, value))

    def floats(self, value: float) -> Register:
        return self.number(value, F32).spread(self.lanes)

    def zeros(self) -> Register:
        """The address of enough for a vector of any type."""
        module = self.function.module
        if "zeros" not in module.globals:
            type = ir.ArrayType(I64, 16)
            variable = ir.GlobalVariable(module, type, "zeros")
            variable.initializer, variable.linkage = ir.Constant(type, None), "private"
            variable.global_constant, variable.align, variable.type = True, 64, PTR
        return Register(self.builder, module.globals["zeros"])

    def local(self, initial: Register) -> Local:
        slot = self._entry.alloca(initial.type)
        slot.type = PTR
        local = Local(Register(self.builder, slot), initial.type)
        local.set(initial)
        return local

    def name(self, value: Register, below: int | None = None, name: str | None = None) -> Size:
        """An i64 as a variable of index expressions."""
        name = name or f"t{len(self.registers)}"
        self.registers[name] = value
        if below is not None:
            self.extents[name] = below
        return var(name)

    def opaque(self, size: Size) -> Size:
        """`size`, computed once here and not simplified any further."""
        return size if isinstance(size, int) else self.name(self.index(size))

    def is_uniform(self, size: Size) -> bool:
        return not any(self.registers[name].lanes for name in variables(size))

    def index(self, size: Size) -> Register:
        total = self.number(0)
        for monomial, coefficient in terms(size).items():
            term = self.number(coefficient)
            for atom in monomial:
                term = term * self._atom(atom)
            total = total + term
        return total

    def _atom(self, atom: Atom) -> Register:
        if isinstance(atom, str):
            return self.registers[atom]
        top, bottom = self.index(atom.numerator), self.index(atom.denominator)
        if not isinstance(atom.denominator, int):
            bottom = bottom.at_least(1)
        if is_nonnegative(atom.numerator):
            return top.apply("urem" if atom.is_remainder else "udiv", bottom)
        sign = top >> 63
        quotient = top.apply("xor", sign).apply("udiv", bottom).apply("xor", sign)
        return top - quotient * bottom if atom.is_remainder else quotient

    def _most(self, size: Size) -> int | None:
        if isinstance(size, int):
            return size
        return self.extents[str(size)] - 1 if str(size) in self.extents else None

    def least(self, a: Size, b: Size) -> Size:
        for small, large in ((a, b), (b, a)):
            if is_nonnegative(large - small, self.extents):
                return small
        known = [most + 1 for most in map(self._most, (a, b)) if most is not None]
        return self.name(self.index(a).at_most(self.index(b)), min(known, default=None))

    def positive(self, size: Size) -> Size:
        """`size`, or 0 if that is more."""
        return size if is_nonnegative(size) else self.name(self.index(size).at_least(0))

    @contextmanager
    def when(self, condition: Register) -> Iterator[None]:
        with self.builder.if_then(condition.raw):
            yield

    def forever(self) -> Iterator[ir.Block]:
        """An endless loop. Gives the block after it, for `leave`."""
        head, after = (self.function.append_basic_block(name) for name in ("loop", "after"))
        self.builder.branch(head)
        self.builder.position_at_end(head)
        yield after
        self.builder.branch(head)
        self.builder.position_at_end(after)

    def leave(self, after: ir.Block, condition: Register, trips: int = USUAL_TRIPS) -> None:
        body = self.function.append_basic_block("body")
        self.builder.cbranch(condition.raw, after, body).set_weights([1, trips])
        self.builder.position_at_end(body)

    def loop(self, count: Size, most: int | None = None, is_hot: bool = False) -> Iterator[Size]:
        """Counts from 0 to `count`, which is known not to exceed `most`."""
        if isinstance(count, int) and count <= 1:
            yield from range(count)
            return
        end, counter = self.index(count), self.local(self.number(0))
        for after in self.forever():
            now = counter.get()
            self.leave(after, now.compare(">=", end), HOT_TRIPS if is_hot else USUAL_TRIPS)
            yield self.name(now, self._most(count) or most)
            counter.set(now + 1)

    def vectors(self, count: Size, is_hot: bool = False) -> Iterator[tuple[Size, Register | None]]:
        """The start of each whole vector in `count`, and then of the rest, with its mask."""
        whole, rest, most = count // self.lanes, count % self.lanes, self._most(count)
        for number in self.loop(whole, most and most // self.lanes, is_hot):
            yield number * self.lanes, None
        if rest != 0:
            with self.when(self.index(rest) > 0):
                yield self.opaque(whole) * self.lanes, self.mask(rest)

    def mask(self, count: Size) -> Register | None:
        """The first `count` lanes, or None if that is sure to be all."""
        if is_nonnegative(count - self.lanes, self.extents):
            return None
        return self.index(LANE) < self.index(count)

    def cases(self, size: Size, choices: Iterable[int]) -> Iterator[int]:
        """One copy of the code for each value that `size` can have."""
        choices = [size] if isinstance(size, int) else list(choices)
        if len(choices) == 1:
            yield choices[0]
            return
        after = self.function.append_basic_block("after")
        switch = self.builder.switch(self.index(size).raw, after)
        for choice in choices:
            block = self.function.append_basic_block(f"case{choice}")
            switch.add_case(I64(choice), block)
            self.builder.position_at_end(block)
            yield choice
            self.builder.branch(after)
        self.builder.position_at_end(after)


@dataclass(frozen=True)
class Matrix:
    """Rows of float32 in a thread's scratch memory."""

    code: Code
    start: Register
    stride: Size

    def address(self, row: Size, column: Size) -> Register:
        return self.start.offset(self.code.index(row * self.stride + column), F32)

    def below(self, rows: Size) -> "Matrix":
        return Matrix(self.code, self.address(rows, 0), self.stride)

    def beside(self, columns: Size) -> "Matrix":
        return Matrix(self.code, self.address(0, columns), self.stride)

    def scalar(self, row: Size, column: Size) -> Register:
        return self.address(row, column).load(F32)

    def vector(self, row: Size, column: Size) -> Register:
        return self.address(row, column).load(shaped(F32, self.code.lanes))

    def put(self, row: Size, column: Size, value: Register) -> None:
        self.address(row, column).store(value)
