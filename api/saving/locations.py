"""Takes the author's folders out of the locations that a file keeps."""

from pathlib import PureWindowsPath
from typing import Any

from xdsl.dialects.builtin import ArrayAttr, FileLineColLoc, ModuleOp, StringAttr
from xdsl.ir import ParametrizedAttribute


def without_folders(module: ModuleOp) -> ModuleOp:
    """A copy in which a location has only its file's own name."""
    module = module.clone()
    for op in module.walk():
        blocks = (block for region in op.regions for block in region.blocks)
        for owner in (op, *(argument for block in blocks for argument in block.args)):
            owner.location = _shortened(owner.location)
    return module


def _shortened(part: Any) -> Any:
    if isinstance(part, FileLineColLoc):
        name = PureWindowsPath(part.filename.data).name  # which splits at both kinds of slash
        return FileLineColLoc(StringAttr(name), part.line, part.column)
    if isinstance(part, ArrayAttr):
        return ArrayAttr(map(_shortened, part))
    if isinstance(part, ParametrizedAttribute):
        return type(part).new([*map(_shortened, part.parameters)])
    return part
