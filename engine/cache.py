"""The disk cache. It only ever saves time: whatever goes wrong with it, the work is done again.

An entry is a checksum and a payload, and appears whole or not at all, so processes may share a
folder. Its name covers what it was made from, and the versions of all that made it.
"""

import hashlib
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module, metadata
from pathlib import Path

from transroad.support.errors import Error

DEFAULT_MEGABYTES = 1024

_MAKERS = ("support", "dialects", "transforms", "codegen")
_SUFFIX = ".entry"


@cache
def _versions() -> bytes:
    """Our source stands for our version, so that an edit to a pass is a new one too."""
    digest = hashlib.sha256(sys.version.encode())
    for package in _MAKERS:
        for folder in import_module(f"transroad.{package}").__path__:
            for path in sorted(Path(folder).rglob("*.py")):
                digest.update(path.read_bytes())
    for library in ("transroad", "xdsl", "llvmlite", "triton"):
        with suppress(metadata.PackageNotFoundError):
            digest.update(metadata.version(library).encode())
    return digest.digest()


class DiskCache:
    def __init__(self, folder: Path | None, limit: int):
        """`limit` is in bytes. Without a folder, nothing is kept."""
        self.folder, self._limit = folder if limit else None, limit
        self._room = 0
        """What may be written before the folder is measured again."""

    @staticmethod
    def from_environment() -> "DiskCache":
        size = os.environ.get("TRANSROAD_CACHE_MB") or str(DEFAULT_MEGABYTES)
        if not size.isdecimal():
            raise Error(
                f"TRANSROAD_CACHE_MB is {size!r}", hint="give a whole number, or 0 for none"
            )
        folder = None
        with suppress(RuntimeError):  # there may be no home
            home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
            folder = home / "transroad"
        chosen = os.environ.get("TRANSROAD_CACHE_DIR")
        return DiskCache(Path(chosen) if chosen else folder, int(size) << 20)

    def remember(self, key: str, make: Callable[[], bytes]) -> bytes:
        """What `make` gave when it was last called for `key`."""
        if self.folder is None:
            return make()
        name = hashlib.sha256(_versions() + key.encode(errors="surrogatepass")).hexdigest()
        path = self.folder / f"{name}{_SUFFIX}"
        with suppress(OSError):
            entry = path.read_bytes()
            if entry[:32] == _checksum(name, payload := entry[32:]):
                with suppress(OSError):
                    path.touch()
                return payload
        payload = make()
        with suppress(OSError):
            self._write(path, _checksum(name, payload) + payload)
        return payload

    def _write(self, path: Path, entry: bytes) -> None:
        # The entries are machine code, so nobody else may write them.
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, temporary = tempfile.mkstemp(_SUFFIX, ".", path.parent)
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(entry)
            os.replace(temporary, path)
        finally:
            Path(temporary).unlink(missing_ok=True)
        self._room -= len(entry)
        if self._room < 0:
            self._trim(path.parent)

    def _trim(self, folder: Path) -> None:
        """Keeps the entries that were used last, and leaves a tenth of the limit free."""
        entries = []
        for entry in os.scandir(folder):
            with suppress(OSError):
                if entry.name.endswith(_SUFFIX):
                    entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        total, self._room = 0, self._limit // 10
        for _, size, path in sorted(entries, reverse=True):
            if total + size > self._limit - self._room:
                Path(path).unlink(missing_ok=True)
            else:
                total += size


def _checksum(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).digest()
