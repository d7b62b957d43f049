"""A whole step of training as a Session's graph."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from threading import RLock
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn, optim

from transroad.dialects import ge, task
from transroad.dialects.attributes import spec_of
from transroad.engine.loader import Loaded, Loader
from transroad.frontends import ir
from transroad.frontends.named import Outputs
from transroad.frontends.source import Traced
from transroad.frontends.torch.internals import mark_stepped
from transroad.frontends.torch.training.optimizers import check_kind, settings_of
from transroad.frontends.torch.training.source import LossSource
from transroad.graph import Graph
from transroad.runtime.collectives import Group
from transroad.saving.source import SavedSource
from transroad.support.errors import Error, StateError
from transroad.support.optimizers import state_name
from transroad.training.mirror import Mirror
from transroad.transforms.training.expand_updates import (
    GROUP_FUNCTION,
    SETTINGS_FUNCTION,
    Recipe,
    expand_updates,
)
from transroad.transforms.variables.analysis import assigned_variables


class Loss(Outputs):
    """A loaded step's results, which a loop can still read as it read the loss."""

    def item(self) -> float:
        return self[0].item()

    __float__ = item


class TrainStep(Graph):
    """`step(*batch)` gives `loss_fn(model, *batch)`, and updates the Session's variables."""

    def __init__(
        self,
        name: str,
        source: LossSource | SavedSource,
        mirror: Mirror,
        loader: Loader,
        recipe: Recipe,
        group: Group | None,
    ):
        super().__init__(name, source, mirror.variables, loader)
        self._loss, self._mirror, self._recipe, self._group = source, mirror, recipe, group
        self.lock = RLock()
        self._calls = 0
        """Since the last update."""
        self._waiting: frozenset[str] = frozenset()
        """The variables for which those calls have left gradients."""
        self._settings: list[list[float]] = []
        self._known_forms: WeakKeyDictionary[Loaded, str] = WeakKeyDictionary()
        self._steps: WeakKeyDictionary[Traced, _Variants] = WeakKeyDictionary()

    @property
    def optimizer(self) -> optim.Optimizer:
        """Its `param_groups` are read on each step. The Session keeps its state."""
        return self._mirror.optimizer

    def write_back(self) -> None:
        """Copies the variables into the model, and their state into the optimizer."""
        with self.lock:
            self._open()
            self._mirror.write_back()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self.lock:
            self._open()
            self._loader.store.check_not_capturing("take a training step")
            self._follow_optimizer()
            if torch.is_autocast_enabled(self._loader.store.place.type):
                hint = 'put it inside loss_fn, or open the Session with precision="bf16"'
                warnings.warn(f"a step ignores autocast\n  hint: {hint}", RuntimeWarning, 2)
            updates = self._calls + 1 >= self._recipe.accumulate
            gradients, tensors = self._loss.bind(args, kwargs)
            if (variants := self._steps.get(gradients)) is None:
                variants = self._steps[gradients] = _Variants(gradients, self._recipe.rules)
            if self._group and updates:
                with self._loader.lock:  # no road may change once the ranks have agreed
                    results = self._run(self._agreed(gradients, variants, self._group), tensors)
            else:
                results = self._run(self._step(gradients, variants, updates), tensors)
            self._calls = 0 if updates else self._calls + 1
            self._waiting = frozenset() if updates else self._waiting | variants.trained
            if updates:
                mark_stepped(self.optimizer)
            self._mirror.mark_trained()
            return Loss(results, results.names) if isinstance(results, Outputs) else results

    def _progress(self) -> dict[str, Any]:
        """What a saved step needs beside its graphs and variables."""
        recipe = self._recipe
        limits = {"max_grad_norm": recipe.max_grad_norm, "accumulate": recipe.accumulate}
        place = {"calls": self._calls, "waiting": sorted(self._waiting), "ranks": recipe.ranks}
        return self._mirror.describe() | limits | place

    def _resume(self, calls: int, waiting: Collection[str]) -> None:
        """Goes on from where `_progress` was taken."""
        if calls not in range(self._recipe.accumulate):
            raise ValueError(f"a step cannot be {calls!r} calls past its last update")
        for name in waiting:
            if not {name, self._sum_of(name)} <= self._variables.keys():
                raise ValueError(f"no gradient of {name!r} waits for an update")
        self._calls, self._waiting = int(calls), frozenset(waiting)

    def _follow_optimizer(self) -> None:
        rules = self._mirror.rules()
        self._settings[:] = settings_of(self.optimizer)  # in place, since built steps hold the list
        if rules is not self._recipe.rules or len(self._settings) != self._recipe.groups:
            self._loss.train(list(rules))
            self._mirror.clear({self._sum_of(name) for name in self._waiting - rules.keys()})
            self._recipe = replace(self._recipe, rules=rules, groups=len(self._settings))
            self._waiting &= frozenset(rules)
            self._steps.clear()

    def _sum_of(self, name: str) -> str:
        return state_name(name, self._recipe.sum_key)

    def _step(self, gradients: Traced, variants: "_Variants", updates: bool) -> Traced:
        """The graph with the optimizer's work in it."""
        waiting = self._waiting - variants.trained if updates else frozenset()
        if (key := (updates, waiting, self._recipe.travels_as_declared)) not in variants.steps:
            module = gradients.module.clone()
            specs = {name: self._variables[name].declared for name in sorted(waiting)}
            expand_updates(module, replace(self._recipe, updates=updates, waiting=specs))
            state = [x for x in ir.declarations_of(module) if x.name not in self._variables]
            self._mirror.clear(self._mirror.declare(state))
            host: dict[str, Any] = {
                SETTINGS_FUNCTION: partial(_table, self._settings, self._loader.store.place)
            }
            if self._group:
                host[GROUP_FUNCTION] = self._group.sum
            assigned = {*gradients.assigned, *assigned_variables(module)}
            variants.steps[key] = replace(gradients, module=module, assigned=assigned, host=host)
        return variants.steps[key]

    def _agreed(self, gradients: Traced, variants: "_Variants", group: Group) -> Traced:
        """Gradients travel in their stored layouts, unless those differ from rank to rank."""
        while True:
            step = self._step(gradients, variants, updates=True)
            names = [x for x in self._recipe.rules if x in variants.trained | self._waiting]
            is_same_work, is_same_form = group.agree(
                str(names), self._forms(self._load(step), names)
            )
            if is_same_work and is_same_form:
                return step
            if not is_same_work or self._recipe.travels_as_declared:
                hint = "train the same parameters on every rank, and use each in every loss"
                raise StateError("the ranks have gradients for different parameters", hint=hint)
            self._recipe = replace(self._recipe, travels_as_declared=True)

    def _forms(self, loaded: Loaded, names: Sequence[str]) -> str:
        if loaded not in self._known_forms:
            ops = (op for module in loaded.modules for op in module.walk())
            buckets = [op for op in ops if isinstance(op, ge.AllReduceOp | task.AllReduceOp)]
            forms: list[object] = [[*map(spec_of, (*op.operands, *op.results))] for op in buckets]
            if not self._recipe.travels_as_declared:
                forms += [self._variables[name].road for name in names]
            self._known_forms[loaded] = str(forms)
        return self._known_forms[loaded]

    def _retire(self) -> None:
        super()._retire()
        self._mirror.detach()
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


class _Variants:
    """The steps that have been made of one trace."""

    def __init__(self, gradients: Traced, wanted: Collection[str]):
        ops = (op for op in gradients.module.walk() if isinstance(op, ge.GradientOp))
        self.trained = frozenset(op.variable_name for op in ops) & frozenset(wanted)
        self.steps: dict[object, Traced] = {}


def _table(
    rows: list[list[float]], place: torch.device, _: Sequence[Tensor], sizes: Mapping[str, int]
) -> list[Tensor]:
    return [torch.tensor(rows, dtype=torch.float64, device=place)]
