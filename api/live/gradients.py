"""The gradients that wait for an update, as the parameters' `grad`."""

from collections.abc import Collection, Mapping

from torch import Tensor

from transroad.live.copies import Copy, Holder
from transroad.live.model import LiveModel
from transroad.live.optimizer import filled
from transroad.live.trap import is_trapped
from transroad.runtime.variables.store import Write
from transroad.runtime.variables.variable import StoredVariable
from transroad.support.errors import Error
from transroad.support.optimizers import state_name
from transroad.support.utils.slow_path import PATIENCE


class LiveGradients(Holder):
    """So `zero_grad()` drops them, and the calls towards an update are then counted afresh."""

    def __init__(self, model: LiveModel, variables: Mapping[str, StoredVariable], key: str):
        """`variables` has each sum under `state_name(parameter, key)`."""
        super().__init__(model.copies)
        self._model, self._variables, self._key = model, variables, key
        self.calls = 0
        """Since the last update."""
        self._restarts = 0
        """How often in a row the count has begun afresh, with no update."""
        self.waiting: dict[str, Copy] = {}
        """By the name of the parameter."""

    def survey(self) -> list[object]:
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
        self.calls = self.calls if self.waiting or not dropped else 0
        self.copies.link(self, self.waiting.values())
        return [filled(copy.variable, 0) for copy in dropped]

    def notice_zeros(self) -> None:
        """`zero_grad(set_to_none=False)` leaves the tensors. It must come before they are taken."""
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
        self._restarts = 0 if is_update else self._restarts + (self.calls == 0)
        self.calls = 0 if is_update else self.calls + 1
        old = [*self.waiting] if is_update else []
        new = [] if is_update else [x for x in trained if x not in self.waiting]
        for name in old:
            copy = self._hide(name)
            copy.version = copy.variable.version  # nobody is to see its zeros
        for name in new:
            parameter, total = (
                self._model.tensors[name],
                self._variables[state_name(name, self._key)],
            )
            self.waiting[name] = Copy.hollow(total, parameter.dtype, parameter.device)
            if total.shape == parameter.shape:  # a damaged file is refused when the step is built
                parameter.grad = self.waiting[name].tensor
        if old or new:
            self.copies.link(self, self.waiting.values())
            self.copies.settle()
            self.mark_followed()

    def _hide(self, name: str) -> Copy:
        """Several steps may have gradients for one parameter, which shows just one of them."""
        copy = self.waiting.pop(name)
        if self._grad(name) is copy.tensor:
            parameter = self._model.tensors[name]
            others = (x for x in self.copies.holders if isinstance(x, LiveGradients))
            pairs = ((x._model.tensors.get(at), y) for x in others for at, y in x.waiting.items())
            parameter.grad = next((x.tensor for owner, x in pairs if owner is parameter), None)
        return copy
