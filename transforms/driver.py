"""Applies patterns until none fires.

A pattern is a function from an op, and a builder that stands before it, to the value that replaces
its result, or None. The annotation of `op` says which ops it sees. It need not think about
locations, names or layouts: the driver keeps them.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, get_type_hints

from xdsl import builder as xdsl_builder
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import (
    GreedyRewritePatternApplier,
    PatternRewriter,
    PatternRewriteWalker,
    RewritePattern,
)
from xdsl.rewriter import InsertPoint, Rewriter

from transroad.dialects import ge, kernel
from transroad.dialects.attributes import RefType, spec_of, tensor_type
from transroad.dialects.ge.builder import Builder, Value
from transroad.support.dtypes import DType
from transroad.support.errors import InternalError
from transroad.support.layout import TensorSpec

REWRITES_PER_OP = 50
"""The budget. Patterns that need more are undoing each other."""

LAYOUT_BOUND = (func.ReturnOp, ge.LibraryOp, ge.HostOp, ge.AllReduceOp, kernel.CallOp)
"""Ops to which an operand's layout is more than a matter of speed."""


Pattern = Callable[[Any, Builder], Value | None]


def functions(module: ModuleOp) -> Iterator[func.FuncOp]:
    """The functions that have a body."""
    return (op for op in list(module.ops) if isinstance(op, func.FuncOp) and op.body.blocks)


def apply_patterns(module: ModuleOp, patterns: Sequence[Pattern]) -> bool:
    """Rewrites to a fixed point, removes dead ops, and tells whether anything changed."""
    changed = False
    for function in functions(module):
        driver = _Driver(patterns, REWRITES_PER_OP * len(function.body.block.ops))
        walker = PatternRewriteWalker(GreedyRewritePatternApplier([driver]))
        changed |= walker.rewrite_region(function.body)
        if driver.budget < 0:
            raise InternalError(f"patterns do not settle; the last was {driver.last}")
    return changed


class _Driver(RewritePattern):
    def __init__(self, patterns: Sequence[Pattern], budget: int):
        self.patterns = [(get_type_hints(pattern)["op"], pattern) for pattern in patterns]
        self.budget, self.last = budget, ""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if self.budget < 0:
            return
        builder = Builder.like(op, rewriter)
        for kinds, pattern in self.patterns:
            if isinstance(op, kinds) and (new := pattern(op, builder)) is not None:
                self.budget, self.last = self.budget - 1, pattern.__name__
                _redirect(op.results[0], new, rewriter)
                rewriter.erase(op)
                return


def _redirect(old: SSAValue, new: Value, rewriter: PatternRewriter) -> None:
    new.ssa.name_hint = new.ssa.name_hint or old.name_hint
    if new.ssa.type != old.type and has_bound_layout(old):
        kept = new.builder.wrap(new.ssa).transdata(spec_of(old).layout).ssa
        rewriter.replace_uses_with_if(old, kept, lambda u: isinstance(u.operation, LAYOUT_BOUND))
    rewriter.replace_all_uses_with(old, new.ssa)


def replace_value(old: SSAValue, new: Value) -> None:
    """Outside a pattern: gives the users of `old` the value `new`, whose layout may differ."""
    assert isinstance(old.owner, Operation)
    _redirect(old, new, PatternRewriter(old.owner))


def has_bound_layout(value: SSAValue) -> bool:
    return any(isinstance(use.operation, LAYOUT_BOUND) for use in value.uses)


def users(value: SSAValue) -> list[Operation]:
    return list(dict.fromkeys(use.operation for use in value.uses))


def builder_before(op: Operation) -> Builder:
    return Builder.like(op, xdsl_builder.Builder(InsertPoint.before(op)))


def builder_after(op: Operation) -> Builder:
    return Builder.like(op, xdsl_builder.Builder(InsertPoint.after(op)))


def matmul_like(op: ge.MatmulOp | ge.ConvolutionOp, a: Value, b: Value, dtype: DType) -> Value:
    """`a @ b`, which may round its operands as much as `op` may."""
    product = a.matmul(b, dtype, op.tf32 is not None)
    assert isinstance(product.ssa.owner, ge.MatmulOp)
    product.ssa.owner.keeps_precision = op.keeps_precision
    return product


def retype(value: SSAValue, spec: TensorSpec) -> SSAValue:
    """The same tensor or ref, in place, under another type."""
    type = tensor_type(spec)
    return Rewriter.replace_value_with_new_type(
        value, RefType(type) if isinstance(value.type, RefType) else type
    )
