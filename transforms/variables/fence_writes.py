"""Makes a call all or nothing: whatever can fail comes before a fence, and every write after it.

A scatter into a KV cache can fail and is a write at once. So its indices are checked by themselves
first, and it can still be done in place.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from operator import or_

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.dialects.ge.builder import Value
from transroad.support.dtypes import DType
from transroad.support.index import Shape, Size
from transroad.transforms.analysis.effects import (
    functions,
    is_computed,
    may_fail,
    with_dependencies,
)
from transroad.transforms.calls import inline
from transroad.transforms.driver import builder_before
from transroad.transforms.variables.expand_rows import ExpandRows
from transroad.transforms.variables.promotion import promote_refs


@dataclass(frozen=True)
class FenceWrites(ModulePass):
    """Puts all that can fail before a `ge.fence`, and every assign after it.

    It leaves alone a function that has a fence, writes nothing or cannot fail. Only one with a
    fence keeps its calls.
    """

    name = "fence-writes"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        inline(op, [call for call in ge.calls_in(op) if not _has_fence(call.parent_block())])
        callees = ge.callees(op)
        blocks = [x.body.block for x in functions(op) if x.sym_name.data not in callees]
        if exposed := [*filter(_may_fail_midway, blocks)]:
            ExpandRows().apply(ctx, op)
        for block in exposed:
            _fence(block)


def mark_checks_as_repeats(module: ModuleOp) -> None:
    """Starts each function that can fail with a final fence."""
    for block in (function.body.block for function in functions(module)):
        if any(map(may_fail, block.walk())):
            Rewriter.insert_op(ge.FenceOp.of(final=UnitAttr()), InsertPoint.at_start(block))


def _may_fail_midway(block: Block) -> bool:
    writes = any(isinstance(op, ge.AssignOp) for op in block.walk())
    return writes and not _has_fence(block) and any(map(may_fail, block.walk()))


def _has_fence(block: Block | None) -> bool:
    return block is not None and any(isinstance(op, ge.FenceOp) for op in block.ops)


def _fence(block: Block) -> None:
    assigns, end = promote_refs(block), block.last_op
    assert end is not None
    fallible = [op for op in block.ops if any(map(may_fail, op.walk()))]
    alike: dict[Shape, list[Value]] = defaultdict(list)
    for probe in _probes(fallible):
        alike[probe.shape].append(probe)
    build = builder_before(end)
    # Those of one shape become one kernel.
    joined = [reduce(or_, (build.wrap(x.ssa) for x in probes)).ssa for probes in alike.values()]
    fence = build.insert(ge.FenceOp.of(joined, final=UnitAttr()))
    # A call, a branch or a loop has no probe, so it runs before the fence as a whole.
    whole = [op for op in fallible if not is_computed(op)]
    early = with_dependencies([fence, *whole])
    late = [op for op in block.ops if op not in early and op is not end]
    block.insert_ops_before([*map(block.detach_op, late), *assigns], end)


def _probes(ops: Iterable[Operation]) -> Iterator[Value]:
    """Booleans that nobody reads, and that cannot be computed without the checks of `ops`."""
    checked = set()
    for op in ops:
        build = builder_before(op)
        if isinstance(op, ge.DivOp | ge.RemOp) and 0 not in spec_of(op.result).shape:
            divisor = build.wrap(_unbroadcast(op.rhs))
            yield (divisor / divisor).cast(DType.bool)
        elif isinstance(op, ge.IndexedMoveOp) and 0 not in spec_of(op.picked).shape:
            for tensor, axis in zip(op.indices, op.indexed_axes, strict=True):
                indices, size = build.wrap(_unbroadcast(tensor)), spec_of(op.table).shape[axis]
                if (indices.ssa, size) not in checked:
                    checked.add((indices.ssa, size))
                    yield index_probe(indices, size)


def index_probe(indices: Value, size: Size) -> Value:
    """Cannot be computed unless all `indices` pick from an axis of this size."""
    return indices.builder.full([size], 1, DType.bool).gather(indices.shape, [indices])


def _unbroadcast(value: SSAValue) -> SSAValue:
    while isinstance(value.owner, ge.BroadcastOp):
        value = value.owner.source
    return value
