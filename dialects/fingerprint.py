"""When two kernels are the same."""

from collections.abc import Hashable

from xdsl.ir import SSAValue

from transroad.dialects import kernel


def fingerprint(function: kernel.FuncOp) -> Hashable:
    """All but names and locations. Its `repr` is the same in every process."""
    numbers: dict[SSAValue, int] = {buffer: i for i, buffer in enumerate(function.buffers)}
    parts: list[Hashable] = [function.kind, function.axes, function.extents, function.read_count]
    parts += [function.sizes, function.schedules, function.in_place]
    parts += [buffer.type for buffer in function.buffers]
    for op in function.body.block.ops:
        operands = tuple(numbers[operand] for operand in op.operands)
        parts.append((op.name, operands, *sorted(op.properties.items()), *op.result_types))
        for result in op.results:
            numbers[result] = len(numbers)
    return tuple(parts)
