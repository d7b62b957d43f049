"""Makes a Session from a saved one."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, distributed, nn, optim

from transroad.dialects import ge
from transroad.dialects.text import parse
from transroad.engine.loader import check_types
from transroad.engine.variable_binding import Origins, VariableBinder
from transroad.frontends.source import Declaration, Leaf, Portable, Rules
from transroad.frontends.torch.training.optimizers import KINDS
from transroad.graph import Graph
from transroad.runtime.collectives import Communicator
from transroad.runtime.variables.variable import StoredVariable
from transroad.saving import archive
from transroad.saving.source import SavedSource
from transroad.session import Session
from transroad.support.errors import Error
from transroad.support.library_call import OWN_OPERATORS
from transroad.support.utils.files import PathLike, path_of
from transroad.training.state import TrainingState
from transroad.training.step import TrainStep, check_limits


def load(path: PathLike, device: str | torch.device = "cpu", **options: Any) -> Session:
    """Opens what `session.save` has written, with any engine. Graphs are built when called."""
    session = Session(device, **options)
    try:
        manifest, tensors = archive.read(path)
        try:
            _Reader(session, tensors, path_of(path).name).read(manifest)
        except Error as error:
            raise Error(
                f"cannot load {path}: {error.message}", where=error.where, hint=error.hint
            ) from None
        except archive.MALFORMED as error:
            raise archive.altered(path, f"its manifest makes no sense ({error})") from error
    except BaseException:
        session.close()
        raise
    return session


class _Reader:
    def __init__(self, session: Session, tensors: Mapping[str, Tensor], label: str):
        self._session, self._store, self._tensors = session, session._store, tensors
        self._label = label
        self._parameters: dict[StoredVariable, nn.Parameter] = {}
        self._optimizers: dict[int, optim.Optimizer] = {}

    def read(self, manifest: Any) -> None:
        self._variables(manifest["variables"], manifest["order"])
        for saved in manifest["graphs"]:
            with self._session._adding(saved["name"], "") as name:
                self._session._graphs[name] = self._graph(name, saved)

    def _variables(self, variables: Any, order: Any) -> None:
        declarations = {}
        for saved in variables:
            value = self._tensors[saved["tensor"]]
            for name, role in saved["names"].items():
                roles = role == "transient", role == "optimizer"
                declarations[name] = Declaration(
                    name, value.dtype, tuple(value.shape), value, *roles
                )
        ordered = [declarations[name] for name in order]
        VariableBinder(self._store, Origins(), self._label, ordered, "", False).commit()
        for saved in variables:
            name, *_ = saved["names"]
            variable = self._store.variables[name]
            variable.has_value, variable.first_value = bool(saved["has_value"]), None
            if (key := saved["first_value"]) is not None:
                variable.first_value = variable.accept(
                    name, self._tensors[key], variable.shape
                ).clone()

    def _graph(self, name: str, saved: Any) -> Graph:
        session, step = self._session, saved.get("step")
        variables = {own: self._store.variables[x] for own, x in saved["variables"].items()}
        portables = [self._portable(trace, variables) for trace in saved["traces"]]
        source = SavedSource(portables, session.device, step["trained"] if step else ())
        if step is None:
            return Graph(name, source, variables, session._loader)
        return self._step(name, source, variables, step)

    def _portable(self, saved: Any, variables: Mapping[str, StoredVariable]) -> Portable:
        module = parse(self._tensors[saved["ir"]].numpy().tobytes(), self._label)
        check_types(module, variables)
        fallbacks = (op for op in module.walk() if isinstance(op, ge.LibraryOp))
        for op in fallbacks if self._session.options.strict else ():
            if op.operator.data not in OWN_OPERATORS:
                hint = "without strict=True, it runs through PyTorch"
                raise Error(f"it calls {op.operator.data}", hint=hint)
        if not all(isinstance(x, str | None) for leaf in saved["call"] for x in leaf.values()):
            raise ValueError("an argument's name is not text")
        return Portable(
            module,
            [Leaf(**leaf) for leaf in saved["call"]],
            [*map(str, saved["outputs"])],
            [self._tensors[key].clone() for key in saved["constants"]],
            {name: self._tensors[key].clone() for name, key in saved["fixed"].items()},
            Rules(**saved.get("rules", {})),
        )

    def _step(
        self, name: str, source: SavedSource, variables: Mapping[str, StoredVariable], saved: Any
    ) -> TrainStep:
        session, own = self._session, {x: variables[x] for x in saved["model"]}
        check_limits(saved["max_grad_norm"], saved["accumulate"])
        model = self._stand_in(own, saved["trained"])
        if (number := saved["optimizer"]) not in self._optimizers:
            self._optimizers[number] = self._optimizer(saved, own)
        if saved["calls"] not in range(saved["accumulate"]):
            raise ValueError(f"a step cannot be {saved['calls']!r} calls past its last update")
        optimizer, limits = self._optimizers[number], (saved["max_grad_norm"], saved["accumulate"])
        state = TrainingState(session._copies, name, model, optimizer, saved["prefix"], own)
        group = self._group(name, saved["ranks"])
        step = TrainStep(name, source, state, session._loader, limits, group)
        others = {x: variable for x, variable in variables.items() if x not in own}
        state.resume(others, int(saved["calls"]), saved["waiting"])
        return step

    def _stand_in(self, variables: Mapping[str, StoredVariable], trained: Any) -> nn.Module:
        """For the model. Its memory is touched only if somebody looks."""
        model, learning = nn.Module(), {variables[name] for name in trained}
        for name, variable in variables.items():
            if variable not in self._parameters:
                empty = torch.empty(variable.shape, dtype=variable.tensor.dtype)
                self._parameters[variable] = nn.Parameter(empty, requires_grad=False)
            model._parameters[name] = self._parameters[variable]
            if variable in learning:
                self._parameters[variable].requires_grad_()
        return model

    def _optimizer(self, saved: Any, variables: Mapping[str, StoredVariable]) -> optim.Optimizer:
        kind: Any = {kind.__name__: kind for kind in KINDS}[saved["kind"]]
        groups = [
            {key: tuple(x) if key == "betas" else x for key, x in group.items()}
            | {"params": [self._parameters[variables[name]] for name in group["params"]]}
            for group in saved["groups"]
        ]
        optimizer: optim.Optimizer = kind(groups)
        optimizer.defaults |= {key: x for key, x in groups[0].items() if key in optimizer.defaults}
        return optimizer

    def _group(self, name: str, ranks: int) -> Communicator | None:
        if ranks and distributed.is_initialized():
            return self._session._group(None)
        if ranks > 1:
            message = f"the step {name!r} was saved on {ranks} ranks, and now trains alone"
            hint = "to train together, call torch.distributed.init_process_group first"
            warnings.warn(f"{message}\n  hint: {hint}", RuntimeWarning, stacklevel=6)
        return None
