"""Removes copies, by giving a temporary the storage of what it is copied from or to.

So `launch(%w -> %new); copy(%new -> %w)` becomes `launch(%w -> %w)`, an in-place store.

That is safe if every read would still find the contents that it finds now. Variables share no
memory with each other, and the runtime sees to it that a mutated argument shares none either.
"""

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern
from xdsl.rewriter import InsertPoint

from transroad.dialects import ge, kernel, task
from transroad.dialects.attributes import spec_of
from transroad.transforms.driver import (
    apply_patterns_once,
)
from transroad.transforms.tasks.aliasing import AliasAnalysis, is_temporary
from transroad.transforms.tasks.blocks import flat_blocks


@dataclass(frozen=True)
class ResolveAliases(ModulePass):
    """Removes copies, so that kernels read and write refs in place.

    A copy goes if its two ends can be one memory, with every read still finding the same contents.
    """

    name = "resolve-aliases"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        bodies, kernels = flat_blocks(op, self.name), kernel.kernels(op)
        for body in bodies:
            _share_refs(body)
        times = {x: time for body in bodies for time, x in enumerate(body.ops)}
        fences = [x for x in times if isinstance(x, task.FenceTaskOp)]
        analysis = AliasAnalysis(times, fences, kernels)
        # Reads go first, since only then does a kernel show that it reads where it is to write.
        reads = {x for x in times if isinstance(x, task.CopyOp) and not is_temporary(x.reads[0])}
        apply_patterns_once(op, [ElideCopy(analysis, reads)])
        apply_patterns_once(op, [ElideCopy(analysis, times.keys() - reads)])
        for launch in (x for x in times if isinstance(x, task.LaunchOp)):
            if not set(launch.reads).isdisjoint(launch.writes):
                kernels[launch.callee.root_reference.data].in_place = UnitAttr()


@dataclass
class ElideCopy(RewritePattern):
    """copy(%a -> %b) -> nothing, where one of the two is a temporary and can be the other."""

    analysis: AliasAnalysis
    candidates: Container[Operation]

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: task.CopyOp, rewriter: PatternRewriter, /) -> None:
        if op not in self.candidates:
            return
        (source,), (destination,) = op.reads, op.writes
        if source is not destination:
            temporary, kept = (
                (source, destination) if is_temporary(source) else (destination, source)
            )
            is_alike = is_temporary(temporary) and spec_of(source) == spec_of(destination)
            if not is_alike or not self.analysis.may_share(temporary, kept, op):
                return
            self._merge(temporary, kept, rewriter)
        rewriter.erase(op)

    def _merge(self, temporary: SSAValue, kept: SSAValue, rewriter: PatternRewriter) -> None:
        alloc, times = temporary.owner, self.analysis.times
        assert isinstance(alloc, Operation)
        if isinstance(later := kept.owner, Operation) and times[later] > times[alloc]:
            later.detach()
            rewriter.insert(later, InsertPoint.before(alloc))
            times[later] = times[alloc]
        temporary.replace_all_uses_with(kept)
        rewriter.erase(alloc)


def _share_refs(block: Block) -> None:
    """One ref for each variable, before all else."""
    refs: dict[str, list[ge.RefOp]] = defaultdict(list)
    for op in block.ops:
        if isinstance(op, ge.RefOp):
            refs[op.variable_name].append(op)
    for first, *others in reversed(refs.values()):
        for other in others:
            other.result.replace_all_uses_with(first.result)
            block.erase_op(other)
        block.detach_op(first)
        assert block.first_op is not None
        block.insert_op_before(first, block.first_op)
