"""Leaves only straight functions, which the passes after it plan each by itself.

A branch, a loop's body, and what follows a `ge.bind` become functions that a task runs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, SymbolRefAttr
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from transroad.dialects import ge, task
from transroad.dialects.attributes import RefType, SizesAttr, spec_of, tensor_type
from transroad.dialects.ge.builder import Builder, Ref
from transroad.dialects.stages import assigned_variables
from transroad.dialects.syntax import SymbolNames, number
from transroad.dialects.verify import sizes_of
from transroad.support.index import var, variables
from transroad.transforms.analysis.effects import functions, is_computed, users
from transroad.transforms.analysis.weights import source_of
from transroad.transforms.calls import inline
from transroad.transforms.driver import builder_before, remove_dead_ops, replace_value
from transroad.transforms.fusion.roots import is_free


@dataclass(frozen=True)
class OutlineRegions(ModulePass):
    """Makes a function of each branch, each loop's body, and each run of ops after a `ge.bind`.

    A loop carries its values in buffers, which its body updates in place.
    """

    name = "outline-regions"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if not any(isinstance(x, ge.ControlOp | ge.BindOp) for x in op.walk()):
            return
        inline(op, ge.calls_in(op))
        outliner = _Outliner(op)
        for function in outliner.functions:
            outliner.outline(function)
        remove_dead_ops(op)


class _Outliner:
    def __init__(self, module: ModuleOp):
        self._module, self._names = module, SymbolNames(module)
        self._assigned = assigned_variables(module)
        self.functions = [*functions(module)]
        """It grows by those that are made."""

    def outline(self, function: func.FuncOp) -> None:
        block = self._caller = function.body.block
        self._stem = function.sym_name.data
        if any(isinstance(op, task.CallTaskOp) for op in block.ops):
            return  # it has been here before
        for op in [*takewhile(lambda op: not isinstance(op, ge.BindOp), block.ops)]:
            if isinstance(op, ge.IfOp):
                self._branch(op)
            elif isinstance(op, ge.WhileOp):
                self._loop(op)
        for bind in reversed([op for op in block.ops if isinstance(op, ge.BindOp)]):
            self._stage_after(bind)

    def _branch(self, op: ge.IfOp) -> None:
        build = builder_before(op)
        outputs = [_buffer_like(build, result) for result in op.results]
        blocks = [region.detach_block(0) for region in op.regions]
        for block in blocks:
            _assign_yielded(block, outputs)
        reads, writes, properties = self._functions(blocks, ("then", "else"), outputs)
        properties["outputs"] = number(len(outputs))
        build.insert(task.IfTaskOp.between([op.condition, *reads], writes, **properties))
        _replace_by_reads(op, outputs)

    def _loop(self, op: ge.WhileOp) -> None:
        """The test runs once before it, and then at the end of each round."""
        build, body = builder_before(op), op.body.detach_block(0)
        goes_on = _inline_test(op, op.initial, op)
        buffers = [_buffer_like(build, value) for value in (goes_on, *body.args)]
        for buffer, first in zip(buffers, (goes_on, *op.initial), strict=True):
            Ref(build, buffer).assign(build.wrap(first))
        end = body.last_op
        assert end is not None
        end.operands = [_inline_test(op, end.operands, end), *end.operands]
        _assign_yielded(body, buffers)
        assert body.first_op is not None
        start = builder_before(body.first_op)
        for argument, buffer in zip([*body.args], buffers[1:], strict=True):
            _substitute(argument, Ref(start, buffer).read().ssa, start)
            body.erase_arg(argument)
        reads, writes, properties = self._functions([body], ("body",), buffers)
        build.insert(task.WhileTaskOp.between(reads, writes, **properties))
        _replace_by_reads(op, buffers[1:])

    def _stage_after(self, bind: ge.BindOp) -> None:
        """Later stages are calls already, and take from this one only what they cannot repeat."""
        parent, block = self._caller, Block()
        while not isinstance(end := bind.next_op, ge.BindOp | func.ReturnOp):
            assert end is not None
            block.add_op(parent.detach_op(end))
        if isinstance(end, func.ReturnOp):
            results = [*end.operands]
        else:
            made = (result for op in block.ops for result in op.results)
            results = [x for x in made if not all(map(block.is_ancestor, users(x)))]
        if not block.ops and not results:
            return
        block.add_op(func.ReturnOp(*results))
        build = builder_before(end)
        reads, writes, properties = self._functions([block], (bind.symbol.data,), [])
        operands, types = [*reads, *writes], [x.type for x in results]
        call = task.CallTaskOp.of(operands, types, read_count=number(len(reads)), **properties)
        build.insert(call)
        if isinstance(end, func.ReturnOp):
            end.operands = call.results
        else:
            _map_operands(parent, dict(zip(results, call.results, strict=True)))

    def _functions(
        self, blocks: Sequence[Block], names: Sequence[str], first: list[SSAValue]
    ) -> tuple[list[SSAValue], list[SSAValue], dict[str, Attribute | None]]:
        """Gives the values and the refs that all of them take, and a task's properties."""
        refs: dict[str, SSAValue] = {}
        for block in blocks:
            self._copy_free_ops(block)
            self._hoist_assigned_refs(block, refs)
        captured = dict.fromkeys([*first, *(x for block in blocks for x in _captured(block))])
        reads = [x for x in captured if not isinstance(x.type, RefType)]
        writes = [x for x in captured if isinstance(x.type, RefType)]
        callees = [
            self._function(*pair, [*reads, *writes]) for pair in zip(blocks, names, strict=True)
        ]
        properties = dict(zip(("callee", "otherwise"), callees, strict=False))
        return reads, writes, {**properties, "sizes": _free_symbols(blocks)}

    def _function(self, block: Block, name: str, captured: Sequence[SSAValue]) -> SymbolRefAttr:
        arguments = {x: block.insert_arg(x.type, at) for at, x in enumerate(captured)}
        for outer, argument in arguments.items():
            argument.name_hint = outer.name_hint
        _map_operands(block, arguments)
        name = self._names.claim(f"{self._stem}.{name}")
        function = func.FuncOp(name, ((), ()), Region(block), visibility="private")
        function.update_function_type()
        self._module.body.block.add_op(function)
        self.functions.append(function)
        return SymbolRefAttr(name)

    def _copy_free_ops(self, block: Block) -> None:
        """So views, constants and weights still fuse into their users."""
        copies: dict[SSAValue, SSAValue] = {}
        first = block.first_op
        assert first is not None

        def copy(value: SSAValue) -> None:
            if (
                value not in copies
                and isinstance(op := value.owner, Operation)
                and self._is_free(op)
            ):
                for operand in op.operands:
                    copy(operand)
                Rewriter.insert_op(op.clone(copies), InsertPoint.before(first))

        for value in _captured(block):
            copy(value)
        _map_operands(block, copies)

    def _is_free(self, op: Operation) -> bool:
        if isinstance(op, ge.ReadOp):
            name = ge.variable_of(op.ref)
            return name is not None and name not in self._assigned
        if isinstance(op, ge.TransdataOp):
            return not is_computed(source_of(op.source).owner)
        return isinstance(op, ge.RefOp) or is_free(op)

    def _hoist_assigned_refs(self, block: Block, refs: dict[str, SSAValue]) -> None:
        """The task then shows that it uses them, so no write is moved past it."""
        for op in [op for op in block.walk() if isinstance(op, ge.RefOp)]:
            if op.variable_name in self._assigned:
                if op.variable_name not in refs:
                    Rewriter.insert_op(copy := op.clone(), InsertPoint.at_start(self._caller))
                    refs[op.variable_name] = copy.result
                Rewriter.replace_op(op, [], [refs[op.variable_name]])


def _captured(block: Block) -> list[SSAValue]:
    used = dict.fromkeys(x for op in block.walk() for x in op.operands)
    return [x for x in used if not block.is_ancestor(x.owner)]


def _map_operands(block: Block, values: Mapping[SSAValue, SSAValue]) -> None:
    for op in block.walk():
        if not values.keys().isdisjoint(op.operands):
            op.operands = [values.get(x, x) for x in op.operands]


def _free_symbols(blocks: Sequence[Block]) -> SizesAttr | None:
    ops = [op for block in blocks for op in block.walk()]
    used = variables(*(size for op in ops for size in sizes_of(op)))
    free = used - {op.symbol.data for op in ops if isinstance(op, ge.BindOp)}
    return SizesAttr(tuple(map(var, sorted(free)))) if free else None


def _buffer_like(build: Builder, value: SSAValue) -> SSAValue:
    spec = spec_of(value)
    type = tensor_type(spec if spec.is_tiled and not spec.is_padded else spec.laid_out(None))
    buffer = build.insert(task.AllocOp.of([], [RefType(type)])).result
    buffer.name_hint = value.name_hint
    return buffer


def _inline_test(loop: ge.WhileOp, carried: Sequence[SSAValue], before: Operation) -> SSAValue:
    build, (*ops, end) = builder_before(before), loop.test.ops
    pairs = zip(loop.test.block.args, carried, strict=True)
    values: dict[SSAValue, SSAValue] = {
        argument: build.wrap(x).transdata(spec_of(argument).layout).ssa for argument, x in pairs
    }
    Rewriter.insert_op([op.clone(values) for op in ops], InsertPoint.before(before))
    return values.get(end.operands[0], end.operands[0])


def _assign_yielded(block: Block, buffers: Sequence[SSAValue]) -> None:
    end = block.last_op
    assert end is not None
    build = builder_before(end)
    for buffer, value in zip(buffers, end.operands, strict=True):
        Ref(build, buffer).assign(build.wrap(value))
    Rewriter.replace_op(end, func.ReturnOp())


def _substitute(old: SSAValue, new: SSAValue, build: Builder) -> None:
    old.replace_all_uses_with(build.wrap(new).transdata(spec_of(old).layout).ssa)


def _replace_by_reads(op: Operation, buffers: Sequence[SSAValue]) -> None:
    build = builder_before(op)
    for result, buffer in zip(op.results, buffers, strict=True):
        replace_value(result, Ref(build, buffer).read())
    Rewriter.erase_op(op)
