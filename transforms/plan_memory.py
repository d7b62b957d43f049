"""Places all temporaries in one arena, where those that are never alive together share bytes.

Offsets are index expressions that hold for every value of the symbols, so a new shape needs no new
plan. The typical values only decide which of several safe places is best.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from transroad.dialects import ge, task
from transroad.dialects.attributes import SizesAttr, spec_of
from transroad.support.index import Size, evaluate, is_nonnegative, round_up, upper_envelope
from transroad.transforms.driver import functions, users

ALIGNMENT = 64


@dataclass
class _Temporary:
    alloc: task.AllocOp
    size: Size
    first: int
    last: int
    offset: Size = 0

    @property
    def end(self) -> Size:
        return self.offset + self.size


@dataclass(frozen=True)
class PlanMemory(ModulePass):
    """Gives each temporary an offset in the arena."""

    name = "plan-memory"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        typical = ge.typical_sizes(op)
        for function in functions(op):
            _plan(function.body.block, typical)


def _plan(block: Block, typical: Mapping[str, int]) -> None:
    for old in [op for op in block.ops if isinstance(op, task.ArenaOp)]:
        block.erase_op(old)
    placed: list[_Temporary] = []
    for new in sorted(_temporaries(block), key=lambda t: -evaluate(t.size, typical)):
        alive = [t for t in placed if t.first <= new.last and new.first <= t.last]
        new.offset = _lowest_gap(new.size, alive, typical)
        new.alloc.offset = SizesAttr((new.offset,))
        placed.append(new)
    if placed:
        size = SizesAttr((upper_envelope(dict.fromkeys(t.end for t in placed)),))
        Rewriter.insert_op(task.ArenaOp.of(size=size), InsertPoint.at_start(block))


def _temporaries(block: Block) -> list[_Temporary]:
    """All allocations but results, which are the caller's, and what PyTorch allocates itself."""
    time = {op: position for position, op in enumerate(block.ops)}
    found = []
    for alloc in block.ops:
        if isinstance(alloc, task.AllocOp) and (uses := users(alloc.result)):
            is_foreign = any(
                isinstance(op, func.ReturnOp)
                or (isinstance(op, task.LibraryOp) and alloc.result in op.writes)
                for op in uses
            )
            if not is_foreign:
                size, times = spec_of(alloc.result).nbytes, [time[op] for op in uses]
                found.append(_Temporary(alloc, round_up(size, ALIGNMENT), min(times), max(times)))
    return found


def _lowest_gap(size: Size, alive: Sequence[_Temporary], typical: Mapping[str, int]) -> Size:
    spans = [(t.offset, t.end) for t in alive]
    ends = [0, *dict.fromkeys(end for _, end in spans)]
    for start in sorted(ends, key=lambda end: evaluate(end, typical)):
        if all(is_nonnegative(start - b) or is_nonnegative(a - start - size) for a, b in spans):
            return start
    return upper_envelope(ends)
