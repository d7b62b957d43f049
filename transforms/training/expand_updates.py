"""Puts an optimizer's work in the place of a graph's `ge.gradient` ops.

Gradients are accumulated, averaged over ranks and clipped, in that order. All that can fail comes
before a fence, and every write after it, so the variables are always those of a whole step.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import dropwhile

from xdsl import builder as xdsl_builder
from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, StringAttr, UnitAttr
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.dialects.ge.builder import Builder, Ref, Value
from transroad.dialects.ge.graph import Declarations
from transroad.dialects.stages import SETTINGS_FUNCTION
from transroad.dialects.syntax import number, where
from transroad.support.dtypes import DType
from transroad.support.errors import Error, unknown
from transroad.support.layout import TensorSpec
from transroad.support.optimizers import FLAGS, SETTINGS, Rule, state_name
from transroad.support.selected_rows import SelectedRows
from transroad.transforms.analysis.effects import effects_of, functions, may_fail
from transroad.transforms.driver import builder_before
from transroad.transforms.training.gradients import Gradient, MaskedRows, MergedRows, clipped
from transroad.transforms.training.rules import Update
from transroad.transforms.variables.fence_writes import index_probe

GROUP_FUNCTION, VOTE_FUNCTION = "group", "vote"
"""Host functions. The first sums over the ranks. The second fails on all ranks if one has failed,
and gives the first rank's buffers."""
OPENING_FUNCTION = "opening"
"""Likewise fails on all ranks, unless they are about to make the same exchanges."""

_AnyGradient = Gradient | SelectedRows[Value]


@dataclass(frozen=True)
class Recipe:
    """What one call does with its gradients."""

    rules: Mapping[str, Rule]
    groups: int
    max_grad_norm: float | None = None
    accumulate: int = 1
    """How many calls make one update, from the mean of their gradients."""
    updates: bool = True
    """Whether this is the last of them."""
    sum_key: str = "grad"
    """The state in which the gradients of the earlier ones wait."""
    waiting: Mapping[str, TensorSpec] = field(default_factory=dict)
    """Variables that have a gradient there, though this call may give them none."""
    ranks: int = 0
    """None at all, if the step is not data-parallel."""
    travels_as_declared: bool = False
    """Whether gradients are exchanged in their declared layouts and in the order of `rules`, after
    the backward pass. Otherwise each goes as it is stored, as soon as it is ready."""


@dataclass(frozen=True)
class ExpandUpdates(ModulePass):
    """Puts accumulation, averaging, clipping and an optimizer's update in the place of gradients.

    Every variable that has a gradient is updated by the same rule.
    """

    name = "expand-updates"
    adam: bool = False
    """Whether the rule is Adam's. Otherwise it is SGD's."""
    flags: tuple[str, ...] = ()
    """Any of `momentum`, `nesterov`, `amsgrad`, `decoupled` and `maximize`."""
    max_grad_norm: float | None = None
    """The norm that the gradients together are clipped to."""
    accumulate: int = 1
    """How many calls make one update."""
    updates: bool = True
    """Whether this call is the last of them."""
    ranks: int = 0
    """How many ranks the gradients are averaged over, or 0 if the step is not data-parallel."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for flag in set(self.flags) - set(FLAGS):
            raise unknown("flag", flag, FLAGS)
        rules = dict.fromkeys(ge.declared_variables(op), Rule(self.adam, 0, frozenset(self.flags)))
        recipe = Recipe(
            rules, 1, self.max_grad_norm, self.accumulate, self.updates, ranks=self.ranks
        )
        expand_updates(op, recipe)


def expand_updates(module: ModuleOp, recipe: Recipe) -> None:
    """Declares the state that it needs, under `state_name`. That starts as zeros."""
    for function in functions(module):
        if given := [op for op in function.body.block.ops if isinstance(op, ge.GradientOp)]:
            _refuse_writes_in_regions(function)
            _UpdateBuilder(module, recipe, builder_before(given[-1])).expand(given)


def when_ready(given: Sequence[ge.GradientOp]) -> dict[ge.GradientOp, Operation]:
    """The gradients of one block as they become ready, each with the first op after that."""
    if not given:
        return {}
    assert given[0].parent is not None
    ops = list(given[0].parent.ops)
    times: dict[object, int] = {op: time for time, op in enumerate(ops)}
    ready = {op: 1 + max(times.get(x.owner, -1) for x in op.operands) for op in given}
    return {op: ops[ready[op]] for op in sorted(given, key=ready.__getitem__)}


def _refuse_writes_in_regions(function: func.FuncOp) -> None:
    """They could not wait for the fence."""
    for op in function.body.ops:
        if isinstance(op, ge.ControlOp) and effects_of(op).writes:
            hint = "yield the new value, and assign it after the gradients"
            raise Error(
                f"a training step cannot assign inside {op.name}", where=where(op), hint=hint
            )


def _after(last: Operation) -> list[Operation]:
    """The ops between it and its function's return."""
    assert last.parent is not None
    return [*dropwhile(lambda op: op is not last, last.parent.ops)][1:-1]


class _UpdateBuilder:
    def __init__(self, module: ModuleOp, recipe: Recipe, build: Builder):
        self.recipe, self.declarations = recipe, Declarations(module)
        self.variables, self.build = self.declarations.variables, build

    def expand(self, given: list[ge.GradientOp]) -> None:
        recipe = self.recipe
        wanted = [op for op in given if op.variable_name in recipe.rules]
        if len({op.variable_name for op in wanted}) < len(wanted):
            raise Error("a variable has several gradients", hint="add them up first")
        exchanges = bool(recipe.ranks) and recipe.updates
        means = self._early_means(wanted) if exchanges and not recipe.travels_as_declared else {}
        late = {x.variable_name: self._gradient(x) for x in wanted if x.variable_name not in means}
        for name, spec in recipe.waiting.items():
            self.declarations.variable(self.build, name, spec)
            late[name] = Gradient(self.build.full(spec.shape, 0, spec.dtype.arithmetic))
        late = {name: late[name] for name in recipe.rules if name in late}
        if recipe.accumulate > 1:
            late = {name: self._accumulated(name, x) for name, x in late.items()}
        if exchanges:
            late = {name: self._averaged(x) for name, x in late.items()}
            self._open(given[-1])
        every = {**late, **means}
        gradients = {name: every[name] for name in recipe.rules if name in every}
        if recipe.ranks:
            self._vote(given[-1])
        self._fence(given[-1], gradients)
        for name in gradients:
            self.variables[name].trained = UnitAttr()
        if recipe.updates:
            self._update(gradients)
        for name, gradient in gradients.items() if recipe.accumulate > 1 else ():
            total = gradient.value
            rest = self.build.full(total.shape, 0, total.dtype) if recipe.updates else total
            self._sum(name).assign(rest)
        for op in given:
            Rewriter.erase_op(op)

    def _early_means(self, wanted: Sequence[ge.GradientOp]) -> dict[str, Gradient]:
        """Each stands where its gradient is ready, so that its exchange can start there."""
        means, last = {}, self.build
        for op, after in when_ready(wanted).items():
            self.build = Builder.like(op, xdsl_builder.Builder(InsertPoint.before(after)))
            gradient = self._gradient(op)
            if self.recipe.accumulate > 1:
                gradient = self._accumulated(op.variable_name, gradient)
            mean = self._averaged(gradient)
            means[op.variable_name] = replace(mean, value=last.wrap(mean.value.ssa))
        self.build = last
        return means

    def _open(self, last: ge.GradientOp) -> None:
        assert last.parent is not None
        opening = ge.HostOp.of([], [], function=StringAttr(OPENING_FUNCTION))
        Rewriter.insert_op(opening, InsertPoint.at_start(last.parent))

    def _fence(self, last: ge.GradientOp, gradients: Mapping[str, _AnyGradient]) -> None:
        """The rows of a sparse gradient are checked before it, and again as they are updated."""
        sparse = (x for x in gradients.values() if isinstance(x, SelectedRows))
        probes = [index_probe(x.rows, x.height).ssa for x in sparse]
        is_final = not any(may_fail(x) for op in _after(last) for x in op.walk())
        self.build.insert(ge.FenceOp.of(probes, final=UnitAttr() if is_final else None))

    def _spec(self, name: str) -> TensorSpec:
        return spec_of(self.variables[name].type)

    def _state(self, name: str, key: str, spec: TensorSpec) -> Ref:
        return self.declarations.variable(self.build, state_name(name, key), spec)

    def _sum(self, name: str) -> Ref:
        spec = self._spec(name)
        return self._state(name, self.recipe.sum_key, TensorSpec(spec.dtype.arithmetic, spec.shape))

    def _gradient(self, op: ge.GradientOp) -> _AnyGradient:
        """Rows stay apart only if they are used at once, and by this process alone."""
        value, recipe = self.build.wrap(op.value), self.recipe
        value, rule = value.cast(value.dtype.arithmetic), recipe.rules[op.variable_name]
        if op.rows is None:
            return Gradient(value)
        height = self._spec(op.variable_name).shape[0]
        sparse = SelectedRows(self.build.wrap(op.rows), value, height)
        if "momentum" in rule.flags:  # as in PyTorch, rows roll on when their gradients stop
            return Gradient(sparse.to_dense())
        is_kept = recipe.accumulate > 1 or recipe.ranks
        return MaskedRows(sparse.to_dense()) if is_kept else sparse

    def _accumulated(self, name: str, gradient: _AnyGradient) -> Gradient:
        assert isinstance(gradient, Gradient)
        return type(gradient)(self._sum(name).read() + gradient.value / self.recipe.accumulate)

    def _vote(self, last: ge.GradientOp) -> None:
        """It follows all that can fail on one rank alone."""
        assert last.parent is not None
        later = _after(last)
        for op in (op for op in later if not isinstance(op, ge.AssignOp)):
            self.build.insert(last.parent.detach_op(op))
        assigns = [op for op in later if isinstance(op, ge.AssignOp) and ge.variable_of(op.ref)]
        own = [self.build.wrap(op.value).transdata(None).ssa for op in assigns]
        self.build.insert(ge.FenceOp.of())
        vote = ge.HostOp.of(own, [x.type for x in own], function=StringAttr(VOTE_FUNCTION))
        for op, shared in zip(assigns, self.build.insert(vote).results, strict=True):
            op.operands[1] = shared

    def _averaged(self, gradient: _AnyGradient) -> Gradient:
        assert isinstance(gradient, Gradient)
        mean = self.build.emit(
            ge.ReplicatedOp,
            [gradient.value],
            gradient.value.spec.laid_out(None),
            group=StringAttr(GROUP_FUNCTION),
            ranks=number(self.recipe.ranks),
            declared=UnitAttr() if self.recipe.travels_as_declared else None,
        )
        return type(gradient)(mean)

    def _update(self, gradients: Mapping[str, _AnyGradient]) -> None:
        spec = TensorSpec(DType.float64, (self.recipe.groups, len(SETTINGS)))
        table = self.build.emit(ge.HostOp, [], spec, function=StringAttr(SETTINGS_FUNCTION))
        ready = [self._merged(name, gradient) for name, gradient in gradients.items()]
        if (limit := self.recipe.max_grad_norm) is not None:
            ready = clipped(ready, self.build.full([], limit, DType.float64))
        for name, gradient in zip(gradients, ready, strict=True):
            self._apply(name, gradient, table)

    def _merged(self, name: str, gradient: _AnyGradient) -> Gradient:
        if not isinstance(gradient, SelectedRows):
            return gradient
        slots = self._state(name, "slot", TensorSpec(DType.int64, self._spec(name).shape[:1]))
        return MergedRows.of(gradient, slots)

    def _apply(self, name: str, gradient: Gradient, table: Value) -> None:
        rule, spec, count = self.recipe.rules[name], self._spec(name), None
        if rule.moments:
            counter = self._state(name, rule.counter, TensorSpec(DType.float64, ()))
            counter.assign(count := (counter.read() + 1).named("step"))
        refs = {key: self._state(name, key, spec) for key in rule.moments}
        refs[name] = self.declarations.variable(self.build, name, spec)
        wholes = {key: ref.read() for key, ref in refs.items()}
        old = {key: gradient.read(x).cast(spec.dtype.arithmetic) for key, x in wholes.items()}
        settings = {key: table.gather([], [rule.group, i]) for i, key in enumerate(SETTINGS)}
        update = Update(rule, settings, count)
        weight, new = update(old[name], gradient.value, old)
        values = {
            key: x.cast(spec.dtype).named("update") for key, x in {**new, name: weight}.items()
        }
        for key, value in {
            key: gradient.written(wholes[key], x) for key, x in values.items()
        }.items():
            refs[key].assign(value)
