"""Checks a whole module: xDSL's verifiers, and what no op can check by itself."""

from collections.abc import Iterator, Sequence

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Block, Operation, SSAValue
from xdsl.utils.exceptions import DiagnosticException

from transroad.dialects import ge, kernel, task
from transroad.dialects.attributes import SizesAttr, spec_of, tensor_type
from transroad.dialects.ordering import check_order, uses_streams
from transroad.dialects.syntax import require, summary, where
from transroad.support.errors import Error, unknown
from transroad.support.index import Size, by_axis, substitute, variables
from transroad.support.layout import Strides


def verify(module: ModuleOp) -> None:
    """Raises an `Error` that gives the first faulty op and its source line."""
    scope = _Scope(module)
    op: Operation = module
    try:
        for op in module.walk():
            if op.regions and op is not module:
                _check_dominance(op)
        for op in module.walk(region_first=True):
            op.verify(verify_nested_ops=False)
            scope.check(op)
            if isinstance(op, func.FuncOp) and any(map(uses_streams, op.walk())):
                check_order(op.body.block)
    except DiagnosticException as error:
        raise Error(f"{op.name}: {error}", where=where(op), hint=summary(type(op))) from None
    except Error as error:
        hint = error.hint or summary(type(op))
        raise Error(error.message, where=error.where or where(op), hint=hint) from None


def _check_dominance(parent: Operation) -> None:
    """xDSL accepts a use before its definition, and even a cycle."""
    for block in parent.regions[0].blocks:
        defined: set[SSAValue] = set(block.args)
        for op in block.ops:
            if not defined.issuperset(op.operands):
                message = f"{op.name}: an operand is used before it is defined"
                raise Error(message, where=where(op), hint="move its definition up")
            defined.update(op.results)


class _Scope:
    """What the module declares."""

    def __init__(self, module: ModuleOp):
        self.symbols = ge.symbols(module)
        self.variables = ge.declared_variables(module)
        self.kernels = kernel.kernels(module)
        self.functions = {op.sym_name.data: op for op in module.ops if isinstance(op, func.FuncOp)}
        self._named: dict[tuple[Operation | None, str], Operation] = {}

    def check(self, op: Operation) -> None:
        if isinstance(symbol := op.get_attr_or_prop("sym_name"), StringAttr):
            first = self._named.setdefault((op.parent_op(), symbol.data), op)
            if first is not op:
                hint = f"rename this one, or the one at {where(first) or 'the first place'}"
                raise Error(f"@{symbol.data} is defined twice", hint=hint)
        if isinstance(op.parent_op(), func.FuncOp) or isinstance(op, func.FuncOp):
            for name in variables(*sizes_of(op)):
                if name not in self.symbols:
                    hint = f'declare it with ge.symbol "{name}" typical 8'
                    raise Error(f"{op.name}: the size {name} is not declared", hint=hint)
        if isinstance(op, ge.RefOp):
            if op.variable_name not in self.variables:
                raise unknown("variable", op.variable_name, self.variables)
            stored = self.variables[op.variable_name].stored
            require(spec_of(op.result) == stored, f"the variable is {tensor_type(stored)}")
        elif isinstance(op, ge.GradientOp):
            self._check_gradient(op)
        elif isinstance(op, ge.SymbolOp):
            require(self.symbols.get(op.symbol.data) is op, f"{op.symbol} must be declared once")
        elif isinstance(op, ge.VariableOp) and op.refresh:
            self._check_refresh(op, op.refresh.root_reference.data)
        elif isinstance(op, kernel.CallOp):
            self._check_call(op, op.reads, op.outputs)
        elif isinstance(op, task.LaunchOp):
            self._check_call(op, op.reads, op.writes)

    def _check_gradient(self, op: ge.GradientOp) -> None:
        if op.variable_name not in self.variables:
            raise unknown("variable", op.variable_name, self.variables)
        own, given = spec_of(self.variables[op.variable_name].type), spec_of(op.value)
        first = int(op.rows is not None)
        fits = (own.dtype, own.rank, own.shape[first:]) == (
            given.dtype,
            given.rank,
            given.shape[first:],
        )
        require(fits and own.dtype.is_float, f"{given} is no gradient of {own}")

    def _check_refresh(self, op: ge.VariableOp, name: str) -> None:
        if name not in self.functions:
            raise unknown("function", name, self.functions)
        for source in op.source_names:
            if source not in self.variables:
                raise unknown("variable", source, self.variables)
        given = [*(self.variables[source].stored for source in op.source_names), op.stored]
        taken = list(map(spec_of, self.functions[name].function_type.inputs))
        require(given == taken, f"@{name} must take the sources, and a ref to this variable")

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
            span = SizesAttr((substitute(buffer.type.span.data[0], sizes),))
            given = kernel.BufferType.of(spec_of(value))
            fits = given == kernel.BufferType(buffer.type.element, span)
            require(fits, f"@{name} takes {buffer.type}, not {given}")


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
