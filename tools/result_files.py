"""The results of `transroad-run`, in the format that the file's name says."""

import os
import zipfile
from collections.abc import Mapping
from io import BytesIO
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from transroad.frontends.named import array_of
from transroad.support.errors import Error
from transroad.support.utils.files import replacing


def format_of(path: Path) -> str:
    """A device or a pipe whose name says nothing gets `.npz`."""
    if (suffix := path.suffix.lower()) in _ENCODERS:
        return suffix
    if os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path):
        return ".npz"
    hint = "end it with .npz or .safetensors, or with .npy for a single result"
    raise Error(f"the name {path} says no format that can be written", hint=hint)


def check_fit(path: Path, results: Mapping[str, Tensor]) -> None:
    if format_of(path) == ".npy" and len(results) != 1:
        message = f"{path} holds one array, and there are {len(results)} results"
        raise Error(message, hint="write a .npz or .safetensors file")
    if format_of(path) == ".safetensors" and "__metadata__" in results:
        raise Error(f"{path} cannot hold a result named __metadata__", hint="write a .npz file")


def write(path: Path, results: Mapping[str, Tensor]) -> None:
    """Encodes them first, since a zip archive cannot be written straight to every device."""
    data = _ENCODERS[format_of(path)](results)
    with replacing(path) as draft:
        draft.write_bytes(data)


def _npy(results: Mapping[str, Tensor]) -> bytes:
    (tensor,) = results.values()
    file = BytesIO()
    np.save(file, array_of(tensor), allow_pickle=False)
    return file.getvalue()


def _npz(results: Mapping[str, Tensor]) -> bytes:
    """`np.savez` would take some names for its own arguments."""
    file = BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, tensor in results.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array_of(tensor), allow_pickle=False)
    return file.getvalue()


def _safetensors(results: Mapping[str, Tensor]) -> bytes:
    """Saves copies, since safetensors refuses tensors that are strided or share memory."""
    dense = torch.contiguous_format
    copies = {name: x.detach().clone(memory_format=dense).cpu() for name, x in results.items()}
    return safetensors.torch.save(copies)


_ENCODERS = {".npy": _npy, ".npz": _npz, ".safetensors": _safetensors}
