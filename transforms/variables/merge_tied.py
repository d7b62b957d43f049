"""Leaves one name for each variable, so that refs with different names never alias."""

from collections.abc import Mapping
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ArrayAttr, ModuleOp, SymbolRefAttr
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from transroad.dialects import ge
from transroad.dialects.syntax import where
from transroad.support.errors import Error
from transroad.transforms.driver import apply_patterns_once


@dataclass
class RedirectTiedName(RewritePattern):
    """ref(@b) -> ref(@a), if @b is tied to @a. Likewise for a gradient."""

    ties: Mapping[str, SymbolRefAttr]

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: ge.RefOp | ge.GradientOp, rewriter: PatternRewriter, /) -> None:
        if op.variable_name in self.ties:
            op.variable = self.ties[op.variable_name]
            rewriter.notify_op_modified(op)


@dataclass(frozen=True)
class MergeTiedVariables(ModulePass):
    """Replaces each variable that is `tied` to another by that one."""

    name = "merge-tied-variables"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        variables = ge.declared_variables(op)
        if not (ties := {name: x.tied for name, x in variables.items() if x.tied}):
            return
        apply_patterns_once(op, [RedirectTiedName(ties)])
        for derived in ge.derived_variables(op).values():
            derived.sources = ArrayAttr(ties.get(x.root_reference.data, x) for x in derived.sources)
        for name, tie in ties.items():
            kept = variables[tie.root_reference.data]
            if kept.steps != variables[name].steps:
                message = f"@{name} is tied to {tie}, but has another road"
                hint = f"run {self.name} before fuse-variables"
                raise Error(message, where=where(variables[name]), hint=hint)
            kept.trained = kept.trained or variables[name].trained
            op.body.block.erase_op(variables[name])
