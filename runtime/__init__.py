"""Runs what the passes planned: tensors, the variable store, devices, streams, events and tasks."""

from transroad.runtime.copying import copy
from transroad.runtime.dense import DenseTensor, TensorMeta
from transroad.runtime.selected_rows import SelectedRows

__all__ = ["DenseTensor", "SelectedRows", "TensorMeta", "copy"]
