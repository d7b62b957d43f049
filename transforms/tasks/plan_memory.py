"""Places all temporaries in one arena, where those that are never alive together share bytes.

Across streams, that means that events put the last use of one before the first use of the other.

Offsets are index expressions that hold for every value of the symbols, so a new shape needs no new
plan. The typical values only decide which of several safe places is best.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from transroad.dialects import ge, task
from transroad.dialects.attributes import SizesAttr
from transroad.dialects.ordering import Order, stream_of
from transroad.support.index import Size, evaluate, is_at_least, upper_envelope
from transroad.transforms.analysis.effects import users
from transroad.transforms.tasks.blocks import flat_blocks


@dataclass
class _Temporary:
    alloc: task.AllocOp
    size: Size
    first: Operation
    lasts: Collection[Operation]
    """Its last task on each stream."""
    offset: Size = 0
    end: Size = 0
    typical: tuple[int, int] = (0, 0)
    """Its offset and its end at the typical sizes."""

    def place(self, offset: Size, size_hints: Mapping[str, int]) -> None:
        self.offset, self.end = offset, offset + self.size
        self.typical = evaluate(offset, size_hints), evaluate(self.end, size_hints)
        self.alloc.offset = SizesAttr((offset,))

    def dies_before(self, other: "_Temporary", order: Order) -> bool:
        return all(order.precedes(last, other.first) for last in self.lasts)


@dataclass(frozen=True)
class PlanMemory(ModulePass):
    """Gives each temporary an offset in the arena."""

    name = "plan-memory"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        size_hints = ge.size_hints(op)
        for block in flat_blocks(op, self.name):
            _plan(block, size_hints)


def _plan(block: Block, size_hints: Mapping[str, int]) -> None:
    for old in [op for op in block.ops if isinstance(op, task.ArenaOp)]:
        block.erase_op(old)
    order = Order(block)
    placed: list[_Temporary] = []
    for new in sorted(_temporaries(block, order), key=lambda t: -evaluate(t.size, size_hints)):
        alive = [t for t in placed if not (t.dies_before(new, order) or new.dies_before(t, order))]
        new.place(_lowest_gap(new.size, alive, size_hints), size_hints)
        placed.append(new)
    if placed:
        size = SizesAttr((upper_envelope(dict.fromkeys(t.end for t in placed)),))
        Rewriter.insert_op(task.ArenaOp.of(size=size), InsertPoint.at_start(block))


def _temporaries(block: Block, order: Order) -> Iterator[_Temporary]:
    for alloc in block.ops:
        if isinstance(alloc, task.AllocOp):
            uses = sorted(users(alloc.result), key=order.time.__getitem__)
            if uses and not any(_needs_own_memory(alloc, op) for op in uses):
                lasts = {stream_of(op): op for op in uses}
                yield _Temporary(alloc, alloc.size, uses[0], lasts.values())


def _needs_own_memory(alloc: task.AllocOp, user: Operation) -> bool:
    """Python allocates what it returns, and a caller or a user's op may keep what it is given."""
    if isinstance(user, task.PythonCallOp):
        is_custom = isinstance(user, task.LibraryCallOp) and user.is_custom
        return is_custom or alloc.result in user.writes
    return isinstance(user, func.ReturnOp)


def _lowest_gap(size: Size, alive: Sequence[_Temporary], size_hints: Mapping[str, int]) -> Size:
    ends: dict[Size, int] = {0: 0} | {t.end: t.typical[1] for t in alive}
    spans = dict.fromkeys((t.offset, t.end) for t in alive)
    above, length = sorted((t.typical for t in alive), reverse=True), evaluate(size, size_hints)
    reach = 0
    for start, typical in sorted(ends.items(), key=itemgetter(1)):
        while above and above[-1][0] < typical + length:
            reach = max(reach, above.pop()[1])
        # A proof is slow, so it is tried only where there is room at the typical sizes.
        if reach <= typical and all(
            is_at_least(start, b) or is_at_least(a, start + size) for a, b in spans
        ):
            return start
    return upper_envelope(ends)
