"""Reads a file of bounded size, and writes one whole or not at all."""

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from transroad.support import limits
from transroad.support.errors import Error

PathLike = str | os.PathLike[str]


def path_of(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise Error(f"expected a path, not {type(path).__name__}")
    return Path(path)


def read_bytes(path: PathLike, most: int) -> bytes:
    try:
        with open(path, "rb") as file:
            _check_size(os.fstat(file.fileno()).st_size, most, str(path))
            return read_stream(file, most, str(path))
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}", hint="check the path") from None


def read_stream(stream: IO[bytes], most: int, name: str) -> bytes:
    """Reads in pieces, since a pipe has no known size and may never end."""
    data = bytearray()
    while piece := stream.read(1 << 20):
        _check_size(len(data) + len(piece), most, name)
        data += piece
    return bytes(data)


def _check_size(size: int, most: int, name: str) -> None:
    hint = "keep weights out of the graph: as variables, or as ONNX's external data"
    limits.check(size, most, "bytes in a file", hint, name)


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Gives a path to write to, which takes the place of `path` once it is safely on the disk."""
    target = path_of(path)
    try:
        if target.exists() and not target.is_file() and not target.is_dir():
            yield target  # such as a terminal or a pipe
            return
        target = target.resolve()
        draft = target.with_name(f".{target.name[:50]}.{secrets.token_hex(4)}.tmp")
        draft.touch(exist_ok=False)
        try:
            mode = stat.S_IMODE((target if target.is_file() else draft).stat().st_mode)
            yield draft
            _flush(draft)
            draft.chmod(mode)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
        _flush(target.parent)
    except OSError as error:
        hint = "check the path, and that the disk has room"
        raise Error(f"cannot write {path}: {error.strerror or error}", hint=hint) from None


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
