"""A model and its loss as the source of graphs that end in `ge.gradient` ops."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from transroad.frontends.torch.calling import Export
from transroad.frontends.torch.source import ModuleSource
from transroad.frontends.torch.training.joint import Joint


class LossSource(ModuleSource):
    def __init__(
        self, module: nn.Module, loss_fn: Callable[..., Any], place: torch.device, strict: bool
    ):
        super().__init__(module, place, strict)
        self._loss_fn = loss_fn
        self._trained: tuple[str, ...] = ()
        self._signature = inspect.signature(partial(loss_fn, None))
        self.inputs = tuple(self._signature.parameters)

    def train(self, names: Sequence[str]) -> None:
        """From now on, gives gradients for these parameters."""
        with self._lock:
            if tuple(names) != self._trained:
                self._trained = tuple(names)
                self._exports.clear()
                self._seen.clear()
                self._strided.clear()

    def _trace_varying(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], axes: set[tuple[int, int]]
    ) -> Export:
        joint = Joint(self._module, self._loss_fn, self._trained, (args, kwargs))
        found = joint.export(axes, self._place, self._originals, self._strict)
        leaves = self._leaves((args, kwargs)).items()
        return replace(
            found, inputs=[x.replace(".", "_") for x, leaf in leaves if isinstance(leaf, Tensor)]
        )
