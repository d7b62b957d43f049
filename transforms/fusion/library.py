"""A module's kernels. Equal ones are defined once, so identical layers compile once."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from xdsl.dialects import func
from xdsl.dialects.builtin import FusedLoc, ModuleOp, SymbolRefAttr
from xdsl.ir import Attribute, SSAValue

from transroad.dialects import ge, kernel
from transroad.dialects.fingerprint import fingerprint
from transroad.dialects.syntax import SymbolNames, merged_location
from transroad.transforms.fusion.domain import finish
from transroad.transforms.fusion.groups import Group
from transroad.transforms.fusion.trace import Trace


class Call(NamedTuple):
    """How to call a kernel."""

    inputs: list[SSAValue]
    properties: dict[str, Attribute | None]
    location: FusedLoc


class KernelLibrary:
    def __init__(self, module: ModuleOp):
        self.module, self.typical = module, ge.typical_sizes(module)
        self._known = {_key(op): name for name, op in kernel.kernels(module).items()}
        self._names = SymbolNames(module)

    def define(self, group: Group, outputs: Sequence[SSAValue], roots: set[SSAValue]) -> Call:
        trace = Trace(group, outputs, roots)
        function, sizes = finish(trace, self._names.free(_describe(group)), self.typical)
        key = _key(function)
        if key not in self._known:
            self._known[key] = self._names.claim(function.sym_name.data)
            first = next(op for op in self.module.ops if isinstance(op, func.FuncOp))
            self.module.body.block.insert_op_before(function, first)
        callee = SymbolRefAttr(self._known[key])
        properties: dict[str, Attribute | None] = {"callee": callee}
        properties["sizes"] = sizes if sizes.data else None
        return Call(list(trace.inputs), properties, merged_location(trace.ops, group.refusal))


def _describe(group: Group) -> str:
    """The first op and the last name, as in `matmul_gelu`."""
    hints = [member.name_hint for member in group.members if member.name_hint]
    last = [word for hint in hints[-1:] for word in hint.split("_") if word.isalpha()]
    return "_".join(dict.fromkeys([group.op.name.removeprefix("ge."), *last]))


def _key(function: kernel.FuncOp) -> Hashable:
    """A check's location counts, as it appears in the error."""
    return fingerprint(function), *(check.location for check in function.find(kernel.CheckOp))
