"""A module, or an exported program, as the source of a Session's graph."""

import inspect
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.export import Dim, ExportedProgram

from transroad.frontends.torch.calling import Export
from transroad.frontends.torch.export import dynamic_axes, export
from transroad.frontends.torch.modes import GraphModes
from transroad.frontends.torch.originals import Originals
from transroad.frontends.torch.snapshot import own_tensors, snapshot
from transroad.frontends.torch.source import TracedSource
from transroad.frontends.torch.tracing import Tracing


class ModuleSource(TracedSource):
    """It traces a snapshot, which later writes to the module do not reach."""

    def __init__(
        self,
        module: nn.Module,
        place: torch.device,
        strict: bool,
        peers: WeakSet[GraphModes],
        dynamic_shapes: Any = None,
        program: ExportedProgram | None = None,
    ):
        """`peers` are the modes of the Session's graphs. `program` is what `module` came from."""
        copy, parts = snapshot(module, place)
        modes = GraphModes(module, copy, peers)
        super().__init__(copy, inspect.signature(copy.forward), modes, place)
        self._strict, self._dynamic_shapes = strict, dynamic_shapes
        self._known = Originals(module, own_tensors(module), parts)
        if program is not None:
            self._program_axes, self._example = dynamic_axes(program), program.example_inputs

    def _originals(self) -> Originals:
        return self._known

    def _export(self, tracing: Tracing, axes: set[tuple[int, int]], declared: Any) -> Export:
        automatic = [
            {a: Dim.AUTO for a, size in enumerate(x.shape) if (i, a) in axes and size >= 2}
            for i, x in enumerate(tracing.batch)
        ]
        shapes = declared or (automatic if axes else None)
        return export(tracing, shapes, self._program_axes is not None, self._strict)
