"""A module's kernels. Equal ones are defined once, so identical layers compile once."""

from collections.abc import Hashable, Sequence

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, SymbolRefAttr
from xdsl.ir import Attribute, SSAValue

from transroad.dialects import ge, kernel
from transroad.dialects.syntax import SymbolNames
from transroad.transforms.fusion.domain import finish
from transroad.transforms.fusion.groups import Group
from transroad.transforms.fusion.trace import Trace


class KernelLibrary:
    def __init__(self, module: ModuleOp):
        self.module, self.typical = module, ge.typical_sizes(module)
        self._known = {_fingerprint(op): name for name, op in kernel.kernels(module).items()}
        self._names = SymbolNames(module)

    def define(
        self, group: Group, outputs: Sequence[SSAValue], roots: set[SSAValue]
    ) -> tuple[list[SSAValue], dict[str, Attribute | None]]:
        """The tensors that the kernel for `group` reads, and the properties of a call to it."""
        trace = Trace(group, outputs, roots)
        function, sizes = finish(trace, self._names.free(_describe(group)), self.typical)
        key = _fingerprint(function)
        if key not in self._known:
            self._known[key] = self._names.claim(function.sym_name.data)
            first = next(op for op in self.module.ops if isinstance(op, func.FuncOp))
            self.module.body.block.insert_op_before(function, first)
        callee = SymbolRefAttr(self._known[key])
        return list(trace.inputs), {"callee": callee, "sizes": sizes if sizes.data else None}


def _describe(group: Group) -> str:
    """The first op and the last name, as in `matmul_gelu`."""
    hints = [member.name_hint for member in group.members if member.name_hint]
    last = [word for hint in hints[-1:] for word in hint.split("_") if word.isalpha()]
    return "_".join(dict.fromkeys([group.op.name.removeprefix("ge."), *last]))


def _fingerprint(function: kernel.FuncOp) -> Hashable:
    """All but names. A check's location counts, as it appears in the error."""
    numbers: dict[SSAValue, int] = {buffer: i for i, buffer in enumerate(function.buffers)}
    parts: list[Hashable] = [function.kind, function.axes, function.extents, function.read_count]
    parts += [function.sizes, *(buffer.type for buffer in function.buffers)]
    for op in function.body.block.ops:
        location = op.location if isinstance(op, kernel.CheckOp) else None
        operands = tuple(numbers[operand] for operand in op.operands)
        parts.append((op.name, operands, *op.properties.items(), *op.result_types, location))
        for result in op.results:
            numbers[result] = len(numbers)
    return tuple(parts)
