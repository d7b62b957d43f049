"""Makes the last decisions that a runtime would otherwise have to: it then only reads the plan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from transroad.dialects import kernel, task
from transroad.dialects.ordering import ends_segment, may_overlap
from transroad.dialects.syntax import number
from transroad.support.errors import Error
from transroad.transforms.tasks.blocks import flat_blocks


@dataclass(frozen=True)
class FormSegments(ModulePass):
    """Puts each run of launches and events into a `task.segment`.

    It also gives a status word to each launch that has checks, and frees what Python's calls
    returned once no task needs it.
    """

    name = "form-segments"
    overlap: int = 1
    """The most launches between two barriers. With 1, streams alone give the order."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if self.overlap < 1:
            raise Error(f"form-segments needs an overlap of at least 1, not {self.overlap}")
        kernels = kernel.kernels(op)
        for block in flat_blocks(op, self.name):
            if any(isinstance(x, task.StatusOp | task.DeallocOp) for x in block.ops):
                continue  # it has run here already, and found no launch
            _number_status_words(block, kernels)
            _free_call_results(block)
            run: list[Operation] = []
            for inner in list(block.ops):
                if isinstance(inner, task.LaunchOp | task.EventOp):
                    run.append(block.detach_op(inner))
                elif ends_segment(inner) and run:
                    block.insert_op_before(self._segment(run), inner)
                    run = []

    def _segment(self, ops: Sequence[Operation]) -> task.SegmentOp:
        if self.overlap == 1:
            return task.SegmentOp.create(regions=[Region(Block(ops))])
        body, running = Block(), list[task.LaunchOp]()
        for op in ops:
            if isinstance(op, task.LaunchOp):
                if len(running) == self.overlap or not all(may_overlap(x, op) for x in running):
                    body.add_op(task.BarrierOp.of())
                    running = []
                running.append(op)
            body.add_op(op)
        return task.SegmentOp.create(properties={"overlapped": UnitAttr()}, regions=[Region(body)])


def _number_status_words(block: Block, kernels: Mapping[str, kernel.FuncOp]) -> None:
    checking = {name for name, function in kernels.items() if function.find(kernel.CheckOp)}
    launches = [op for op in block.ops if isinstance(op, task.LaunchOp)]
    fallible = [op for op in launches if op.callee.root_reference.data in checking]
    for word, launch in enumerate(fallible):
        launch.properties["status"] = number(word)
    if fallible:
        status = task.StatusOp.of(words=number(len(fallible)))
        Rewriter.insert_op(status, InsertPoint.at_start(block))


def _free_call_results(block: Block) -> None:
    """Only Python can free one, so that waits for the first call at or after its last use."""
    calls = (op for op in block.ops if isinstance(op, task.PythonCallOp))
    live = {x for op in calls for x in op.writes if task.is_fresh(x)}
    dead: dict[Operation, list[SSAValue]] = {}
    next_call = None
    for op in reversed(block.ops):
        if isinstance(op, task.PythonCallOp | task.FenceTaskOp):
            next_call = op
        last_used = [value for value in dict.fromkeys(op.operands) if value in live]
        live.difference_update(last_used)
        if last_used and next_call:
            dead.setdefault(next_call, []).extend(last_used)
    for call, values in dead.items():
        block.insert_op_after(task.DeallocOp.of(values), call)
