"""An optimizer whose state is live."""

from collections.abc import Collection, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, optim

from transroad.live.copies import LiveTensor, TensorOwner
from transroad.live.model import LiveModel
from transroad.runtime.variables.variable import StoredVariable, Write, describe
from transroad.support.errors import StateError
from transroad.support.optimizers import Rule, state_name


class LiveOptimizer(TensorOwner):
    """As in PyTorch, a parameter has state from its first update on. Missing state means zeros."""

    def __init__(
        self, model: LiveModel, optimizer: optim.Optimizer, variables: Mapping[str, StoredVariable]
    ):
        """`variables` are keyed by `state_name`. The step adds to them later."""
        super().__init__(model.copies)
        self.optimizer = optimizer
        self._model = model
        self._variables = variables
        self._rules: dict[str, Rule] = {}
        """Of each parameter that has state, or had before it was frozen."""
        self._published: set[str] = set()
        """Names of state that may have been in `optimizer.state`. What is gone is zeroed."""
        self._complete: set[str] = set()
        """The parameters whose whole state is in `optimizer.state`."""

    def add(self, rules: Mapping[str, Rule], is_kept: bool = False) -> None:
        """The Session takes the optimizer's state for these. With `is_kept`, it keeps its own."""
        for name, rule in rules.items():
            if rule.moments and self._rules.get(name) != rule:
                self._rules[name] = rule
                self._complete.discard(name)
                if not is_kept:
                    self._published.update(self._names(name).values())
                self.mark_followed(False)

    def snapshot(self) -> list[object]:
        state = self.optimizer.state
        return [self._model.tensors, *state, *chain.from_iterable(map(dict.values, state.values()))]

    def follow(self) -> list[Write]:
        if self._model.has_changed():
            self._model.follow()
        linked: list[LiveTensor] = []
        writes: list[Write] = []
        published: set[str] = set()
        self._complete = set()
        for parameter, rule in self._rules.items():
            own = self.optimizer.state.get(self._model.tensors.get(parameter), {})  # type: ignore[arg-type]
            for key, name in self._names(parameter).items():
                if own.get(key) is not None:
                    own[key] = tensor = _dense(own[key])
                    linked.append(self.copies.of(tensor, self._variables[name], tensor.dtype))
                    published.add(name)
                elif name in self._published:
                    writes.append(filled(self._variables[name], 0))
            if published.issuperset(self._names(parameter).values()):
                self._complete.add(parameter)
            if not rule.is_adam:  # its count only tells whether there is a momentum
                counter = self._variables[state_name(parameter, rule.counter)]
                writes.append(filled(counter, parameter in self._complete))
        self._published |= published
        self.copies.link(self, linked)
        return writes

    def publish(self, updated: Collection[str]) -> None:
        """Adds unallocated state to the optimizer, for parameters after their first update."""
        new = (self._rules.keys() - self._complete).intersection(updated)
        if not new:
            return
        linked = self.copies.linked(self)
        for name in (x for x in self._rules if x in new):
            parameter, rule = self._model.tensors[name], self._rules[name]
            own = self.optimizer.state[parameter]
            group = self.optimizer.param_groups[rule.group]
            counts_on_device = group.get("capturable") or group.get("fused")
            for key, full_name in self._names(name).items():
                if own.get(key) is None:
                    dtype, device = parameter.dtype, parameter.device
                    if key == rule.counter:
                        dtype = torch.float32
                        device = device if counts_on_device else torch.device("cpu")
                    copy = LiveTensor.unallocated(self._variables[full_name], dtype, device)
                    linked.append(copy)
                    own[key] = copy.tensor
                    self._published.add(full_name)
        self._complete |= new
        self.copies.link(self, linked)
        self.copies.apply_links()
        self.mark_followed()

    def has(self, variable: StoredVariable) -> bool:
        names = (name for parameter in self._rules for name in self._names(parameter).values())
        return any(self._variables[name] is variable for name in names)

    def check(self) -> None:
        for copy in self.copies.mismatched:
            variable = copy.variable
            if self.has(variable):
                now = describe(copy.tensor.dtype, copy.tensor.shape)
                raise StateError(
                    f"the optimizer has {now} for {variable.name!r}, which is {variable.signature}",
                    hint="load the state of an optimizer of this model",
                )

    def _names(self, parameter: str) -> dict[str, str]:
        """By PyTorch's key for it, the name of each part of a parameter's state."""
        rule = self._rules[parameter]
        keys = (rule.counter, *rule.moments) if rule.is_adam else rule.moments
        return {key: state_name(parameter, key) for key in keys}


def _dense(value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.tensor(float(value))
    return value.to_dense() if value.is_sparse else value


def filled(variable: StoredVariable, value: float) -> Write:
    tensor = variable.tensor.new_full((), value).expand(variable.shape)
    return Write(variable, tensor.contiguous() if variable.road else tensor)
