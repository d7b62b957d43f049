"""The files in which an ONNX model keeps tensors."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onnx import TensorProto

from transroad.frontends.onnx.model import read_proto


def data_files(model: Path) -> set[Path]:
    entries = (entry for tensor in _tensors(read_proto(model)) for entry in tensor.external_data)
    locations = {os.fsdecode(entry.value) for entry in entries if entry.key == "location"}
    return {model.parent / location for location in locations if "\0" not in location}


def _tensors(message: Any) -> Iterator[TensorProto]:
    """At any depth, since attributes, subgraphs and functions hold tensors too."""
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            is_repeated = not hasattr(value, "ListFields")
            parts = value if is_repeated else [value]
            for part in parts:
                yield from _tensors(part)
