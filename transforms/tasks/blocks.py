"""What the passes on tasks share."""

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from transroad.dialects.syntax import where
from transroad.support.errors import Error
from transroad.transforms.analysis.effects import functions


def flat_blocks(module: ModuleOp, name: str) -> list[Block]:
    """The functions' bodies, for the pass `name`, which needs all their tasks in one list."""
    bodies = [function.body.block for function in functions(module)]
    for op in (op for body in bodies for op in body.ops if op.regions):
        hint = "run it after fuse, and before form-segments"
        raise Error(f"{name} cannot see into {op.name}", where=where(op), hint=hint)
    return bodies
