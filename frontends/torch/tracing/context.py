"""Runs a module's code once on traced tensors, and leaves Python's state as it found it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from transroad.frontends.torch import arguments
from transroad.frontends.torch.internals import FakeTensorMode, has_storage, pytree
from transroad.frontends.torch.python import effects
from transroad.frontends.torch.python.observer import Observer
from transroad.frontends.torch.python.originals import Originals, is_plain
from transroad.frontends.torch.python.state import PythonState, argument_slot, recomputed_slots
from transroad.frontends.torch.tracing.snapshot import members_of, own_tensors
from transroad.frontends.torch.tracing.swapping import swapped_in
from transroad.frontends.torch.tracing.watching import OperatorWatcher
from transroad.frontends.torch.wrappers import inner_tensors, is_wrapper, rewrapped, with_attributes
from transroad.support.errors import CaptureFault


class MoreInputs(Exception):
    """The code has used tensors that were not among the inputs. They are now, so trace again."""


class TraceContext:
    """The trace takes the variables, then the tensors of Python's state, then the call's."""

    def __init__(
        self,
        module: nn.Module,
        originals: Originals,
        call: tuple[Any, Any],
        names: Sequence[str],
        place: torch.device,
        interrupt: Callable[[], None],
    ):
        """`names` are those of the call's tensors. `interrupt` raises a pending Ctrl-C."""
        self.module = module
        self.originals = originals
        self.names = names
        self.place = place
        self._leaves, self._structure = arguments.flatten(call)
        self.batch = [x for x in self._leaves if isinstance(x, Tensor)]
        self._named = {x: y for x, y in own_tensors(module).items() if x in originals.names}
        first = {id(tensor): name for name, tensor in reversed(self._named.items())}
        self.variables = {x: tensor for x, tensor in self._named.items() if first[id(tensor)] == x}
        self._members = {
            name: member
            for name, member in members_of(module).items()
            if all(id(x) in first for x in inner_tensors(member))
        }
        attributes = (x for owner in module.modules() for x in vars(owner).values())
        plain = {id(x): x for x in attributes if is_plain(x) and not originals.view_of(x)}
        self.lifted = [*plain.values()]
        self._interrupt = interrupt
        self.differentiated: Sequence[int] = ()
        """The positions, in a call, of the tensors whose gradients are the last results."""

    @property
    def state(self) -> list[Tensor]:
        return [*self.variables.values(), *self.lifted]

    def examples(self) -> list[Tensor]:
        """For its `state`: contiguous, and on the graph's device."""
        with FakeTensorMode():
            return [torch.empty(x.shape, dtype=x.dtype, device=self.place) for x in self.state]

    def run(
        self,
        inputs: Sequence[Tensor],
        function: Callable[..., Any],
        then: Callable[[Any], None] = lambda results: None,
        roots: Sequence[object] = (),
        is_export: bool = False,
    ) -> list[Any]:
        """Gives the leaves of `function(*call)`, and then what the effects need.

        `then` sees the results before any rebound buffer is written. Beside the module, `roots`
        lead to the state that the function can reach.
        """
        given = iter(inputs)
        self._stand_ins = {id(x): with_attributes(next(given), x) for x in self.state}
        for wrapper in filter(is_wrapper, self._members.values()):
            self._stand_ins[id(wrapper)] = rewrapped(wrapper, lambda x: self._stand_ins[id(x)])
        self._used: dict[int, Tensor] = {}
        self._views: dict[int, Tensor] = {}
        leaves = [next(given) if isinstance(x, Tensor) else x for x in self._leaves]
        args, kwargs = arguments.unflatten(leaves, self._structure)
        self._observer = observer = Observer()
        self.watch = OperatorWatcher(is_export, self._substitute, observer, self._interrupt)
        for root in (self.module, *roots):
            observer.reach(root, "the model")
        argument = argument_slot(observer, (args, kwargs))
        with self._undone(observer) as changes:
            stand_ins = {name: self._stand_ins[id(x)] for name, x in self._members.items()}
            with swapped_in(self.module, stand_ins) as rebound, observer.observing():
                with self.watch:
                    results = function(*args, **kwargs)
                then(results)
        skipped = recomputed_slots(observer, self.module)
        kept = [x for x in map(self._without_write_backs, changes) if x and x.slot not in skipped]
        self.python = PythonState(observer, argument, kept, self.originals)
        outputs, self.out_spec = pytree.tree_flatten(results)
        outputs = [*map(self._substitute, (*outputs, *self.python.results))]
        for wrapper in filter(is_wrapper, outputs):
            message = f"the model returns or keeps a {type(wrapper).__name__}, which wraps tensors"
            raise CaptureFault(message, hint="give its inner tensors, or dequantize it")
        new = {name: self._substitute(x) for name, x in rebound.items()}
        self._lift_new_tensors()
        self.python.refuse_views_of(_storages(stand_ins[x] for x in stand_ins.keys() - new.keys()))
        self.python.settle(self._used, self._views, self.module)
        return _write_rebound(stand_ins, new, outputs)

    @property
    def used(self) -> list[Tensor]:
        """The lifted tensors that the code has touched, in the order in which a call gives them."""
        return [*self._used.values()]

    @contextmanager
    def _undone(self, observer: Observer) -> Iterator[list[effects.Change]]:
        changes: list[effects.Change] = []
        try:
            yield changes
        finally:
            changes += effects.changes(observer)
            effects.undo(observer, changes)

    def _substitute(self, tensor: Any) -> Any:
        """What stands for a tensor that the code has found in Python's state."""
        key = id(tensor)
        if view := self.originals.view_of(tensor):
            self._views[key] = tensor
            whole = self._stand_ins[id(self._named[view.name])]
            return view.of(whole if tensor.requires_grad else whole.detach())
        if is_wrapper(tensor) and any(map(self.originals.view_of, inner_tensors(tensor))):
            self._views[key] = tensor
            return rewrapped(tensor, self._substitute)
        if key not in self._observer.places or not is_plain(tensor):
            return tensor
        self._used[key] = tensor
        if key not in self._stand_ins:  # this run goes on, only to find them all
            like = {"dtype": tensor.dtype, "device": self.place}
            self._stand_ins[key] = torch.empty(tensor.shape, **like)  # type: ignore[call-overload]
        return self._stand_ins[key]

    def _lift_new_tensors(self) -> None:
        if new := self._used.keys() - {*map(id, self.lifted)}:
            self.lifted += [x for key, x in self._used.items() if key in new]
            raise MoreInputs

    def _without_write_backs(self, change: effects.Change) -> effects.Change | None:
        """Drops an assignment of the tensor that was there already, as in `self.total += x`."""
        if change.kind is effects.Kind.ASSIGN:
            old = self._observer.seen[change.slot].value
            return None if self._stand_ins.get(id(old), old) is change.value else change
        return change


def _storages(tensors: Any) -> set[torch.UntypedStorage]:
    return {x.untyped_storage() for x in tensors if isinstance(x, Tensor) and has_storage(x)}


def _write_rebound(old: dict[str, Tensor], new: dict[str, Any], outputs: list[Any]) -> list[Any]:
    """`self.average = 0.9 * self.average + ...` is a write. Whoever has the old tensor keeps it."""
    for name, value in new.items():
        form = old[name].shape, old[name].dtype
        if not isinstance(value, Tensor) or (value.shape, value.dtype) != form:
            message = f"the model gives its buffer {name!r} another shape or dtype"
            raise CaptureFault(
                message, hint="keep it in a plain attribute, or give it its last size"
            )
        for other in (x for x in old if old[x] is old[name] and new.get(x) is not value):
            message = (
                f"the model replaces its buffer {name!r}, but not {other!r}, which is the same"
            )
            raise CaptureFault(message, hint="write into it with copy_, or clone one of the two")
    overwritten = _storages(old[name] for name in new)
    outputs = [x.clone() if _storages([x]) & overwritten else x for x in outputs]
    for name, value in {name: x.detach().clone() for name, x in new.items()}.items():
        old[name].copy_(value)
    return outputs
