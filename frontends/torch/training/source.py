"""A model and its loss as the source of graphs that end in `ge.gradient` ops."""

import inspect
import weakref
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from transroad.frontends.torch.python.originals import Originals
from transroad.frontends.torch.source import TracedSource
from transroad.frontends.torch.tracing.calling import Export
from transroad.frontends.torch.tracing.context import TraceContext
from transroad.frontends.torch.tracing.guards import Axes
from transroad.frontends.torch.tracing.modes import Peers, StepModes
from transroad.frontends.torch.tracing.snapshot import own_tensors
from transroad.frontends.torch.training.joint import Joint


class LossSource(TracedSource):
    """The module is live, so it is traced itself, as it is at each call."""

    def __init__(
        self,
        module: nn.Module,
        loss_fn: Callable[..., Any],
        place: torch.device,
        strict: bool,
        peers: Peers,
    ):
        signature = inspect.signature(partial(loss_fn, None))
        super().__init__(module, signature, StepModes(module), place)
        self._loss_fn = loss_fn
        self._strict = strict
        self._peers = peers
        self._variables: Collection[str] = own_tensors(module).keys()

    def train(self, names: Sequence[str]) -> None:
        """From now on, gives gradients for these parameters."""
        self._status.trained = tuple(names)

    def _originals(self) -> Originals:
        tensors = {x: y for x, y in own_tensors(self._module).items() if x in self._variables}
        return Originals(self._module, tensors)

    def _export(self, tracing: TraceContext, axes: Axes, declared: Any) -> Export:
        export = Joint(tracing, self._loss_fn, self._status.trained).export(axes, self._strict)
        # The Session's graphs of this module are to see the attributes that the step writes.
        lifted = enumerate(export.python.guard.lifted, len(export.inputs))
        written = (slot for at, x in lifted if at in export.written for slot, _ in x.places)
        for slot in (*written, *export.python.changed):
            if isinstance(slot.owner, nn.Module) and not hasattr(nn.Module(), slot.name):
                entry = weakref.ref(slot.owner), slot.name
                if entry not in self._peers.attributes:
                    self._peers.attributes.append(entry)
        return export
