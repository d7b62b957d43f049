"""A safetensors file with a format version, a manifest and checksums. See docs/format.md."""

import hashlib
import json
import re
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors
from torch import Tensor

from transroad.runtime.tensors.lazy import LazyTensor
from transroad.runtime.variables.variable import bits_of, describe
from transroad.saving import tensor_files
from transroad.support.errors import Error
from transroad.support.utils.files import PathLike, path_of, replacing

FORMAT = "transroad"
VERSION = 2
_START = re.compile(rb'.{8}\{\s*"', re.DOTALL)
"""Of any safetensors file: the header's length, and then a JSON object."""
_SHORTEST_FILE = 10
_TENSOR_END = re.compile(rb'"data_offsets":\[\d+,(\d{1,20})\]')
_AGAIN = "copy it again, or save it again"


def write(path: PathLike, manifest: Mapping[str, Any], tensors: Mapping[str, LazyTensor]) -> None:
    """Reads each tensor twice, since the checksums come first in the file."""
    text = json.dumps({**manifest, "checksums": {key: _checksum(x) for key, x in tensors.items()}})
    metadata = {"format": FORMAT, "version": str(VERSION), "manifest": text}
    metadata["sha256"] = hashlib.sha256(text.encode()).hexdigest()
    with replacing(path) as draft, open(draft, "wb") as file:
        tensor_files.write(file, metadata, tensors)


def is_archive(path: Path) -> bool:
    """Whether it says so. Any other safetensors file does not."""
    try:
        with path.open("rb") as file:
            return tensor_files.read(file)[0].get("format") == FORMAT
    except (OSError, safetensors.SafetensorError):
        return False


@contextmanager
def opened(path: PathLike) -> Iterator[tuple[dict[str, Any], dict[str, LazyTensor]]]:
    """The manifest and the tensors. Each is checked as it is read, or else at the end."""
    path = path_of(path)
    try:
        with path.open("rb") as file:
            metadata, stored = tensor_files.read(file)
            manifest = _manifest(path, metadata)
            unchecked = manifest.pop("checksums")
            if odd := unchecked.keys() ^ stored.keys():
                raise _mismatch(path, min(odd))
            tensors = {key: _checked(path, key, x, unchecked) for key, x in stored.items()}
            yield manifest, tensors
            for key in [*unchecked]:
                deque(tensors[key].pieces(), maxlen=0)
    except safetensors.SafetensorError:
        raise _diagnosis(path) from None
    except OSError as error:
        message = f"cannot read {path}: {error.strerror or error}"
        raise Error(message, hint="check the path") from None


def _checked(path: Path, key: str, tensor: LazyTensor, unchecked: dict[str, str]) -> LazyTensor:
    expected = unchecked[key]

    def pieces() -> Iterator[Tensor]:
        digest = _digest(tensor)
        for piece in tensor.pieces():
            digest.update(bits_of(piece).numpy().data)
            yield piece
        if digest.hexdigest() != expected:
            raise _mismatch(path, key)
        unchecked.pop(key, None)

    return replace(tensor, pieces=pieces)


def _mismatch(path: Path, key: str) -> Error:
    return altered(path, f"the tensor {key!r} does not match its checksum")


class Altered(Error):
    """The file is not as it was written."""


def altered(path: PathLike, how: str) -> Error:
    return Altered(f"{path} has been altered: {how}", hint=_AGAIN)


def _manifest(path: Path, metadata: Mapping[str, str]) -> dict[str, Any]:
    damaged = altered(path, "its header is damaged")
    if metadata.get("format") != FORMAT:
        if metadata.keys() & {"manifest", "sha256"}:
            raise damaged
        hint = "load plain weights with session.load_state_dict"
        raise Error(f"{path} is not a saved Session", hint=hint)
    version = metadata.get("version", "")
    if not re.fullmatch("[1-9][0-9]{0,8}", version):
        raise damaged
    if int(version) > VERSION:
        message = f"{path} is newer than this transroad: its format version is {version}"
        raise Error(message, hint=f"upgrade transroad, which now reads up to version {VERSION}")
    text = metadata.get("manifest", "")
    if hashlib.sha256(text.encode()).hexdigest() != metadata.get("sha256"):
        raise altered(path, "its manifest does not match its checksum")
    try:
        manifest = json.loads(text)
    except (ValueError, RecursionError):
        raise damaged from None
    if not isinstance(manifest, dict) or not isinstance(manifest.get("checksums"), dict):
        raise damaged
    return manifest


def _diagnosis(path: Path) -> Error:
    """For a file that safetensors refuses. Its errors do not tell a cut file from a changed one."""
    with path.open("rb") as file:
        start = file.read(1 << 12)
        length = int.from_bytes(start[:8], "little")
        file.seek(8)
        header = file.read(min(length, tensor_files.LONGEST_HEADER))
    size = path.stat().st_size
    is_ours = b'"__metadata__"' in start or b'"sha256"' in header
    if size < _SHORTEST_FILE and not any(start[4:8]):
        needed = _SHORTEST_FILE
    elif is_ours or _START.match(start):
        needed = _promised_size(header, length)
    else:
        hint = "transroad.load opens what session.save has written"
        return Error(f"{path} is not a saved Session", hint=hint)
    if size < needed:
        message = f"{path} is cut short: it has {size:,} bytes of at least {needed:,}"
        return Error(message, hint=_AGAIN)
    return altered(path, "its header is damaged")


def _promised_size(header: bytes, length: int) -> int:
    """The least size that a header of this `length` gives its file, or 0 if the length is wrong."""
    try:
        _, end = json.JSONDecoder().raw_decode(header.decode("latin-1"))
    except (ValueError, RecursionError):
        return 8 + length
    if header[end:].strip(b" "):
        return 0
    return 8 + length + max(map(int, _TENSOR_END.findall(header)), default=0)


def _digest(tensor: LazyTensor) -> "hashlib._Hash":
    return hashlib.sha256(describe(tensor.dtype, tensor.shape).encode())


def _checksum(tensor: LazyTensor) -> str:
    digest = _digest(tensor)
    for piece in tensor.pieces():
        digest.update(bits_of(piece).numpy().data)
    return digest.hexdigest()
