"""A safetensors file with a format version, a manifest and checksums. See docs/format.md."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from transroad.runtime.variables.variable import bits_of, describe
from transroad.support.errors import Error
from transroad.support.utils.files import PathLike, path_of, replacing

FORMAT, VERSION = "transroad", 1
LONGEST_HEADER = 100_000_000
"""safetensors' own limit."""
_START = re.compile(rb'.{8}\{\s*"', re.DOTALL)


def write(path: PathLike, manifest: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """The tensors are contiguous, on the CPU, and share no memory."""
    text = json.dumps({**manifest, "checksums": {key: _checksum(x) for key, x in tensors.items()}})
    metadata = {"format": FORMAT, "version": str(VERSION), "manifest": text}
    metadata["sha256"] = hashlib.sha256(text.encode()).hexdigest()
    with replacing(path) as draft:
        try:
            safetensors.torch.save_file(dict(tensors), draft, metadata)
        except (safetensors.SafetensorError, KeyError) as error:
            raise OSError(str(error)) from None


def read(path: PathLike) -> tuple[dict[str, Any], dict[str, Tensor]]:
    try:
        metadata = _metadata(path := path_of(path))
        if hashlib.sha256(metadata["manifest"].encode()).hexdigest() != metadata["sha256"]:
            raise altered(path, "its manifest does not match its checksum")
        manifest, tensors = json.loads(metadata["manifest"]), safetensors.torch.load_file(path)
        for key in sorted(tensors.keys() | manifest["checksums"].keys()):
            if key not in tensors or _checksum(tensors[key]) != manifest["checksums"].get(key):
                raise altered(path, f"the tensor {key!r} does not match its checksum")
    except OSError as error:
        raise Error(
            f"cannot read {path}: {error.strerror or error}", hint="check the path"
        ) from None
    except (safetensors.SafetensorError, *MALFORMED):
        raise altered(path, "its header is damaged") from None
    return manifest, tensors


MALFORMED = (AttributeError, LookupError, RecursionError, TypeError, ValueError, OverflowError)
"""What Python raises for JSON that has another form than was expected."""


def altered(path: PathLike, how: str) -> Error:
    return Error(f"{path} has been altered: {how}", hint="copy it again, or save it again")


def _metadata(path: Path) -> Any:
    """safetensors has one error for all that can be wrong, so this tells the kinds apart."""

    def cut(needed: int) -> Error:
        message = f"{path} is cut short: it has {size:,} bytes of at least {needed:,}"
        return Error(message, hint="copy it again, or save it again")

    size, foreign = path.stat().st_size, f"{path} is not a saved Session"
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        text = file.read(min(length, LONGEST_HEADER))
        file.seek(0)
        start = file.read(1 << 12)
    is_ours = b'"__metadata__"' in start or b'"sha256"' in text
    if size < 10 and not start[4:8].strip(b"\0"):
        raise cut(10)
    if not is_ours and not _START.match(start):
        raise Error(foreign, hint="transroad.load opens what session.save has written")
    try:
        header = json.JSONDecoder().raw_decode(text.decode("latin-1"))[0]
    except ValueError:
        raise (cut(8 + length) if len(text) < length else ValueError()) from None
    metadata = header.pop("__metadata__", {})
    if metadata.get("format") != FORMAT:
        if metadata.keys() & {"manifest", "sha256"} or is_ours != bool(metadata):
            raise ValueError
        raise Error(foreign, hint="load plain weights with session.load_state_dict")
    if (version := int(metadata["version"])) > VERSION:
        message = f"{path} is newer than this transroad: its format version is {version}"
        raise Error(message, hint=f"upgrade transroad, which now reads up to version {VERSION}")
    needed = 8 + length + max((x["data_offsets"][1] for x in header.values()), default=0)
    if version < 1 or text[len(text.rstrip(b" ")) - 1 :][:1] != b"}":
        raise ValueError
    if size < needed:
        raise cut(needed)
    return metadata


def _checksum(tensor: Tensor) -> str:
    digest = hashlib.sha256(describe(tensor.dtype, tensor.shape).encode())
    digest.update(bits_of(tensor).numpy().data)
    return digest.hexdigest()
