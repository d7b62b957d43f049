"""The variables that stand for a user's model and optimizer, and the copies between the two."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakMethod, WeakSet, ref

import torch
from torch import Tensor, nn, optim

from transroad.engine.admission import Admission, Origins
from transroad.frontends.source import Declaration
from transroad.frontends.torch.internals import version_of
from transroad.frontends.torch.training.joint import own_tensors
from transroad.frontends.torch.training.optimizers import rules_of
from transroad.runtime.store import Store, Write
from transroad.runtime.variable import Variable
from transroad.support.errors import Error, StaleCheckpointWarning
from transroad.support.optimizers import Rule, state_name
from transroad.training.watch import Watch


class Ledger:
    """What the steps of one Session share: several may have one model, or one optimizer."""

    def __init__(self, store: Store):
        self.store = store
        self.mirrors: WeakSet[Mirror] = WeakSet()
        self.owners: dict[str, ref[optim.Optimizer]] = {}
        """For each variable of state."""
        self.versions: WeakKeyDictionary[nn.Module, list[int]] = WeakKeyDictionary()
        """Those of a model's parameters, when the Session last copied them."""
        self._watches: WeakKeyDictionary[object, Watch] = WeakKeyDictionary()

    def watch(self, owner: nn.Module | optim.Optimizer) -> Watch:
        if owner not in self._watches:
            self._watches[owner] = Watch(owner)
        return self._watches[owner]

    def close(self) -> None:
        for watch in self._watches.values():
            watch.release()


class Mirror:
    def __init__(
        self,
        ledger: Ledger,
        graph: str,
        model: nn.Module,
        optimizer: optim.Optimizer,
        prefix: str,
        variables: Mapping[str, Variable],
    ):
        """Only checks. Nothing changes before `attach`."""
        self._ledger, self._store, self._graph, self._prefix = ledger, ledger.store, graph, prefix
        self._model, self.optimizer, self._tensors = model, optimizer, own_tensors(model)
        self.variables = dict(variables)
        """By the graph's own names for them. State is added."""
        self._names = {id(x): name for name, x in reversed(self._tensors.items())}
        self._stateful: dict[str, Rule] = {}
        self._new_state(self._declarations(rules_of(optimizer, self._names)))

    def attach(self) -> None:
        self._ledger.mirrors.add(self)
        self._model_watch = self._ledger.watch(self._model)
        self._optimizer_watch = self._ledger.watch(self.optimizer)
        self._ledger.versions.setdefault(self._model, self._versions())
        self._rules: dict[str, Rule] = {}
        self.rules()
        hook = partial(_call_if_alive, WeakMethod(self._take_loaded_state))
        self._handle = self.optimizer.register_load_state_dict_post_hook(hook)

    def resume(self, state: Mapping[str, Variable]) -> None:
        """Attaches to state that the Session has already."""
        self.variables |= state
        self._ledger.owners |= {self._full(name): ref(self.optimizer) for name in state}
        self.attach()
        self._optimizer_watch.is_behind = bool(state)

    def describe(self) -> dict[str, Any]:
        """The model's names and the optimizer's settings, for JSON."""
        groups = [
            {key: plain for key, x in group.items() for plain in _as_json(x)}
            | {"params": [self._names[id(x)] for x in group["params"] if id(x) in self._names]}
            for group in self.optimizer.param_groups
        ]
        return {
            "kind": type(self.optimizer).__name__,
            "groups": groups,
            "model": [*self._tensors],
            "trained": [*self.rules()],
            "prefix": self._prefix,
        }

    def detach(self) -> None:
        self._ledger.mirrors.discard(self)
        self._handle.remove()

    def rules(self) -> dict[str, Rule]:
        """The same object for as long as the optimizer's groups stay as they are."""
        if (rules := rules_of(self.optimizer, self._names)) != self._rules:
            new = self.declare(self._declarations(rules))
            self._stateful |= {name: rule for name, rule in rules.items() if rule.moments}
            self._store.write([write for name, write in self._state().items() if name in new])
            self._rules = rules
        return self._rules

    def mark_trained(self) -> None:
        self._model_watch.is_behind = self._optimizer_watch.is_behind = True
        if (versions := self._versions()) != self._ledger.versions[self._model]:
            self._ledger.versions[self._model] = versions
            message = "the model was written to, but its step trains the Session's own copy"
            hint = "write there, with session.load_state_dict(model.state_dict())"
            warnings.warn(f"{message}\n  hint: {hint}", StaleCheckpointWarning, stacklevel=4)

    def declare(self, state: list[Declaration]) -> set[str]:
        """Gives the names of the state that this optimizer did not have before."""
        new = self._new_state(state)
        wanted = [
            Declaration(self._full(x.name), x.dtype, x.shape, is_optimizers=True) for x in state
        ]
        admission = Admission(self._store, Origins(), self._graph, wanted, "", share=True)
        admission.commit()
        self.variables |= {x.name: admission.variables[self._full(x.name)] for x in state}
        self._ledger.owners |= {self._full(name): ref(self.optimizer) for name in new}
        return new

    def clear(self, names: set[str]) -> None:
        self._store.write([_filled(self.variables[name], name, None) for name in names])

    def write_back(self) -> None:
        self.rules()
        state = [self._state_names(name) for name in self._stateful]
        names = [*self._tensors, *(x for keys in state for x in keys.values())]
        values = dict(zip(names, self._store.read(self.variables[x] for x in names), strict=True))
        with torch.no_grad():
            for name, tensor in own_tensors(self._model).items():
                if name in self._tensors:
                    tensor.copy_(values[name])
        for (name, rule), keys in zip(self._stateful.items(), state, strict=True):
            self._give_state(self._tensors[name], rule, {key: values[x] for key, x in keys.items()})
        self._ledger.versions[self._model] = self._versions()
        self._model_watch.is_behind = self._optimizer_watch.is_behind = False

    def _give_state(self, parameter: Tensor, rule: Rule, state: dict[str, Tensor]) -> None:
        if count := float(state.pop(rule.counter)):
            state = {
                key: x.to(parameter.device, parameter.dtype, copy=True) for key, x in state.items()
            }
            group = self.optimizer.param_groups[rule.group]
            place = parameter.device if group.get("capturable") or group.get("fused") else "cpu"
            step = {"step": torch.tensor(count, dtype=torch.float32, device=place)}
            self.optimizer.state[parameter] = {**step, **state} if rule.is_adam else state

    def _take_loaded_state(self) -> None:
        self.rules()
        self._store.write([*self._state().values()])
        self._optimizer_watch.is_behind = False

    def _state(self) -> dict[str, Write]:
        """What the optimizer itself has, and zeros for the rest."""
        writes = {}
        for parameter, rule in self._stateful.items():
            own = dict(self.optimizer.state.get(self._tensors[parameter], {}))
            if not rule.is_adam:
                own[rule.counter] = own.get("momentum_buffer") is not None
            for key, name in self._state_names(parameter).items():
                writes[name] = _filled(self.variables[name], self._full(name), own.get(key))
        return writes

    def _state_names(self, parameter: str) -> dict[str, str]:
        rule = self._stateful[parameter]
        return {key: state_name(parameter, key) for key in (rule.counter, *rule.moments)}

    def _declarations(self, rules: Mapping[str, Rule]) -> list[Declaration]:
        declarations = []
        for name, rule in rules.items():
            dtype, shape = self.variables[name].tensor.dtype, self.variables[name].shape
            declarations += [Declaration(state_name(name, x), dtype, shape) for x in rule.moments]
            if rule.moments:
                declarations.append(Declaration(state_name(name, rule.counter), torch.float64, ()))
        return declarations

    def _new_state(self, state: list[Declaration]) -> set[str]:
        owners = {
            x.name: self._ledger.owners.get(self._full(x.name), lambda: None)() for x in state
        }
        for other in self._ledger.mirrors:
            for name, owner in owners.items():
                if owner is other.optimizer and owner is not self.optimizer:
                    message = f"{self._full(name)!r} belongs to the optimizer of {other._graph!r}"
                    raise Error(message, hint="share that optimizer, or remove that step first")
        return {name for name, owner in owners.items() if owner is not self.optimizer}

    def _full(self, name: str) -> str:
        """The Session's name for state."""
        head, _, rest = name.partition(".")
        return f"{head}.{self._prefix}{rest}"

    def _versions(self) -> list[int]:
        return [version_of(x) for x in self._tensors.values() if isinstance(x, nn.Parameter)]


def _as_json(setting: Any) -> list[Any]:
    """None of it, if it is an object that only its owner knows."""
    if isinstance(setting, list | tuple):
        items = [plain for item in setting for plain in _as_json(item)]
        return [items] if len(items) == len(setting) else []
    if getattr(setting, "ndim", None) == 0:
        setting = setting.item()
    return [setting] if isinstance(setting, int | float | str | None) else []


def _filled(variable: Variable, name: str, value: Tensor | float | None) -> Write:
    if not isinstance(value, Tensor):
        value = variable.tensor.new_full(variable.shape, value or 0)
    dense = value.to_dense().to(variable.tensor.dtype)
    return Write(variable, variable.accept(name, dense, variable.shape))


def _call_if_alive(method: Callable[[], Callable[[], None] | None], *_: object) -> None:
    if alive := method():
        alive()
