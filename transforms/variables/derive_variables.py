"""Constant folding that cannot go stale.

What a graph computes from variables alone becomes a derived variable, with a region that
refreshes it. The store runs that when a source has been written, and only then.

A variable that is being trained gets only a shadow copy in bfloat16, which its update writes too.
"""

from collections import defaultdict
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ArrayAttr, ModuleOp, StringAttr, SymbolRefAttr
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.passes import ModulePass

from transroad.dialects import ge
from transroad.dialects.attributes import RefType, spec_of, tensor_type
from transroad.dialects.ge.builder import Builder, Ref
from transroad.dialects.syntax import SymbolNames
from transroad.support.index import evaluate
from transroad.support.layout import Strides, TensorSpec
from transroad.transforms.analysis.effects import functions, users
from transroad.transforms.analysis.variables import from_variables, is_whole, read_only_variables
from transroad.transforms.calls import declare_replacements
from transroad.transforms.driver import builder_after, remove_dead_ops, replace_value
from transroad.transforms.fusion.roots import is_free

SMALL_BYTES = 1 << 20
"""A copy up to this size is always worth its memory."""


@dataclass(frozen=True)
class DeriveVariables(ModulePass):
    """Hoists work on variables that the module does not assign into derived variables.

    A variable that is trained gets only its bfloat16 shadow copy, which its update writes too.
    """

    name = "derive-variables"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        declared = ge.declared_variables(op)
        trained = {name for name, x in declared.items() if x.trained}
        read_only = read_only_variables(op)
        names = SymbolNames(op)
        for function in functions(op):
            for value in _worth_keeping(function, read_only):
                _derive(op, value, names)
        for cast, assigns in _shadowed(op, trained):
            shadow, spec = _derive(op, cast.result, names), spec_of(cast.result)
            for assign in assigns:
                build = builder_after(assign)
                new = build.wrap(assign.value).cast(spec.dtype).transdata(spec.layout)
                _ref(build, shadow, spec).assign(new.named("shadow"))
        remove_dead_ops(op)
        declare_replacements(op)


def _shadowed(module: ModuleOp, trained: set[str]) -> list[tuple[ge.CastOp, list[ge.AssignOp]]]:
    """Each cast of a trained variable that feeds a matmul, and the writes that it must follow."""
    ops = [op for function in functions(module) for op in function.walk()]
    assigns, found = defaultdict(list), []
    for op in ops:
        if isinstance(op, ge.AssignOp):
            assigns[ge.variable_of(op.ref)].append(op)
    for op in ops:
        if isinstance(op, ge.CastOp) and isinstance(read := op.source.owner, ge.ReadOp):
            name = ge.variable_of(read.ref)
            can_follow = name in trained and is_whole(read) and all(map(is_whole, assigns[name]))
            if can_follow and _is_worth_keeping(op.result):
                found.append((op, assigns[name]))
    return found


def _worth_keeping(function: func.FuncOp, read_only: set[str]) -> list[SSAValue]:
    """The last values that depend on `steady` variables alone and save more than they take."""
    known = from_variables(function, read_only)
    needed: set[SSAValue] = set()
    chosen: list[SSAValue] = []
    for op in reversed(list(function.walk())):
        value = op.results[0] if op.results else None
        if value not in known:
            needed.update(op.operands)
        elif value in needed and value is not None:
            if _is_worth_keeping(value):
                chosen.append(value)
            else:
                needed.update(op.operands)
    return chosen


def _is_worth_keeping(value: SSAValue) -> bool:
    op, spec = value.owner, spec_of(value)
    if isinstance(spec.layout, Strides) or isinstance(op, ge.ReadOp):
        return False
    is_reused = isinstance(op, ge.TransdataOp | ge.CastOp) and any(map(_reuses, users(value)))
    if (is_free(op) or isinstance(op, ge.TransdataOp)) and not is_reused:
        return False
    ops = _backward_slice(value)
    sources = {x.result for x in ops if isinstance(x, ge.ReadOp)}
    growth = 5 if any(isinstance(x, ge.MixOp) for x in ops) else 2  # Winograd's is 4, and padding
    room = max(growth * sum(evaluate(spec_of(x).nbytes, {}) for x in sources), SMALL_BYTES)
    return evaluate(spec.nbytes, {}) <= room


def _reuses(op: Operation) -> bool:
    """Whether `op` is, or leads to, one that reads its operand's elements many times."""
    if isinstance(op, ge.ViewOp | ge.DecodeOp):
        return any(map(_reuses, users(op.result)))
    return isinstance(op, ge.MatrixOp)


def _backward_slice(value: SSAValue) -> list[Operation]:
    """The ops that compute `value` from reads, each after its operands."""
    done: dict[Operation, None] = {}
    todo = [value.owner]
    while todo:
        op = todo[-1]
        assert isinstance(op, Operation)
        operands = () if isinstance(op, ge.ReadOp) else op.operands
        waiting = [x.owner for x in operands if x.owner not in done]
        todo += reversed(waiting)
        if not waiting:
            done[op] = None
            todo.pop()
    return list(done)


def _derive(module: ModuleOp, value: SSAValue, names: SymbolNames) -> str:
    ops, spec = _backward_slice(value), spec_of(value)
    reads = {op.result: str(ge.variable_of(op.ref)) for op in ops if isinstance(op, ge.ReadOp)}
    name = names.claim(f"{next(iter(reads.values()))}.derived")
    refresh = Block(arg_types=[read.type for read in reads])
    copies: dict[SSAValue, SSAValue] = dict(zip(reads, refresh.args, strict=True))
    for read, argument in copies.items():
        argument.name_hint = read.name_hint
    for op in ops:
        if not isinstance(op, ge.ReadOp):
            refresh.add_op(copy := op.clone(copies))
            copy.location = op.location
    refresh.add_op(ge.YieldOp.of([copies[value]]))
    properties = {
        "sym_name": StringAttr(name),
        "type": tensor_type(spec),
        "sources": ArrayAttr(map(SymbolRefAttr, reads.values())),
    }
    declaration = ge.DerivedOp.create(properties=properties, regions=[Region(refresh)])
    first = next(op for op in module.ops if isinstance(op, func.FuncOp))
    module.body.block.insert_op_before(declaration, first)
    # A shadow copy is read along with its source, since a later assign writes to both.
    replace_value(value, _ref(builder_after(ops[0]), name, spec).read())
    return name


def _ref(build: Builder, name: str, spec: TensorSpec) -> Ref:
    ref = ge.RefOp.of([], [RefType(tensor_type(spec))], variable=SymbolRefAttr(name))
    return Ref(build, build.insert(ref).result)
