"""Reads and writes safetensors files a few rows at a time.

The library's writer wants all tensors in memory. Its reader maps the file, whose pages then count
as the process's, or else reads a whole tensor for each slice.
"""

import json
import os
from collections.abc import Iterator, Mapping
from functools import cache, partial
from math import prod
from typing import Any, BinaryIO

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from transroad.runtime.tensors.lazy import LazyTensor, row_ranges
from transroad.runtime.variables.variable import bits_of
from transroad.support.errors import Error

LONGEST_HEADER = 100_000_000
"""safetensors' own limit."""


def read(file: BinaryIO) -> tuple[dict[str, str], dict[str, LazyTensor]]:
    """Its metadata, and tensors that need it open. A damaged one raises a `SafetensorError`."""
    with safetensors.safe_open(file.name, "numpy"):  # it checks the header
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    metadata, start, status = header.pop("__metadata__", None), file.tell(), os.fstat(file.fileno())
    tensors = {}
    for key, entry in header.items():
        dtype, shape = _dtype_named(entry["dtype"]), tuple(entry["shape"])
        pieces = partial(_pieces, file, start + entry["data_offsets"][0], dtype, shape)
        origin = status.st_dev, status.st_ino, status.st_mtime_ns, key
        tensors[key] = LazyTensor(dtype, shape, pieces, origin)
    return metadata or {}, tensors


def _pieces(
    file: BinaryIO, offset: int, dtype: torch.dtype, shape: tuple[int, ...]
) -> Iterator[Tensor]:
    for rows in row_ranges(dtype, shape):
        sizes = shape if rows is None else (len(rows), *shape[1:])
        piece = torch.empty(sizes, dtype=dtype, device="cpu")
        if os.preadv(file.fileno(), [bits_of(piece).numpy().data], offset) != piece.nbytes:
            raise safetensors.SafetensorError("it has been cut short")
        offset += piece.nbytes
        yield piece


def write(file: BinaryIO, metadata: Mapping[str, str], tensors: Mapping[str, LazyTensor]) -> None:
    # Wide dtypes go first, which aligns them all.
    ordered = sorted(tensors.items(), key=lambda pair: (-pair[1].dtype.itemsize, pair[0]))
    entries: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for key, x in ordered:
        start, end = end, end + prod(x.shape) * x.dtype.itemsize
        entries[key] = {"dtype": _name_of(x.dtype), "shape": x.shape, "data_offsets": [start, end]}
    file.write(_header(entries))
    for _, tensor in ordered:
        for piece in tensor.pieces():
            file.write(bits_of(piece).numpy().data)


def _header(entries: Mapping[str, Any]) -> bytes:
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > LONGEST_HEADER:
        raise Error("the Session has too many variables for one file", hint="split it")
    return len(text).to_bytes(8, "little") + text


@cache
def _name_of(dtype: torch.dtype) -> str:
    try:
        sample = safetensors.torch.save({"x": torch.empty(0, dtype=dtype, device="cpu")})
    except (safetensors.SafetensorError, KeyError):
        raise Error(f"a file cannot hold {dtype}", hint="keep it as another dtype") from None
    return str(json.loads(sample[8:])["x"]["dtype"])


@cache
def _dtype_named(name: str) -> torch.dtype:
    sample = _header({"x": {"dtype": name, "shape": [0], "data_offsets": [0, 0]}})
    try:
        return safetensors.torch.load(sample)["x"].dtype
    except KeyError:
        raise safetensors.SafetensorError(f"PyTorch has no dtype {name}") from None
