"""Runs what the passes planned: tensors, the variable store, devices, streams, events and tasks."""

from transroad.runtime.tensors.copying import copy
from transroad.runtime.tensors.dense import DenseTensor, TensorMeta
from transroad.support.selected_rows import SelectedRows

__all__ = ["DenseTensor", "SelectedRows", "TensorMeta", "copy"]
