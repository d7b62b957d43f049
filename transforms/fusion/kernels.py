"""A module's kernels. Equal ones are defined once, so identical layers compile once."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from xdsl.dialects import func
from xdsl.dialects.builtin import FusedLoc, ModuleOp, SymbolRefAttr
from xdsl.ir import Attribute, Operation, SSAValue

from transroad.dialects import ge, kernel
from transroad.dialects.attributes import spec_of
from transroad.dialects.fingerprint import fingerprint
from transroad.dialects.syntax import SymbolNames, merged_location
from transroad.transforms.analysis.effects import is_computed
from transroad.transforms.fusion.body import KernelBody, build_body
from transroad.transforms.fusion.domain import finish
from transroad.transforms.fusion.groups import FusionGroup


class KernelCall(NamedTuple):
    """How to call a kernel."""

    inputs: list[SSAValue]
    properties: dict[str, Attribute | None]
    location: FusedLoc


class KernelTable:
    def __init__(self, module: ModuleOp):
        self.module, self.size_hints = module, ge.size_hints(module)
        self._known = {_key(op): name for name, op in kernel.kernels(module).items()}
        self._names = SymbolNames(module)
        self._built: dict[Hashable, Any] = {}

    def define(
        self, group: FusionGroup, outputs: Sequence[SSAValue], roots: set[SSAValue]
    ) -> KernelCall:
        """A group that is built like an earlier one is not traced again."""
        structure, numbers = _structure(group, outputs, roots)
        if structure not in self._built:
            body = build_body(group, outputs, roots)
            read, done = body.inputs, (op.results[0] for op in body.ops)
            self._built[structure] = (
                self._kernel(body),
                *([numbers[x] for x in xs] for xs in (read, done)),
            )
        (properties, inputs, results), values = self._built[structure], [*numbers]
        ops = (op for number in results if isinstance(op := values[number].owner, Operation))
        location = merged_location(ops, group.refusal)
        return KernelCall([values[number] for number in inputs], dict(properties), location)

    def _kernel(self, body: KernelBody) -> dict[str, Attribute | None]:
        """Gives the properties of a call."""
        group = body.group
        function, sizes = finish(body, self._names.free(_describe(group)), self.size_hints)
        key = _key(function)
        if key not in self._known:
            self._known[key] = self._names.claim(function.sym_name.data)
            first = next(op for op in self.module.ops if isinstance(op, func.FuncOp))
            self.module.body.block.insert_op_before(function, first)
        callee = SymbolRefAttr(self._known[key])
        properties: dict[str, Attribute | None] = {"callee": callee}
        properties["sizes"] = sizes if sizes.data else None
        return properties


def _structure(
    group: FusionGroup, outputs: Sequence[SSAValue], roots: set[SSAValue]
) -> tuple[Hashable, dict[SSAValue, int]]:
    """All that a trace depends on, and the numbers by which that knows the group's values."""
    numbers, parts = {member: i for i, member in enumerate(group.members)}, list[Hashable]()
    values = [*numbers]
    for value in values:
        op, is_own = value.owner, value in group.members or value not in roots
        parts.append(spec_of(value))
        if is_own and is_computed(op) and isinstance(op, Operation):
            for operand in op.operands:
                if operand not in numbers:
                    numbers[operand] = len(values)
                    values.append(operand)
            operands, properties = map(numbers.get, op.operands), map(repr, op.properties.items())
            may_fail = isinstance(op, ge.IndexedMoveOp | ge.DivOp | ge.RemOp)
            parts.append((op.name, *operands, *properties, op.location if may_fail else None))
        elif isinstance(op, ge.ConstantOp):
            parts.append(op.number)
    indices = *group.members.values(), *group.sources.values()
    return (group.shape, indices, tuple(map(numbers.get, outputs)), *parts), numbers


def _describe(group: FusionGroup) -> str:
    """The first op and the last name, as in `matmul_gelu`."""
    hints = [member.name_hint for member in group.members if member.name_hint]
    last = [word for hint in hints[-1:] for word in hint.split("_") if word.isalpha()]
    return "_".join(dict.fromkeys([group.op.name.removeprefix("ge."), *last]))


def _key(function: kernel.FuncOp) -> Hashable:
    """A check's location counts, as it appears in the error."""
    return fingerprint(function), *(check.location for check in function.find(kernel.CheckOp))
