"""Splits a graph between two engines, by moving the ops that one supports into new modules.

What stays calls each part with `ge.host`, so the parts run as one model.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import Rewriter

from transroad.dialects import ge
from transroad.dialects.attributes import SizesAttr, spec_of
from transroad.dialects.ge.graph import GraphBuilder
from transroad.dialects.verify import sizes_of
from transroad.support.index import var, variables
from transroad.transforms.analysis.effects import functions, is_computed, live_ins
from transroad.transforms.driver import builder_before, replace_value


def outline(
    module: ModuleOp, supports: Callable[[Operation], bool], names: Iterator[str]
) -> dict[str, ModuleOp]:
    """The parts by the names under which `module` now calls them. Each has a `@main`."""
    parts: dict[str, ModuleOp] = {}
    for function in functions(module):
        for ops in _sort_into_rounds(function.body.block, supports):
            name = next(names)
            parts[name] = _extract(module, ops, name)
    return parts


def _sort_into_rounds(block: Block, supports: Callable[[Operation], bool]) -> list[list[Operation]]:
    """The two sides take turns, each doing all that it can. Gives the supported side's rounds."""
    round_of: dict[Operation | Block, int] = {block: 0}
    rounds: dict[int, list[Operation]] = defaultdict(list)
    last_effect = last_bind = 0
    for op in list(block.ops):
        earliest = max((round_of[operand.owner] for operand in live_ins(op)), default=0)
        earliest = max(earliest, last_bind)
        if not is_computed(op):
            earliest = max(earliest, last_effect)
        if isinstance(op, func.ReturnOp):
            earliest = max(earliest, max(rounds, default=0))
        is_supported = is_computed(op) and supports(op)
        round_of[op] = earliest + (earliest % 2 != is_supported)
        last_effect = last_effect if is_computed(op) else round_of[op]
        last_bind = round_of[op] if isinstance(op, ge.BindOp) else last_bind
        rounds[round_of[op]].append(block.detach_op(op))
    for number in sorted(rounds):
        block.add_ops(rounds[number])
    return [rounds[number] for number in sorted(rounds) if number % 2]


def _extract(module: ModuleOp, ops: Sequence[Operation], name: str) -> ModuleOp:
    inside = set(ops)
    inputs = list(dict.fromkeys(x for op in ops for x in op.operands if x.owner not in inside))
    outputs = [
        x for op in ops for x in op.results if any(u.operation not in inside for u in x.uses)
    ]
    part = GraphBuilder(module=ModuleOp([op.clone() for op in ge.symbols(module).values()]))
    copies: dict[SSAValue, SSAValue] = {}
    for value in inputs:
        spec = spec_of(value)
        copies[value] = part.input(value.name_hint or "input", spec.dtype, spec.shape).ssa
    for op in ops:
        part.point.insert(op.clone(copies)).location = op.location
    results = [part.wrap(copies[value]).transdata(None) for value in outputs]
    outer = builder_before(ops[0])
    operands = [outer.wrap(value).transdata(None).ssa for value in inputs]
    types = [result.ssa.type for result in results]
    symbols = sorted(variables(*(size for op in ops for size in sizes_of(op))))
    sizes = SizesAttr(tuple(map(var, symbols))) if symbols else None
    call = outer.insert(ge.HostOp.of(operands, types, function=StringAttr(name), sizes=sizes))
    for old, new in zip(outputs, call.results, strict=True):
        replace_value(old, outer.wrap(new))
    for op in reversed(ops):
        Rewriter.erase_op(op)
    return part.finish(*results)
