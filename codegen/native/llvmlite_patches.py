"""All that works around llvmlite, or uses its private parts.

Each has a test in test/codegen/native/test_llvmlite_patches.py that fails once llvmlite makes it
needless.
"""

import llvmlite.binding as llvm
from llvmlite import ir


def dispose(passes: llvm.ModulePassManager) -> None:
    """`close` inherits a `_dispose` that does nothing, and so leaks 100 KB with each pipeline."""
    llvm.newpassmanagers.NewPassManager._dispose(passes)
    passes.detach()


def fill_escape_table() -> None:
    """llvmlite fills it on first use, and meanwhile another thread finds it half full."""
    ir.values._escape_string("")


def with_room_for_calls(source: str) -> str:
    """Adds a writable byte to a module of LLVM IR.

    LLVM makes a table of addresses for calls such as `memset`, but reserves no room for it, and
    llvmlite then aborts. For this byte it reserves a page, and the table fits in the rest.
    """
    return source + "\n@writable = global i8 0"
