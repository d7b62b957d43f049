"""Applies patterns.

A pattern is one of xDSL's `RewritePattern`s, or a function from an op, and a builder that stands
before it, to what replaces the op: a value, a list with one for each result, or None to leave it.
The list may leave out results at the end that have no use, and what is built before a None goes.
The annotation of `op` says which ops a function sees, and a pass's method has that pass's options.
A function need not think about locations, names or layouts: the driver keeps them.
"""

import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from inspect import isroutine
from typing import Any, TypeAlias, get_type_hints

from xdsl import builder as xdsl_builder
from xdsl.dialects.builtin import ModuleOp, UnknownLoc
from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import (
    GreedyRewritePatternApplier,
    PatternRewriter,
    PatternRewriteWalker,
    RewritePattern,
)
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.transforms.common_subexpression_elimination import cse

from transroad.dialects import ge
from transroad.dialects.attributes import RefType, spec_of, tensor_type
from transroad.dialects.ge.builder import Builder, Value
from transroad.dialects.ge.layers import LayerBuilder
from transroad.dialects.syntax import where
from transroad.dialects.traits import has_fixed_layouts
from transroad.support.dtypes import DType
from transroad.support.errors import Error, InternalError
from transroad.support.layout import TensorSpec
from transroad.transforms.analysis.effects import functions

REWRITES_PER_OP = 50
"""The budget. Patterns that need more are undoing each other."""

Replacement: TypeAlias = Value | Sequence[Value] | None
Pattern: TypeAlias = RewritePattern | Callable[[Any, Builder], Replacement]


@dataclass(frozen=True)
class Rewrite:
    """A pattern has fired on an op."""

    pattern: str
    op: str
    value: str | None
    where: str | None

    def __str__(self) -> str:
        value, place = f" %{self.value}" if self.value else "", self.where or "an unknown place"
        return f"{self.pattern} on {self.op}{value} at {place}"


_LISTENER: ContextVar[Callable[[Rewrite], None] | None] = ContextVar("rewrites", default=None)


@contextmanager
def tracing_patterns(listener: Callable[[Rewrite], None]) -> Iterator[None]:
    """Tells `listener` of each pattern that fires meanwhile in this thread."""
    token = _LISTENER.set(listener)
    try:
        yield
    finally:
        _LISTENER.reset(token)


def apply_patterns(module: ModuleOp, patterns: Sequence[Pattern]) -> bool:
    """Rewrites to a fixed point, removes dead ops, and tells whether anything changed."""
    changed, driver = False, _Driver(patterns)
    for function in functions(module):
        driver.budget = REWRITES_PER_OP * sum(1 for _ in function.walk())
        walker = PatternRewriteWalker(GreedyRewritePatternApplier([driver]))
        changed |= walker.rewrite_region(function.body)
        if driver.budget < 0:
            raise InternalError(f"patterns do not settle; the last was {driver.last}")
    return changed


def apply_patterns_once(module: ModuleOp, patterns: Sequence[Pattern]) -> bool:
    """Offers them each op in program order, but none of the ops that they make."""
    changed, driver = False, _Driver(patterns)
    for function in functions(module):
        for op in [op for op in function.body.walk() if driver.patterns_for(op)]:
            if op.parent is not None:  # an earlier rewrite may have erased it
                changed |= driver.rewrite(op, PatternRewriter(op))
    return changed


def remove_dead_ops(module: ModuleOp) -> None:
    apply_patterns(module, [])


def merge_equal_ops(module: ModuleOp) -> bool:
    """Common subexpression elimination. Tells whether any op went."""
    before = sum(1 for _ in module.walk())
    for function in functions(module):
        cse(function)
    return sum(1 for _ in module.walk()) < before


class _Driver(RewritePattern):
    def __init__(self, patterns: Sequence[Pattern]):
        self.budget, self.last = 0, ""
        self._patterns = [(_ops_seen_by(pattern), pattern) for pattern in patterns]
        self._by_type: dict[type[Operation], list[Pattern]] = {}

    def patterns_for(self, op: Operation) -> list[Pattern]:
        if type(op) not in self._by_type:
            self._by_type[type(op)] = [x for kinds, x in self._patterns if isinstance(op, kinds)]
        return self._by_type[type(op)]

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if self.budget >= 0 and self.rewrite(op, rewriter):
            self.budget -= 1

    def rewrite(self, op: Operation, rewriter: PatternRewriter) -> bool:
        """By the first pattern that fires."""
        for pattern in self.patterns_for(op):
            if _run(pattern, op, rewriter):
                self.last = _name_of(pattern)
                if listener := _LISTENER.get():
                    value = op.results[0].name_hint if op.results else None
                    listener(Rewrite(self.last, op.name, value, where(op)))
                return True
        return False


def _name_of(pattern: Pattern) -> str:
    return getattr(pattern, "__name__", type(pattern).__name__)


def _run(pattern: Pattern, op: Operation, rewriter: PatternRewriter) -> bool:
    try:
        if isinstance(pattern, RewritePattern):
            return _run_class(pattern, op, rewriter)
        return _run_function(pattern, op, rewriter)
    except (InternalError, MemoryError, RecursionError):
        raise
    except Exception as error:
        if isinstance(error, Error) and pattern.__module__.startswith("transroad."):
            raise  # ours refuse faulty input that way
        frames = traceback.extract_tb(error.__traceback__)
        file = getattr(sys.modules.get(pattern.__module__), "__file__", None)
        own = next((x for x in frames if x.filename == file), frames[-1])
        problem = f"raised {type(error).__name__} at {own.filename}:{own.lineno}"
        raise _faulty(pattern, f"{problem}, {_on(op)}: {error}") from error


def _on(op: Operation) -> str:
    return f"on the {op.name} at {where(op)}" if where(op) else f"on a {op.name}"


def _ops_seen_by(pattern: Pattern) -> Any:
    if isinstance(pattern, RewritePattern):
        return Operation
    hints = get_type_hints(pattern) if isroutine(pattern) else {}
    if "op" not in hints:
        problem = "must be a function with a parameter like `op: ge.AddOp`, or a RewritePattern"
        raise _faulty(pattern, problem)
    return hints["op"]


def _faulty(pattern: Pattern, problem: str) -> InternalError:
    return InternalError(f"the pattern {_name_of(pattern)} {problem}")


def _run_class(pattern: RewritePattern, op: Operation, rewriter: PatternRewriter) -> bool:
    """xDSL does not give the new ops the location of the old one."""
    rewriter.operation_insertion_handler.append(locate := partial(_locate, op))
    rewriter.has_done_action = False
    pattern.match_and_rewrite(op, rewriter)
    rewriter.operation_insertion_handler.remove(locate)
    return rewriter.has_done_action


def _locate(old: Operation, new: Operation) -> None:
    if isinstance(new.location, UnknownLoc):
        new.location = old.location


def _run_function(
    pattern: Callable[[Any, Builder], Replacement], op: Operation, rewriter: PatternRewriter
) -> bool:
    previous = op.prev_op
    if (replacement := pattern(op, LayerBuilder.like(op, rewriter))) is None:
        if rewriter.has_done_action:
            _erase_unused_between(previous, op, rewriter)
            rewriter.has_done_action = op.prev_op is not previous
        return rewriter.has_done_action
    values = replacement if isinstance(replacement, Sequence) else [replacement]
    if problem := _problem_with(values, op):
        raise _faulty(pattern, problem)
    for old, new in zip(op.results, values, strict=False):
        _redirect(old, new, rewriter)
    rewriter.erase(op)
    return True


def _erase_unused_between(
    first: Operation | None, end: Operation, rewriter: PatternRewriter
) -> None:
    """If what a pattern built in vain counted as a change, there would be no fixed point."""
    while (op := end.prev_op) and op is not first and not any(x.uses for x in op.results):
        op.operands = ()  # or the walker would visit their definitions again
        rewriter.erase(op)


def _problem_with(values: Sequence[object], op: Operation) -> str | None:
    for value in values:
        if not isinstance(value, Value):
            advice = "; use build.wrap" if isinstance(value, SSAValue) else ""
            return f"returned {type(value).__name__}, not a Value{advice}"
        if value.ssa.owner is op:
            return f"returned a result of the {op.name} itself; return None to leave it"
    if len(values) > len(op.results) or any(x.uses for x in op.results[len(values) :]):
        return f"returned {len(values)} values, but its {op.name} has {len(op.results)}"
    for old, new in zip(map(spec_of, op.results), values, strict=False):
        assert isinstance(new, Value)
        if (new.dtype, new.shape) != (old.dtype, old.shape):
            return f"returned {new.spec} for {old}, {_on(op)}"
    return None


def _redirect(old: SSAValue, new: Value, rewriter: PatternRewriter) -> None:
    new.ssa.name_hint = new.ssa.name_hint or old.name_hint
    if new.ssa.type != old.type and has_fixed_layout(old):
        kept = new.builder.wrap(new.ssa).transdata(spec_of(old).layout).ssa
        rewriter.replace_uses_with_if(old, kept, lambda use: has_fixed_layouts(use.operation))
    rewriter.replace_all_uses_with(old, new.ssa)


def replace_value(old: SSAValue, new: Value) -> None:
    """Outside a pattern: gives the users of `old` the value `new`, whose layout may differ."""
    assert isinstance(old.owner, Operation)
    _redirect(old, new, PatternRewriter(old.owner))


def has_fixed_layout(value: SSAValue) -> bool:
    return any(has_fixed_layouts(use.operation) for use in value.uses)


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
