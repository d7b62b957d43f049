"""The gradients that wait for an update, as the parameters' `grad`."""

from collections.abc import Collection, Mapping

from torch import Tensor

from transroad.live.copies import LiveTensor, TensorOwner
from transroad.live.model import LiveModel
from transroad.live.optimizer import filled
from transroad.live.trap import is_trapped
from transroad.runtime.variables.variable import StoredVariable, Write
from transroad.support.errors import Error
from transroad.support.optimizers import state_name
from transroad.support.utils.slow_path import PATIENCE


class LiveGradients(TensorOwner):
    """Accumulated gradients. `zero_grad()` drops them, which restarts the count of calls."""

    def __init__(self, model: LiveModel, variables: Mapping[str, StoredVariable], key: str):
        """`variables` has each sum under `state_name(parameter, key)`."""
        super().__init__(model.copies)
        self._model = model
        self._variables = variables
        self._key = key
        self.calls = 0
        """Since the last update."""
        self._restarts = 0
        """How often in a row the count has begun afresh, with no update."""
        self.waiting: dict[str, LiveTensor] = {}
        """By the name of the parameter."""

    def snapshot(self) -> list[object]:
        return [*map(self._grad, list(self.waiting))]

    def _grad(self, name: str) -> Tensor | None:
        return self._model.tensors[name].grad if name in self._model.tensors else None

    def follow(self) -> list[Write]:
        if self._model.has_changed():
            self._model.follow()
        gone = [name for name in self.waiting if self._grad(name) is None]
        for name, copy in self.waiting.items():
            grad = self._grad(name)
            if grad is not None and not self.copies.find(grad):  # or else it is another step's
                self.waiting[name] = self.copies.of(grad, copy.variable, grad.dtype)
        return self.drop(gone)

    def drop(self, names: Collection[str]) -> list[Write]:
        dropped = [self._hide(name) for name in names]
        if dropped and not self.waiting:
            self.calls = 0
        self.copies.link(self, self.waiting.values())
        return [filled(copy.variable, 0) for copy in dropped]

    def notice_zeros(self) -> None:
        """Detects `zero_grad(set_to_none=False)`. Call it before the store takes the tensors."""
        tensors = [copy.tensor for copy in self.waiting.values()]
        if tensors and not any(is_trapped(x) or x.any() for x in tensors):
            self.calls = 0

    def check(self) -> None:
        if self._restarts >= PATIENCE and self.calls == 0:
            self._restarts = 0
            message = f"zero_grad() has dropped the gradients {PATIENCE} times before any update"
            raise Error(message, hint="a step that accumulates clears them itself, so take it out")

    def count(self, trained: Collection[str], is_update: bool) -> None:
        """A call has added to the gradients of these parameters, or has used them all up."""
        old: list[str] = []
        new: list[str] = []
        if is_update:
            self._restarts = self.calls = 0
            old = list(self.waiting)
        else:
            if self.calls == 0:
                self._restarts += 1
            self.calls += 1
            new = [name for name in trained if name not in self.waiting]
        for name in old:
            copy = self._hide(name)
            copy.version = copy.variable.version  # so that its zeros are never fetched
        for name in new:
            parameter = self._model.tensors[name]
            total = self._variables[state_name(name, self._key)]
            self.waiting[name] = LiveTensor.unallocated(total, parameter.dtype, parameter.device)
            if total.shape == parameter.shape:  # a damaged file is refused when the step is built
                parameter.grad = self.waiting[name].tensor
        if old or new:
            self.copies.link(self, self.waiting.values())
            self.copies.apply_links()
            self.mark_followed()

    def _hide(self, name: str) -> LiveTensor:
        """Takes the gradient out of `grad`, where another step's may then take its place."""
        copy = self.waiting.pop(name)
        if self._grad(name) is copy.tensor:
            parameter = self._model.tensors[name]
            parameter.grad = self._waiting_in_any_step(parameter)
        return copy

    def _waiting_in_any_step(self, parameter: Tensor) -> Tensor | None:
        for owner in self.copies.owners:
            if isinstance(owner, LiveGradients):
                for name, copy in owner.waiting.items():
                    if owner._model.tensors.get(name) is parameter:
                        return copy.tensor
        return None
