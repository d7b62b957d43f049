"""Checks a whole module: xDSL's verifiers, and what no op can check by itself."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Block, Operation, SSAValue
from xdsl.traits import IsolatedFromAbove
from xdsl.utils.exceptions import DiagnosticException, VerifyException

from transroad.dialects import ge, kernel, task
from transroad.dialects.attributes import SizesAttr, bracketed, spec_of, tensor_type
from transroad.dialects.ordering import check_barriers, check_order, uses_streams
from transroad.dialects.summaries import summary
from transroad.dialects.syntax import require, where
from transroad.support.encoding import part_names
from transroad.support.errors import Error, unknown
from transroad.support.index import Size, by_axis, evaluate, substitute, variables
from transroad.support.layout import Strides, TensorSpec

_GRAPHS = func.FuncOp | ge.ControlOp | ge.DerivedOp | task.SegmentOp
"""The ops in whose regions sizes are the module's symbols."""
_NOT_IN_CALLEES = ge.LayerCallOp | ge.FenceOp | ge.GradientOp | ge.ReplicatedOp | ge.AllReduceOp


def verify(module: ModuleOp) -> None:
    """Raises an `Error` that gives the first faulty op and its source line."""
    scope = _Scope(module)
    op: Operation = module
    try:
        for op in module.ops:
            _check_dominance(op, set())
        for op in module.walk(region_first=True):
            op.verify(verify_nested_ops=False)
            scope.check(op)
            if isinstance(op, func.FuncOp):
                ops = list(op.walk())
                _check_tasks(op, ops)
                _check_arena(ops, scope.symbols)
                scope.check_derived(ops)
                if bound := ge.bound_symbols(op):
                    _check_bound_first(op, op.body.block, bound)
            elif isinstance(op, task.SegmentOp) and op.overlapped:
                check_barriers(op)
        for op, reason in ge.unlike_calls(module):  # noqa: B007
            raise VerifyException(reason)
    except DiagnosticException as error:
        raise Error(f"{op.name}: {error}", where=where(op), hint=summary(type(op))) from None
    except Error as error:
        hint = error.hint or summary(type(op))
        raise Error(error.message, where=error.where or where(op), hint=hint) from None


def _check_dominance(op: Operation, visible: set[SSAValue]) -> None:
    """xDSL accepts a use before its definition, a cycle, and a use outside a value's region."""
    if not visible.issuperset(op.operands):
        message = f"{op.name}: an operand is used before it is defined"
        raise Error(message, where=where(op), hint="move its definition up")
    for block in (block for region in op.regions for block in region.blocks):
        inner = {*block.args} if op.has_trait(IsolatedFromAbove) else visible | {*block.args}
        for child in block.ops:
            _check_dominance(child, inner)
            inner.update(child.results)


def _check_bound_first(owner: Operation, block: Block, unbound: set[str]) -> None:
    for op in (owner, *block.ops):
        if isinstance(op, ge.BindOp):
            require(op.symbol.data in unbound, f"{op.symbol} is bound twice")
            unbound = unbound - {op.symbol.data}
        elif early := unbound & variables(*sizes_of(op)):
            message = f"{op.name}: the size {min(early)} is used where no ge.bind has given it"
            raise Error(message, where=where(op), hint="bind it earlier, and outside the region")
        for region in op.regions if op is not owner else ():
            _check_bound_first(op, region.block, unbound)


def _check_tasks(function: func.FuncOp, ops: Sequence[Operation]) -> None:
    if any(map(uses_streams, ops)):
        check_order(function.body.block)
    declared = sum(op.words.value.data for op in ops if isinstance(op, task.StatusOp))
    words = [
        op.status.value.data
        for op in ops
        if isinstance(op, task.LaunchOp) and op.status is not None
    ]
    require(
        sorted(words) == [*range(len(words))] and declared == len(words),
        "each status word belongs to one launch, and a task.status counts them",
    )
    freed: set[SSAValue] = set()
    for op in ops:
        if freed and not freed.isdisjoint(op.operands):
            raise Error(f"{op.name}: an operand has been freed", where=where(op))
        if isinstance(op, task.DeallocOp):
            freed.update(op.buffers)


def _check_arena(ops: Sequence[Operation], symbols: Mapping[str, ge.SymbolOp]) -> None:
    """Only at the typical sizes, since a proof for all sizes would be slow."""
    room, size_hints = 0, {name: op.typical.value.data for name, op in symbols.items()}
    bytes_of = cache(lambda spec: evaluate(spec.nbytes, size_hints))
    for op in ops:
        if isinstance(op, task.ArenaOp):
            room = evaluate(op.size.data[0], size_hints)
        elif isinstance(op, task.AllocOp) and op.offset:
            end = evaluate(op.offset.data[0], size_hints) + bytes_of(spec_of(op.result))
            if end > room:
                message = f"task.alloc: it ends at byte {end}, but the arena has {room}"
                hint = "put a larger task.arena before it, or run plan-memory"
                raise Error(message, where=where(op), hint=hint)


class _Scope:
    """What the module declares."""

    def __init__(self, module: ModuleOp):
        self.symbols = ge.symbols(module)
        self.variables = ge.declared_variables(module)
        self.derived = ge.derived_variables(module)
        self.kernels = kernel.kernels(module)
        self.stored = ge.stored_forms(module)
        self.functions = {op.sym_name.data: op for op in module.ops if isinstance(op, func.FuncOp)}
        self._named: dict[tuple[Operation | None, str], Operation] = {}

    def check(self, op: Operation) -> None:
        if isinstance(symbol := op.get_attr_or_prop("sym_name"), StringAttr):
            first = self._named.setdefault((op.parent_op(), symbol.data), op)
            if first is not op:
                hint = f"rename this one, or the one at {where(first) or 'the first place'}"
                raise Error(f"@{symbol.data} is defined twice", hint=hint)
        if isinstance(op.parent_op(), _GRAPHS) or isinstance(op, func.FuncOp):
            for name in variables(*sizes_of(op)):
                if name not in self.symbols:
                    hint = f'declare it with ge.symbol "{name}" typical 8'
                    raise Error(f"{op.name}: the size {name} is not declared", hint=hint)
        if isinstance(op, ge.RefOp):
            if op.variable_name not in self.stored:
                raise unknown("variable", op.variable_name, self.stored)
            stored = self.stored[op.variable_name]
            if spec_of(op.result) != stored:
                raise VerifyException(f"the variable is {tensor_type(stored)}")
        elif isinstance(op, ge.LayerCallOp):
            self._check_callee(op)
        elif isinstance(op, task.ControlTaskOp):
            self._check_control(op)
        elif isinstance(op, ge.BindOp | task.BindTaskOp) and op.symbol.data not in self.symbols:
            raise unknown("symbol", op.symbol.data, self.symbols)
        elif isinstance(op, ge.GradientOp):
            self._check_gradient(op)
        elif isinstance(op, ge.SymbolOp):
            require(self.symbols.get(op.symbol.data) is op, f"{op.symbol} must be declared once")
        elif isinstance(op, ge.VariableOp) and op.tied:
            first = self._variable(op.tied.root_reference.data)
            require(first.type == op.type and not first.tied, f"it cannot be tied to {op.tied}")
        elif isinstance(op, ge.InitializerOp):
            self._check_declared(op.variable_name, spec_of(op.type))
        elif isinstance(op, ge.EncodedOp):
            name, spec = op.variable.root_reference.data, spec_of(op.declared)
            parts = zip(part_names(name), op.encoding.data.parts(spec.shape), strict=True)
            for each in (*parts, *([] if op.no_master else [(name, spec)])):
                self._check_declared(*each)
        elif isinstance(op, ge.DerivedOp):
            given = [tensor_type(self._variable(name).stored) for name in op.source_names]
            require([*op.refresh.block.arg_types] == given, f"it takes {bracketed(given)}")
        elif isinstance(op, kernel.CallOp):
            self._check_call(op, op.reads, op.outputs)
        elif isinstance(op, task.LaunchOp):
            self._check_call(op, op.reads, op.writes)
            self._check_status(op)
            self._check_in_place(op)

    def check_derived(self, ops: Sequence[Operation]) -> None:
        """The store cannot refresh one in the middle of a call."""
        assigned = {ge.variable_of(op.ref) for op in ops if isinstance(op, ge.AssignOp)}
        for name, derived in self.derived.items() if assigned else ():
            if (name in assigned) == assigned.isdisjoint(derived.source_names):
                message = f"a function assigns only one of @{name} and its sources"
                raise Error(message, hint="assign both, or neither")

    def _check_callee(self, op: ge.LayerCallOp) -> None:
        if (callee := self.functions.get(op.callee_name)) is None:
            raise unknown("function", op.callee_name, self.functions)
        is_private = callee.sym_visibility == StringAttr("private") and callee.body.blocks
        require(is_private, f"{op.callee} must be private, and have a body")
        type = callee.function_type
        if (type.inputs.data, type.outputs.data) != (op.operand_types, op.result_types):
            raise VerifyException(f"{op.callee} is {type}")
        for inner in callee.walk():
            is_write = isinstance(inner, ge.AssignOp) and ge.variable_of(inner.ref) is not None
            if is_write or isinstance(inner, _NOT_IN_CALLEES):
                raise VerifyException(f"{op.callee} cannot have this {inner.name}")
            if isinstance(inner, ge.RefOp) and not inner.variable_name.startswith(
                op.replacing.data
            ):
                raise VerifyException(f"{inner.variable} does not start with {op.replacing}")

    def _check_control(self, op: task.ControlTaskOp) -> None:
        order = [*self.functions.values()]
        for name in op.callees:
            if (callee := self.functions.get(name)) is None:
                raise unknown("function", name, self.functions)
            is_later = op.parent_op() in order[: order.index(callee)] and callee.body.blocks
            require(is_later, f"@{name} must have a body, and come after its caller")
            wanted = callee.function_type.inputs.data, callee.function_type.outputs.data
            pairs = zip(wanted, (op.arguments, op.results), strict=True)
            if any([*map(spec_of, a)] != [*map(spec_of, b)] for a, b in pairs):
                raise VerifyException(f"@{name} is {callee.function_type}")

    def _check_gradient(self, op: ge.GradientOp) -> None:
        own, given = spec_of(self._variable(op.variable_name).type), spec_of(op.value)
        first = int(op.rows is not None)
        fits = (own.dtype, own.rank, own.shape[first:]) == (
            given.dtype,
            given.rank,
            given.shape[first:],
        )
        require(fits and own.dtype.is_float, f"{given} is no gradient of {own}")

    def _check_declared(self, name: str, spec: TensorSpec) -> None:
        own = spec_of(self._variable(name).type)
        require((own.dtype, own.shape) == (spec.dtype, spec.shape), f"@{name} is {own}, not {spec}")

    def _variable(self, name: str) -> ge.VariableOp:
        if name not in self.variables:
            raise unknown("variable", name, self.variables)
        return self.variables[name]

    def _check_status(self, op: task.LaunchOp) -> None:
        if isinstance(op.parent_op(), task.SegmentOp):
            has_checks = bool(self.kernels[op.callee.root_reference.data].find(kernel.CheckOp))
            message = "it has a status word just if its kernel has checks"
            require(has_checks == (op.status is not None), message)

    def _check_in_place(self, op: task.LaunchOp) -> None:
        if not self.kernels[op.callee.root_reference.data].in_place:
            is_apart = {*map(ge.storage_of, op.writes)}.isdisjoint(map(ge.storage_of, op.reads))
            require(is_apart, "it writes what it reads, but its kernel is not in_place")

    def _check_call(
        self,
        op: kernel.CallOp | task.LaunchOp,
        reads: Sequence[SSAValue],
        writes: Sequence[SSAValue],
    ) -> None:
        if (name := op.callee.root_reference.data) not in self.kernels:
            raise unknown("kernel", name, self.kernels)
        callee, sizes = self.kernels[name], by_axis(op.sizes.data if op.sizes else (), "s")
        counts = (
            len(callee.buffers) - len(callee.outputs),
            len(callee.outputs),
            len(callee.size_hints),
        )
        message = "@{} takes {} inputs, {} outputs and {} sizes".format(name, *counts)
        require((len(reads), len(writes), len(sizes)) == counts, message)
        for buffer, value in zip(callee.buffers, (*reads, *writes), strict=True):
            assert isinstance(buffer.type, kernel.BufferType)
            given, wanted = kernel.BufferType.of(spec_of(value)), buffer.type.with_sizes(sizes)
            if (given.element, given.span) != (wanted.element, wanted.span):
                raise VerifyException(f"@{name} takes {buffer.type}, not {given}")


def sizes_of(op: Operation) -> Iterator[Size]:
    """Every size that `op` introduces, without the index variables that it binds itself."""
    blocks: list[Block] = [block for region in op.regions for block in region.blocks]
    for value in (*op.results, *(argument for block in blocks for argument in block.args)):
        spec = spec_of(value)
        yield from spec.shape
        yield from spec.layout.strides if isinstance(spec.layout, Strides) else ()
    bound: dict[str, Size] = {}
    if isinstance(op, ge.IndexOp | ge.WindowOp):
        bound = by_axis([0] * spec_of(op.result).rank)
    elif isinstance(op, ge.IndexedMoveOp):
        bound = by_axis([0] * spec_of(op.picked).rank) | by_axis([0] * len(op.indices), "i")
    for attribute in op.properties.values():
        if isinstance(attribute, SizesAttr):
            for size in attribute.data:
                yield substitute(size, bound)
