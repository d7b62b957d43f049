"""The variables of a training step, and the module and optimizer that they stand for."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn, optim

from transroad.engine.variable_binding import Origins, VariableBinder
from transroad.frontends.source import Declaration
from transroad.frontends.torch.training.optimizers import rules_of
from transroad.live.copies import Copies, TensorOwner
from transroad.live.gradients import LiveGradients
from transroad.live.model import LiveModel
from transroad.live.optimizer import LiveOptimizer, filled
from transroad.runtime.variables.variable import StoredVariable
from transroad.saving.manifest import Malformed
from transroad.support.errors import Error
from transroad.support.optimizers import Rule, state_name
from transroad.support.utils.interrupts import uninterrupted


class TrainingState:
    def __init__(
        self,
        copies: Copies,
        graph: str,
        model: nn.Module,
        optimizer: optim.Optimizer,
        prefix: str,
        variables: Mapping[str, StoredVariable],
    ):
        """Only checks. Nothing changes before `attach`."""
        self.copies, self._store, self._graph, self._prefix = copies, copies.store, graph, prefix
        self.variables, self.sum_key = dict(variables), f"grad.{graph}"
        """By the graph's own names for them. State is added."""
        self.optimizer, self._model = optimizer, LiveModel(copies, model, variables)
        self._moments = LiveOptimizer(self._model, optimizer, self.variables)
        self.gradients = LiveGradients(self._model, self.variables, self.sum_key)
        self._owners: list[TensorOwner] = [self._model, self._moments, self.gradients]
        self.keys = [owner.key for owner in self._owners]
        self.rules: dict[str, Rule] = {}
        """The same object for as long as the optimizer's groups stay as they are."""
        self._refuse_others(self._declarations(rules_of(optimizer, self._model.names)))
        self._store.prepare_copies({x: x.road for x in self._store.variables.values()})

    def attach(self) -> None:
        with self._store.lock.exclusive:
            self._store.collect()
            self._model.attach()
            self.copies.apply_links()
            self.follow()

    def resume(
        self, state: Mapping[str, StoredVariable], calls: int, waiting: Collection[str]
    ) -> None:
        """Attaches to state that the Session has already, and gives it to the optimizer."""
        self.variables |= state
        self._model.attach()
        self.copies.apply_links()
        self.rules = rules_of(self.optimizer, self._model.names)
        # A parameter that was frozen after some updates has state too.
        every = rules_of(self.optimizer, self._model.names, includes_frozen=True)
        counters = {x: state.get(state_name(x, rule.counter)) for x, rule in every.items()}
        counters = {x: y for x, y in counters.items() if y and every[x].moments}
        for x in self._declarations({name: every[name] for name in counters}):
            found = state.get(x.name)
            if found is None or (found.tensor.dtype, found.shape) != (x.dtype, x.shape):
                raise Malformed(f"the optimizer's {x.name!r} is missing, or does not fit")
        self._moments.add({name: every[name] for name in counters}, is_kept=True)
        counts = self._store.read_as_stored(filter(None, counters.values()))
        self._moments.publish([name for name, count in zip(counters, counts, strict=True) if count])
        for name in waiting:
            if not {name, state_name(name, self.sum_key)} <= self.variables.keys():
                raise Malformed(f"no gradient of {name!r} waits for an update")
        self.gradients.count(waiting, is_update=False)
        self.gradients.calls = calls

    def follow(self) -> None:
        """Takes all that the user has changed, or refuses it."""
        self.gradients.notice_zeros()
        self._store.collect()
        self._model.check()
        if (rules := rules_of(self.optimizer, self._model.names)) != self.rules:
            with self._store.lock.exclusive:
                uninterrupted(self._take_rules, rules)
        self._moments.check()
        self.gradients.check()

    def _take_rules(self, rules: dict[str, Rule]) -> None:
        self._refuse_others(declarations := self._declarations(rules))
        self._declare(declarations)
        self._moments.add(rules)
        self.copies.link(self._moments, self.copies.linked(self._moments))
        self._store.commit(self.gradients.drop(self.gradients.waiting.keys() - rules.keys()))
        self.gradients.mark_followed(False)
        self._store.collect()
        self.rules = rules

    def count(self, trained: Collection[str], is_update: bool) -> None:
        """A call has gone through, with gradients for these parameters."""
        with self._store.lock.exclusive:
            if is_update:
                self._moments.publish({*trained, *self.gradients.waiting})
            self.gradients.count(trained, is_update)

    def write_back(self) -> None:
        with self._store.lock.exclusive:
            self._store.collect(is_for_a_read=True)
            uninterrupted(self.copies.untrap, self.keys)

    def declare_zeros(self, state: list[Declaration]) -> None:
        """For what only the step itself knows, such as the sums of its gradients."""
        with self._store.lock.exclusive:
            uninterrupted(self._declare_zeros, state)

    def _declare_zeros(self, state: list[Declaration]) -> None:
        self._declare(state)
        self._store.commit([filled(self.variables[x.name], 0) for x in state])

    def _declare(self, state: list[Declaration]) -> None:
        wanted = [
            Declaration(self._full(x.name), x.dtype, x.shape, is_optimizers=True) for x in state
        ]
        binder = VariableBinder(self._store, Origins(), self._graph, wanted, "", share=True)
        binder.commit()
        self.variables |= {x.name: binder.variables[self._full(x.name)] for x in state}

    def _declarations(self, rules: Mapping[str, Rule]) -> list[Declaration]:
        declarations = []
        for name, rule in rules.items():
            dtype, shape = self.variables[name].tensor.dtype, self.variables[name].shape
            declarations += [Declaration(state_name(name, x), dtype, shape) for x in rule.moments]
            if rule.moments:
                declarations.append(Declaration(state_name(name, rule.counter), torch.float64, ()))
        return declarations

    def _refuse_others(self, state: list[Declaration]) -> None:
        others = [x for x in self.copies.owners if isinstance(x, LiveOptimizer)]
        for name in (self._full(x.name) for x in state):
            variable = self._store.variables.get(name)
            for other in (x for x in others if x.optimizer is not self.optimizer):
                if variable is not None and other.has(variable):
                    message = f"{name!r} belongs to the optimizer of {variable.graph!r}"
                    raise Error(message, hint="share that optimizer, or remove that step first")

    def _full(self, name: str) -> str:
        """The Session's name for state."""
        head, _, rest = name.partition(".")
        return f"{head}.{self._prefix}{rest}"

    def describe(self) -> dict[str, Any]:
        """The model's names, the optimizer's settings and the gradients that wait, for JSON."""
        names = self._model.names
        groups = [
            {key: plain for key, x in group.items() for plain in _as_json(x)}
            | {"params": [names[id(x)] for x in group["params"] if id(x) in names]}
            for group in self.optimizer.param_groups
        ]
        return {
            "kind": type(self.optimizer).__name__,
            "groups": groups,
            "model": [*self._model.tensors],
            "trained": [*self.rules],
            "prefix": self._prefix,
            "calls": self.gradients.calls,
            "waiting": sorted(self.gradients.waiting),
        }


def _as_json(setting: Any) -> list[Any]:
    """None of it, if it is an object that only its owner knows."""
    if isinstance(setting, list | tuple):
        items = [plain for item in setting for plain in _as_json(item)]
        return [items] if len(items) == len(setting) else []
    if getattr(setting, "ndim", None) == 0:
        setting = setting.item()
    return [setting] if isinstance(setting, int | float | str | None) else []
