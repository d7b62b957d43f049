"""Runs first the small launches that wait for no other, such as those that fold batch norms."""

from collections.abc import Mapping
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation
from xdsl.passes import ModulePass

from transroad.dialects import ge, kernel, task
from transroad.dialects.attributes import spec_of
from transroad.support.index import is_at_least
from transroad.transforms.tasks.blocks import flat_blocks


@dataclass(frozen=True)
class HoistLaunches(ModulePass):
    """Moves small launches to the start of their run of launches, if their inputs are ready there.

    They then run side by side. Between layers, each would need a barrier, and stop `tile-chains`.
    """

    name = "hoist-launches"
    most_bytes: int = 1 << 16
    """The largest tensor that such a launch may have. Its results take up memory for longer."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        kernels = kernel.kernels(op)
        for block in flat_blocks(op, self.name):
            self._hoist(block, kernels)

    def _hoist(self, block: Block, kernels: Mapping[str, kernel.FuncOp]) -> None:
        first: Operation | None = None
        passed: set[Operation] = set()
        written: set[ge.Storage] = set()
        used: set[ge.Storage] = set()
        for op in list(block.ops):
            if not isinstance(op, task.LaunchOp | task.AllocOp | ge.RefOp):
                first, passed, written, used = None, set(), set(), set()
            elif not isinstance(op, task.LaunchOp):
                passed |= {op} if first else set()
            elif (
                self._is_small(op, kernels[op.callee.root_reference.data])
                and written.isdisjoint(map(ge.storage_of, op.reads))
                and used.isdisjoint(map(ge.storage_of, op.writes))
            ):
                declarations = [x.owner for x in op.operands if x.owner in passed]
                for moved in dict.fromkeys([*declarations, op]) if first else ():
                    assert isinstance(moved, Operation) and first
                    passed.discard(moved)
                    block.insert_op_before(block.detach_op(moved), first)
            else:
                first = first or op
                written.update(map(ge.storage_of, op.writes))
                used.update(map(ge.storage_of, op.operands))

    def _is_small(self, op: task.LaunchOp, callee: kernel.FuncOp) -> bool:
        """And harmless: it cannot fail, and it writes only temporaries."""
        is_harmless = all(map(task.is_fresh, op.writes)) and not callee.find(kernel.CheckOp)
        sizes = (spec_of(x).nbytes for x in op.operands)
        return is_harmless and all(is_at_least(self.most_bytes, size) for size in sizes)
