"""Turns generated source into a Triton function."""

import hashlib
import linecache
import threading
from typing import Any

from transroad.codegen.triton.emitter import Emitted

LANGUAGE_LOCK = threading.RLock()
"""Held while using `triton.language`, which the interpreter rewires for as long as it runs."""


def load(emitted: Emitted) -> dict[str, Any]:
    """The globals of its module."""
    source = emitted.source
    name = f"transroad_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    path = f"<{name}>"
    # Triton reads a function's text through `inspect`. An entry with no time is never dropped.
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    namespace = {"__name__": name}
    with LANGUAGE_LOCK:
        exec(compile(source, path, "exec", dont_inherit=True), namespace)
    return namespace
