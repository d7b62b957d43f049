"""Repeated layers. Their body is stored and optimised once, and inlined when it is kernels."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import ClassVar

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, StringAttr, SymbolRefAttr, TensorType
from xdsl.ir import BlockArgument, Operation
from xdsl.irdl import (
    base,
    irdl_op_definition,
    prop_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import HasParent, MemoryWriteEffect

from transroad.dialects.attributes import RefType
from transroad.dialects.ge.refs import DerivedOp, RefOp, StorageOp, VariableOp, derived_variables
from transroad.dialects.syntax import TypedOp, require
from transroad.dialects.traits import FixedLayouts


@irdl_op_definition
class LayerCallOp(TypedOp):
    """Runs a private function, with `by` for the prefix `replacing` of its variables' names.

    What passes decide for the callee's variables holds for those that replace them. So both are
    declared alike, are only read, and are used by no other function. A ref operand is an argument
    that only calls use. A callee has no call, no fence and no op of training.
    """

    name = "ge.call"
    SUBJECT: ClassVar[str | None] = "callee"
    callee = prop_def(SymbolRefAttr)
    replacing = prop_def(StringAttr)
    by = prop_def(StringAttr)
    inputs = var_operand_def(base(TensorType) | base(RefType))
    outputs = var_result_def(TensorType)
    traits = traits_def(MemoryWriteEffect(), FixedLayouts(), HasParent(func.FuncOp))

    @property
    def callee_name(self) -> str:
        return self.callee.root_reference.data

    def renamed(self, variable: str) -> str:
        return self.by.data + variable.removeprefix(self.replacing.data)

    def verify_(self) -> None:
        refs = [x for x in self.inputs if isinstance(x.type, RefType)]
        require(len({*refs}) == len(refs), "it takes a ref twice")
        require(all(isinstance(x, BlockArgument) for x in refs), "a ref must be an argument")


def calls_in(module: ModuleOp) -> list[LayerCallOp]:
    functions = (op for op in module.ops if isinstance(op, func.FuncOp) and op.body.blocks)
    return [op for x in functions for op in x.body.block.ops if isinstance(op, LayerCallOp)]


def callees(module: ModuleOp) -> dict[str, func.FuncOp]:
    names = {call.callee_name for call in calls_in(module)}
    functions = {op.sym_name.data: op for op in module.ops if isinstance(op, func.FuncOp)}
    return {name: op for name, op in functions.items() if name in names}


def variables_used(op: Operation, derived: Mapping[str, DerivedOp]) -> list[str]:
    """With the sources of those that are derived."""
    names = [x.variable_name for x in op.walk() if isinstance(x, RefOp)]
    sources = [x for name in names if name in derived for x in derived[name].source_names]
    return [*dict.fromkeys(sources + names)]


def unlike_calls(module: ModuleOp) -> Iterator[tuple[LayerCallOp, str]]:
    """Each call that cannot share what is decided for its callee, and why."""
    if not (calls := calls_in(module)):
        return
    declared = {op.sym_name.data: op for op in module.ops if isinstance(op, StorageOp)}
    derived, functions = derived_variables(module), callees(module)
    own = {name: variables_used(function, derived) for name, function in functions.items()}

    # For each variable, what it stands for: a callee's variable, or None for any other use.
    roles: dict[str, set[tuple[str, str] | None]] = defaultdict(set)
    for op in module.ops:
        if isinstance(op, func.FuncOp) and op.sym_name.data not in functions:
            for name in variables_used(op, derived):
                roles[name].add(None)
        elif isinstance(op, VariableOp) and op.tied:
            for name in (op.sym_name.data, op.tied.root_reference.data):
                roles[name].add(None)
    for call in calls:
        for name in own[call.callee_name]:
            for each in (name, call.renamed(name)):
                roles[each].add((call.callee_name, name))

    def obstacles(call: LayerCallOp) -> Iterator[str]:
        for ref in (x for x in call.inputs if isinstance(x.type, RefType)):
            if not all(isinstance(use.operation, LayerCallOp) for use in ref.uses):
                yield "only calls may use a ref that it takes"
        for name in own[call.callee_name]:
            new = call.renamed(name)
            if new not in declared or not _is_alike(declared[name], declared[new], call):
                yield f"@{new} must be declared like @{name}"
            elif len(roles[name] | roles[new]) > 1:
                yield f"@{name} and @{new} may have no other use"

    for call in calls:
        if reason := next(obstacles(call), None):
            yield call, reason


def _is_alike(a: StorageOp, b: StorageOp, call: LayerCallOp) -> bool:
    if isinstance(a, DerivedOp) and isinstance(b, DerivedOp):
        has_own_sources = [*map(call.renamed, a.source_names)] == b.source_names
        return (
            has_own_sources and a.type == b.type and a.refresh.is_structurally_equivalent(b.refresh)
        )
    unnamed = {"sym_name": None}
    return type(a) is type(b) and a.properties | unnamed == b.properties | unnamed
