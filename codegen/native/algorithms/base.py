"""What the algorithms have in common.

Each cuts the domain into items, which threads take one at a time. The code for an item is fixed by
the kernel's schedule. How large the items are depends on the shape and the thread count, and
reaches that code as parameters.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import ClassVar, Generic, TypeVar

from llvmlite import ir
from xdsl.ir import SSAValue

from transroad.codegen.native.algorithms.point import Point
from transroad.codegen.native.llvm.builder import Code, Matrix
from transroad.codegen.native.llvm.values import F32, I64, PTR
from transroad.dialects import kernel
from transroad.dialects.kernel.access import loads_of
from transroad.support.index import (
    Size,
    axes,
    product,
    round_up,
    unflatten,
)
from transroad.support.target import CpuTarget

ITEM_STEPS = 8192
"""Work in less than so many vector operations is not worth handing to another thread."""

ITEMS_PER_THREAD = 8
"""With several each, threads finish together even if one is slowed down."""


@dataclass(frozen=True)
class Work:
    items: int
    parameters: Mapping[str, int]


S = TypeVar("S", bound=kernel.CpuSchedule)


class Algorithm(ABC, Generic[S]):
    """Writes the loops of one kind of schedule."""

    PARAMETERS: ClassVar[tuple[str, ...]]

    def __init__(self, function: kernel.FuncOp, schedule: S, target: CpuTarget):
        self.function, self.schedule, self.target = function, schedule, target
        self.lanes, self.accesses = schedule.lanes, function.accesses()
        self.domain, self.along = function.domain, self.accesses.along
        self.stores = self.accesses.stores
        self.batch = function.axes_named("d")
        self.has_checks = bool(function.find(kernel.CheckOp))

    @abstractmethod
    def partition(self, extents: Mapping[str, int], threads: int) -> Work: ...

    def scratch(self) -> Mapping[str, tuple[Size, Size]]:
        """The rows and columns of each float32 matrix that an item needs for itself."""
        return {}

    @abstractmethod
    def write_item(self, item: Size, origin: Point, scratch: Mapping[str, Matrix]) -> None: ...

    def scratch_offsets(self) -> list[Size]:
        """Where each matrix starts, and the last ends, in floats."""
        offsets: list[Size] = [0]
        for shape in self.scratch().values():
            offsets.append(offsets[-1] + round_up(product(shape), 16))
        return offsets

    def write(self, module: ir.Module, name: str) -> None:
        """Defines `name(table, record, item, scratch)`.

        The record holds each buffer's position in the table of addresses, then that of the status
        word if there are checks, the sizes and the parameters.
        """
        code = Code(module, name, [PTR, PTR, I64, PTR], self.lanes)
        table, record, item, memory = code.arguments
        count = len(self.function.buffers) + self.has_checks
        numbers = [*map(str, axes(len(self.function.size_hints), "s")), *self.PARAMETERS]
        words = [record.offset(code.number(i), I64).load(I64) for i in range(count + len(numbers))]
        for number, word in zip(numbers, words[count:], strict=True):
            code.name(word, name=number)
        addresses = [table.offset(word, PTR).load(PTR) for word in words[:count]]
        buffers = dict(zip(self.function.buffers, addresses, strict=False))
        origin = Point(code, self.function, addresses[-1] if self.has_checks else None, buffers, {})
        scratch = {
            label: Matrix(code, memory.offset(code.index(start), F32), shape[1])
            for (label, shape), start in zip(
                self.scratch().items(), self.scratch_offsets(), strict=False
            )
        }
        self.write_item(code.name(item), origin, scratch)
        code.builder.ret_void()

    def batches(self, extents: Mapping[str, int]) -> int:
        return prod(extents[axis] for axis in self.batch)

    def unravel(self, code: Code, number: Size, names: Sequence[str]) -> dict[str, Size]:
        """The positions on these axes of the point with this row-major number."""
        index = unflatten(number, tuple(self.domain[name] for name in names))
        return dict(zip(names, map(code.opaque, index), strict=True))

    def matrices(self, origin: Point, number: Size) -> Point:
        """The point of a contraction's batch with this number, which knows the matrix it picks."""
        point = origin.at(**self.unravel(origin.code, origin.code.opaque(number), self.batch))
        (op,) = self.function.find(kernel.ContractOp)
        point.hoist((index for x in loads_of(op.rhs) for index in x.indices.values()), self.along)
        return point

    def is_vectorizable(self, value: SSAValue, axis: str) -> bool:
        return self.accesses.is_vectorizable(value, axis, self.lanes)


def share(units: int, steps: int, threads: int) -> int:
    """How many of `units`, of `steps` vector operations each, make one item."""
    return max(-(-units // (threads * ITEMS_PER_THREAD)), -(-ITEM_STEPS // max(steps, 1)), 1)
