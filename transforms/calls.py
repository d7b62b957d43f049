"""Lets the calls of a repeated layer share one optimised body, and inlines them in the end."""

from collections.abc import Iterable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ArrayAttr, ModuleOp, StringAttr, SymbolRefAttr
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from transroad.dialects import ge


@dataclass(frozen=True)
class InlineCalls(ModulePass):
    """Puts a copy of the callee, on the call's own variables, in the place of each `ge.call`."""

    name = "inline-calls"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        inline(op, ge.calls_in(op))


def inline(module: ModuleOp, calls: Iterable[ge.LayerCallOp]) -> None:
    """A callee goes with its last call."""
    callees = ge.callees(module)
    for call in calls:
        body = callees[call.callee_name].body.block
        values: dict[SSAValue, SSAValue] = dict(zip(body.args, call.inputs, strict=True))
        *ops, end = body.ops
        copies = [op.clone(values) for op in ops]
        for ref in (x for copy in copies for x in copy.walk() if isinstance(x, ge.RefOp)):
            ref.variable = SymbolRefAttr(call.renamed(ref.variable_name))
        Rewriter.replace_op(call, copies, [values[x] for x in end.operands])
    for name in callees.keys() - ge.callees(module).keys():
        Rewriter.erase_op(callees[name])


def inline_unlike_calls(module: ModuleOp) -> None:
    """Makes the module valid again, after a store's constraints have told some layers apart."""
    while unlike := [call for call, _ in ge.unlike_calls(module)]:
        inline(module, unlike)


def declare_replacements(module: ModuleOp) -> None:
    """Repeats what a pass has done to a callee's variables for their replacements."""
    declared = {op.sym_name.data: op for op in module.ops if isinstance(op, ge.StorageOp)}
    derived = ge.derived_variables(module)
    own = {name: ge.variables_used(x, derived) for name, x in ge.callees(module).items()}
    for call in ge.calls_in(module):
        for name in (x for x in own[call.callee_name] if call.renamed(x) != x):
            copy, new = declared[name].clone(), call.renamed(name)
            copy.sym_name = StringAttr(new)
            if isinstance(copy, ge.DerivedOp):
                copy.sources = ArrayAttr(SymbolRefAttr(call.renamed(x)) for x in copy.source_names)
            if type(declared.get(new)) is type(copy):
                Rewriter.replace_op(declared[new], copy)
            else:
                module.body.block.insert_op_after(copy, declared[name])
            declared[new] = copy
