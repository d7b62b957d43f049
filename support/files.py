"""Writes a file whole or not at all."""

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from transroad.support.errors import Error

PathLike = str | os.PathLike[str]


def path_of(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise Error(f"expected a path, not {type(path).__name__}")
    return Path(path)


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
