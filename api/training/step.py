"""A whole step of training as a Session's graph."""

import warnings
import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from threading import RLock
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn, optim

from transroad.dialects import ge, task
from transroad.dialects.attributes import spec_of
from transroad.dialects.stages import SETTINGS_FUNCTION, assigned_variables
from transroad.engine.loaded import LoadedGraph
from transroad.engine.loader import Loader
from transroad.frontends import ir
from transroad.frontends.named import Outputs
from transroad.frontends.source import Trace
from transroad.frontends.torch.internals import mark_stepped
from transroad.frontends.torch.training.optimizers import check_kind, settings_of
from transroad.gradients import wants_gradients
from transroad.graph import Call, Graph
from transroad.inputs import bind
from transroad.runtime.collectives import Communicator
from transroad.runtime.tensors.forms import Form
from transroad.saving.manifest import SavedStep
from transroad.saving.source import SavedSource
from transroad.support.errors import Error, InputError
from transroad.training.state import TrainingState
from transroad.training.vote import Bucket, OtherLayouts, Vote
from transroad.transforms.training.expand_updates import (
    GROUP_FUNCTION,
    OPENING_FUNCTION,
    VOTE_FUNCTION,
    Recipe,
    expand_updates,
    when_ready,
)

if TYPE_CHECKING:
    from transroad.frontends.torch.training.source import LossSource

_Forms = tuple[str, Sequence[Bucket]]
"""What the ranks must agree on, and the buckets that follow from it."""


class Loss(Outputs):
    """A loaded step's results, which a loop can still read as it read the loss."""

    def item(self) -> float:
        return self[0].item()

    __float__ = item


class TrainStep(Graph):
    """`step(*batch)` gives `loss_fn(model, *batch)`, and updates the Session's variables.

    It is a `Graph` too.
    """

    def __init__(
        self,
        name: str,
        source: "LossSource | SavedSource",
        state: TrainingState,
        loader: Loader,
        limits: tuple[float | None, int],
        group: Communicator | None,
    ):
        """`limits` are `max_grad_norm` and `accumulate`."""
        super().__init__(name, source, state.variables, loader)
        self._loss, self._state, self._vote = source, state, group and Vote(group)
        ranks = len(group.ranks) if group else 0
        self._recipe = Recipe({}, 0, *limits, sum_key=state.sum_key, ranks=ranks)
        self.lock = RLock()
        self._settings: list[list[float]] = []
        self._trained: frozenset[str] = frozenset()
        """The parameters that the running call has gradients for."""
        self._order: Sequence[str] = ()
        """The same, as their gradients become ready."""
        self._gradients: Trace | None = None
        self._known_forms: WeakKeyDictionary[LoadedGraph, _Forms] = WeakKeyDictionary()
        self._steps: WeakKeyDictionary[Trace, _StepVariants] = WeakKeyDictionary()
        weakref.finalize(self, state.copies.release, state.keys).atexit = False

    @property
    def optimizer(self) -> optim.Optimizer:
        """Its `param_groups` are read on each step, and its `state` is the Session's."""
        return self._state.optimizer

    def write_back(self) -> None:
        """Gives the model and the optimizer the Session's values now, and not on their next use."""
        with self.lock:
            self._open()
            self._state.write_back()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self.lock:
            self._open()
            self._loader.store.check_not_capturing("take a training step")
            if torch.is_autocast_enabled(self._loader.store.place.type):
                hint = 'put it inside loss_fn, or open the Session with precision="bf16"'
                warnings.warn(f"a step ignores autocast\n  hint: {hint}", RuntimeWarning, 2)
            results = (
                self._with_ranks(self._vote, args, kwargs)
                if self._vote
                else self._take(args, kwargs)
            )
            return Loss(results, results.names) if isinstance(results, Outputs) else results

    def _with_ranks(self, vote: Vote, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Gradients travel in their stored layouts, unless those differ from rank to rank."""
        try:
            vote.begin()
            return self._take(args, kwargs)
        except OtherLayouts:
            if self._recipe.travels_as_declared:
                raise
            self._recipe = replace(self._recipe, travels_as_declared=True)
        except BaseException as error:
            vote.fail(error)
            raise
        finally:
            vote.end()
        return self._with_ranks(vote, args, kwargs)

    def _take(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.follow()
        gradients, tensors = bind(self._loss, args, kwargs)
        if (variants := self._steps.get(gradients)) is None:
            variants = self._steps[gradients] = _StepVariants(gradients, self._recipe.rules)
        if isinstance(self._loss, SavedSource) and wants_gradients(tensors):
            hint = "detach the batch, or add the step from its module"
            raise InputError("a loaded step gives its batch no gradient", hint=hint)
        self._trained, self._order, self._gradients = variants.trained, variants.order, gradients
        return self._run(self._step(gradients, variants), tensors, (args, kwargs))

    def _latest_of_source(self) -> Trace | None:
        """It ends in gradients, since the optimizer's work is a pass."""
        return self._gradients

    @property
    def _updates(self) -> bool:
        return self._state.gradients.calls + 1 >= self._recipe.accumulate

    def _whole(
        self, loaded: LoadedGraph, traced: Trace, call: Call, tensors: Sequence[Tensor]
    ) -> Any:
        updates = self._updates
        if self._vote:
            names = [
                x
                for x in self._recipe.rules
                if x in {*self._trained, *self._state.gradients.waiting}
            ]
            self._vote.work = str((names, updates, sorted(traced.assigned)))
            forms = self._forms(loaded, names) if updates else ("", [])
            self._vote.forms, self._vote.sums.buckets = forms
        with self._loader.store.lock.exclusive:  # no reader finds the state half counted
            results = loaded.run(
                [x.detach() for x in tensors] if wants_gradients(tensors) else tensors
            )
            self._state.count(self._trained, updates)
        if updates:
            mark_stepped(self.optimizer)
        if wanting := [tensors[position] for position in traced.differentiated]:
            slopes = results[1][-len(wanting) :]
            torch.autograd.backward(wanting, [x / self._recipe.accumulate for x in slopes])
        return traced.finish(results, *call) if traced.finish else results

    def snapshot(self, optimizer: int) -> SavedStep:
        """What a saved step needs beside its traces and variables. The caller holds `lock`."""
        return SavedStep(
            **self._state.describe(),
            max_grad_norm=self._recipe.max_grad_norm,
            accumulate=self._recipe.accumulate,
            ranks=self._recipe.ranks,
            optimizer=optimizer,
        )

    def follow(self) -> None:
        """Takes the user's changes to the model and the optimizer. The caller holds `lock`."""
        self._state.follow()
        rules = self._state.rules
        self._settings[:] = settings_of(self.optimizer)  # in place, since built steps hold the list
        if rules is not self._recipe.rules or len(self._settings) != self._recipe.groups:
            self._loss.train(list(rules))
            self._steps.clear()
            self._recipe = replace(self._recipe, rules=rules, groups=len(self._settings))

    def _step(self, gradients: Trace, variants: "_StepVariants") -> Trace:
        """The graph with the optimizer's work in it."""
        updates = self._updates
        waiting = frozenset(self._state.gradients.waiting if updates else ()) - variants.trained
        if (key := (updates, waiting, self._recipe.travels_as_declared)) not in variants.steps:
            module = gradients.module.clone()
            specs = {name: self._variables[name].declared for name in sorted(waiting)}
            expand_updates(module, replace(self._recipe, updates=updates, waiting=specs))
            state = [x for x in ir.declarations_of(module) if x.name not in self._variables]
            self._state.declare_zeros(state)
            host: dict[str, Any] = {
                SETTINGS_FUNCTION: partial(_table, self._settings, self._loader.store.place)
            }
            if self._vote:
                host |= {OPENING_FUNCTION: self._vote.open, GROUP_FUNCTION: self._vote.sums}
                host[VOTE_FUNCTION] = self._vote
            assigned = {*gradients.assigned, *assigned_variables(module)}
            variants.steps[key] = replace(gradients, module=module, assigned=assigned, host=host)
        return variants.steps[key]

    def _forms(self, loaded: LoadedGraph, names: Sequence[str]) -> _Forms:
        if loaded not in self._known_forms:
            ops = (op for module in loaded.modules for op in module.walk())
            buckets = [op for op in ops if isinstance(op, ge.AllReduceOp | task.CollectiveOp)]
            forms: list[object] = [[*map(spec_of, (*op.operands, *op.results))] for op in buckets]
            if not self._recipe.travels_as_declared:
                forms += [self._variables[name].road for name in names]
                forms += self._order
            self._known_forms[loaded] = str(forms), [*map(_bucket_of, buckets)]
        return self._known_forms[loaded]

    def _retire(self) -> None:
        self._state.copies.release(self._state.keys)
        super()._retire()
        self._gradients = None
        self._steps.clear()


def check_step(
    model: object, loss_fn: object, optimizer: object, max_grad_norm: object, accumulate: object
) -> None:
    if not isinstance(model, nn.Module):
        raise Error(f"a step trains an nn.Module, not a {type(model).__name__}")
    if type(loss_fn).__module__ == nn.modules.loss.__name__ or not callable(loss_fn):
        hint = "as in lambda model, x, y: criterion(model(x), y)"
        raise Error(f"loss_fn takes the model and a batch, unlike {loss_fn!r}", hint=hint)
    check_kind(optimizer)
    check_limits(max_grad_norm, accumulate)


def check_limits(max_grad_norm: object, accumulate: object) -> None:
    is_limit = isinstance(max_grad_norm, int | float) and max_grad_norm > 0
    if max_grad_norm is not None and not is_limit:
        raise Error(f"max_grad_norm is None or a number above 0, not {max_grad_norm!r}")
    if type(accumulate) is not int or accumulate < 1:
        raise Error(f"accumulate is a number of calls from 1 up, not {accumulate!r}")


class _StepVariants:
    """The steps that have been made of one trace."""

    def __init__(self, gradients: Trace, wanted: Collection[str]):
        ops = [op for op in gradients.module.walk() if isinstance(op, ge.GradientOp)]
        self.order = [op.variable_name for op in when_ready(ops) if op.variable_name in wanted]
        self.trained = frozenset(self.order)
        self.steps: dict[object, Trace] = {}


def _bucket_of(op: ge.AllReduceOp | task.CollectiveOp) -> Bucket:
    sent = op.reads if isinstance(op, task.CollectiveOp) else op.operands
    forms = [Form.of_spec(spec_of(x), {}, torch.device("meta")) for x in sent]
    return forms[0].dtype, [prod(form.shape) for form in forms]


def _table(
    rows: list[list[float]], place: torch.device, _: Sequence[Tensor], sizes: Mapping[str, int]
) -> list[Tensor]:
    table = torch.tensor(rows, dtype=torch.float64, device="cpu")
    # From memory that is not pinned, a copy may wait for all that is queued.
    return [table if place.type == "cpu" else table.pin_memory().to(place, non_blocking=True)]
