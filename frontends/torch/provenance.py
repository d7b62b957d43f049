"""Where a node came from: its source line, and a name that its author would recognise."""

import re
from pathlib import PurePath

from torch.fx import Node
from xdsl.dialects.builtin import (
    CallSiteLoc,
    FileLineColLoc,
    IntAttr,
    LocationAttr,
    StringAttr,
    UnknownLoc,
)

INPUT_NAME = "transroad_name"
"""The key in a placeholder's `meta` for the name that the user's code has for it."""

_FRAME = re.compile(r'^\s*File "(.+)", line (\d+)', re.MULTILINE)
_LIBRARY_FOLDERS = frozenset({"site-packages", "dist-packages"})


def location_of(node: Node) -> LocationAttr:
    """The innermost frame, and if that is a library's, the last call that the user made."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    if not frames:
        return UnknownLoc()
    users = [frame for frame in frames if not is_installed(frame[0])]
    callee, caller = (
        FileLineColLoc(StringAttr(file), IntAttr(int(line)), IntAttr(0))
        for file, line in (frames[-1], users[-1] if users else frames[0])
    )
    return callee if callee == caller else CallSiteLoc(callee, caller)


def is_installed(file: str | None) -> bool:
    """Whether it belongs to a library, and not to the user."""
    return not _LIBRARY_FOLDERS.isdisjoint(PurePath(file or "").parts)


def name_of(node: Node) -> str:
    return str(node.meta.get(INPUT_NAME, node.name)).removeprefix("native_")


def operator_of(node: Node) -> str:
    """As in `aten.add.Tensor`."""
    is_function = type(node.target).__module__ == "builtins"
    return str(getattr(node.target, "__name__", node.target) if is_function else node.target)
