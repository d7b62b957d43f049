"""A module, or an exported program, as the source of a Session's graph."""

import inspect
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.export import Dim, ExportedProgram

from transroad.frontends.torch.python.originals import Originals
from transroad.frontends.torch.source import TracedSource
from transroad.frontends.torch.tracing.calling import Export
from transroad.frontends.torch.tracing.context import TraceContext
from transroad.frontends.torch.tracing.export import dynamic_axes, export
from transroad.frontends.torch.tracing.guards import Axes
from transroad.frontends.torch.tracing.modes import GraphModes, Peers
from transroad.frontends.torch.tracing.snapshot import own_tensors, snapshot


class ModuleSource(TracedSource):
    """It traces a snapshot, which later writes to the module do not reach."""

    def __init__(
        self,
        module: nn.Module,
        place: torch.device,
        strict: bool,
        peers: Peers,
        dynamic_shapes: Any = None,
        program: ExportedProgram | None = None,
    ):
        """`program` is what `module` came from, if any."""
        copy, parts = snapshot(module, place)
        modes = GraphModes(module, copy, peers)
        super().__init__(copy, inspect.signature(copy.forward), modes, place)
        self._strict = strict
        self._dynamic_shapes = dynamic_shapes
        self._known = Originals(module, own_tensors(module), parts)
        self._peers = peers
        self._shared: dict[int, object] = {}
        """The value that was last taken for each of the peers' attributes, by its position."""
        self._copies = WeakKeyDictionary(zip(module.modules(), copy.modules(), strict=False))
        if program is not None:
            self._program_axes = dynamic_axes(program)
            self._example = program.example_inputs

    def _follow(self) -> None:
        super()._follow()
        for number, (reference, name) in enumerate(self._peers.attributes):
            owner = reference()
            if owner is not None and owner in self._copies and name in vars(owner):
                value = vars(owner)[name]
                if self._shared.get(number) is not value:
                    vars(self._copies[owner])[name] = self._shared[number] = value
                    self._status.has_effects = True

    def _originals(self) -> Originals:
        return self._known

    def _export(self, tracing: TraceContext, axes: Axes, declared: Any) -> Export:
        automatic = [
            {axis: Dim.AUTO for axis, size in enumerate(x.shape) if (i, axis) in axes and size >= 2}
            for i, x in enumerate(tracing.batch)
        ]
        shapes = declared or (automatic if axes else None)
        return export(tracing, shapes, self._program_axes is not None, self._strict)
