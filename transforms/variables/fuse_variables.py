"""Stores each variable in the layout that its readers prefer.

Every road is planned before anything is rewritten. Then each read walks its variable's road back,
and each assign walks it forward, and `fuse-transdata` cancels what that makes redundant. Since
every op is right in every layout, no reader or writer can stand in the way.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ArrayAttr, ModuleOp, UnitAttr
from xdsl.ir import Operation, OpResult, SSAValue
from xdsl.passes import ModulePass
from xdsl.utils.disjoint_set import DisjointSet

from transroad.dialects import ge
from transroad.dialects.attributes import RoadAttr, spec_of, tensor_type
from transroad.dialects.ge.builder import Builder, Ref, Value
from transroad.dialects.stages import assigned_variables
from transroad.dialects.syntax import where
from transroad.support.errors import Error
from transroad.support.index import evaluate
from transroad.support.layout import Strides, TensorSpec
from transroad.support.road import Road, RoadStep, shortest, stored_form
from transroad.transforms.analysis.effects import users
from transroad.transforms.calls import declare_replacements
from transroad.transforms.driver import apply_patterns_once, builder_after, builder_before, retype


@dataclass(frozen=True)
class FuseVariables(ModulePass):
    """Moves the conversions that follow a variable's reads into its road."""

    name = "fuse-variables"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        declared = ge.declared_variables(op).items()
        sources = {name for x in ge.derived_variables(op).values() for name in x.source_names}
        variables = {name: x for name, x in declared if x.road is None and name not in sources}
        refs: dict[str, list[SSAValue]] = defaultdict(list)
        for ref in op.walk():
            if isinstance(ref, ge.RefOp):
                refs[ref.variable_name].append(ref.result)
        size_hints, order = ge.size_hints(op), {x: time for time, x in enumerate(op.walk())}
        roads = {name: _choose(x, refs[name], size_hints, order) for name, x in variables.items()}
        leaders = _leaders(op, variables)
        for name in sorted(assigned_variables(op) & variables.keys() & leaders.keys()):
            if not (variable := variables[name]).wanted and not variable.fixed:
                roads[name] = _with_dtype(roads[leaders[name]], _declared(variable))
                variable.wanted = UnitAttr()
        for value, name in leaders.items():
            if isinstance(value, OpResult) and isinstance(value.op, ge.AllReduceOp):
                _exchange_on_road(value.op, value.index, roads[name])
        moved = {name: x for name, x in variables.items() if _set_road(x, refs[name], roads[name])}
        patterns = _RoadPatterns(moved)
        apply_patterns_once(op, [patterns.read_back, patterns.assign_forward])
        declare_replacements(op)


def _declared(variable: ge.VariableOp) -> TensorSpec:
    return spec_of(variable.type).laid_out(None)


def _choose(
    variable: ge.VariableOp,
    refs: list[SSAValue],
    size_hints: Mapping[str, int],
    order: Mapping[Operation, int],
) -> Road:
    """The road that saves most. Between equals, the one that the data is on, or else the first.

    So a forward pass wins over its backward pass, and an evaluation graph finds its own road.
    """
    declared, held = _declared(variable), variable.held.data if variable.held else ()
    worth: Counter[Road] = Counter()
    reads = (op for ref in refs for op in users(ref) if isinstance(op, ge.ReadOp))
    preferred = [pair for read in reads for pair in _conversions(read.result, ())]
    for road, conversion in sorted(preferred, key=lambda pair: order[pair[1]]):
        worth[shortest(declared, _with_dtype(road, declared))] += _work_on(
            conversion.result, size_hints
        )
    if not worth and (layout := spec_of(variable.type).layout):
        worth[(RoadStep("transdata", declared.laid_out(layout)),)] = 0
    if not worth:
        return held
    best = held if variable.fixed else max(worth, key=lambda road: (worth[road], road == held))
    variable.wanted = UnitAttr() if best in worth else None
    if rejected := [RoadAttr(road) for road in worth if road != best]:
        variable.rejected = ArrayAttr(rejected)
    return best


def _conversions(value: SSAValue, road: Road) -> Iterator[tuple[Road, ge.TransdataOp]]:
    """The conversions that `value` reaches by moving bits, and by casts, which stay behind."""
    for op in users(value):
        if isinstance(op, ge.CastOp):
            yield from _conversions(op.result, road)
        elif isinstance(op, ge.BijectiveViewOp):
            order = op.order if isinstance(op, ge.TransposeOp) else ()
            kind = op.name.removeprefix("ge.")
            longer = (*road, RoadStep(kind, spec_of(op.result), order))  # type: ignore[arg-type]
            if not isinstance(op, ge.TransdataOp):
                yield from _conversions(op.result, longer)
            elif not isinstance(spec_of(op.result).layout, Strides):
                yield longer, op


def _work_on(value: SSAValue, size_hints: Mapping[str, int]) -> int:
    """How many times, in one call, an element of `value` is used."""

    def work(op: Operation) -> int:
        if isinstance(op, ge.CastOp | ge.ViewOp | ge.DecodeOp):
            return _work_on(op.result, size_hints)
        if isinstance(op, ge.ContractionOp):
            return evaluate(spec_of(op.result).numel * spec_of(op.lhs).shape[-1], size_hints)
        return evaluate(spec_of(value).numel, size_hints)

    return sum(map(work, users(value)))


def _leaders(module: ModuleOp, variables: Mapping[str, ge.VariableOp]) -> dict[object, str]:
    """What is updated element by element with a variable is best stored like that one.

    Gives that variable for each such name and value: optimizer state, and gradients.
    """
    accesses = [op for op in module.walk() if isinstance(op, ge.ReadOp | ge.AssignOp)]
    links: list[tuple[object, object]] = [
        (name, op.result if isinstance(op, ge.ReadOp) else op.value)
        for op in accesses
        if (name := ge.variable_of(op.ref)) in variables
    ]
    for op in module.walk():
        if isinstance(op, ge.ElementwiseOp):
            # One constant may serve updates that have nothing to do with each other.
            tensors = (
                x for x in op.operands if not isinstance(x.owner, ge.ConstantOp | ge.BroadcastOp)
            )
            links += [(op.result, operand) for operand in tensors]
    linked = [*dict.fromkeys([*variables, *(x for link in links for x in link)])]
    together = DisjointSet(linked)
    for link in links:
        together.union(*link)
    leaders = {together.find(name): name for name, x in variables.items() if x.wanted}
    return {x: leaders[root] for x in linked if (root := together.find(x)) in leaders}


def _exchange_on_road(op: ge.AllReduceOp, position: int, road: Road) -> None:
    if op.declared or not road:
        return
    declared = spec_of(op.results[position])
    sent = builder_before(op).wrap(op.operands[position]).along(_with_dtype(road, declared))
    op.operands[position] = sent.ssa
    uses, received = list(op.results[position].uses), retype(op.results[position], sent.spec)
    back = builder_after(op).wrap(received).back_along(road, declared)
    for use in uses:
        use.operation.operands[use.index] = back.ssa


def _with_dtype(road: Road, like: TensorSpec) -> Road:
    return tuple(replace(step, result=replace(step.result, dtype=like.dtype)) for step in road)


def _set_road(variable: ge.VariableOp, refs: list[SSAValue], road: Road) -> bool:
    """Gives it and its refs their new types. Tells whether its reads and assigns must change."""
    declared = _declared(variable)
    stored, before = stored_form(declared, road), spec_of(variable.type)
    variable.type, variable.road = tensor_type(declared), RoadAttr(road) if road else None
    if stored == before and all(step.op == "transdata" for step in road):
        return False
    for ref in refs:
        for user in users(retype(ref, stored)):
            if not isinstance(user, ge.ReadOp | ge.AssignOp):
                message = f"{user.name} hides what is done to @{variable.sym_name.data}"
                raise Error(message, where=where(user), hint="run expand-rows first")
    return True


@dataclass(frozen=True)
class _RoadPatterns:
    """Patterns for the reads and assigns of variables that have just been given a road."""

    variables: Mapping[str, ge.VariableOp]

    def read_back(self, op: ge.ReadOp, build: Builder) -> Value | None:
        """read(ref) -> read(ref), converted back to the declared form"""
        if (variable := self.variables.get(ge.variable_of(op.ref) or "")) is None:
            return None
        return Ref(build, op.ref).read().back_along(variable.steps, _declared(variable))

    def assign_forward(self, op: ge.AssignOp, build: Builder) -> list[Value] | None:
        """assign(ref, x) -> assign(ref, x converted to the stored form)"""
        if (variable := self.variables.get(ge.variable_of(op.ref) or "")) is None:
            return None
        Ref(build, op.ref).assign(build.wrap(op.value).along(variable.steps))
        return []
