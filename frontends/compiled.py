"""Makes kernels and tasks safe to run when no pass of ours vouches for them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, UnitAttr

from transroad.dialects import ge, kernel, task
from transroad.dialects.attributes import SizesAttr, spec_of
from transroad.dialects.kernel.bounds import check_bounds
from transroad.dialects.stages import assigned_variables
from transroad.frontends.source import Function, Trace
from transroad.support.index import Size, is_at_least

_MAY_FAIL = kernel.CheckOp | task.PythonCallOp | task.ControlTaskOp | task.BindTaskOp
_MAY_FAIL_IN_GE = ge.IndexedMoveOp | ge.DivOp | ge.RemOp | ge.LibraryOp | ge.ControlOp | ge.BindOp


def guard_memory(module: ModuleOp) -> None:
    """What depends on sizes cannot be proved now, and is left for each new shape."""
    for function in kernel.kernels(module).values():
        if function.size_hints:
            function.checked = UnitAttr()
        else:
            check_bounds(function, ())
    for op in module.ops:
        if isinstance(op, func.FuncOp):
            _guard_arena(op)


def _guard_arena(function: func.FuncOp) -> None:
    """The verifier has checked only the typical sizes."""
    room: Size = 0
    known: set[Size] = set()
    for op in list(function.body.ops):
        if isinstance(op, task.ArenaOp):
            (room,) = op.size.data
        elif isinstance(op, task.AllocOp) and op.offset:
            (start,) = op.offset.data
            needs = {start, room - start - spec_of(op.result).nbytes} - known
            known |= needs
            if guards := tuple(x for x in needs if not is_at_least(x, 0)):
                requirement = ge.RequireOp.of(guards=SizesAttr(guards))
                requirement.location = op.location
                function.body.block.insert_op_before(requirement, op)


def all_or_nothing(trace: Trace) -> Trace:
    """`fence-writes` cannot run on compiled IR, so a call that fails puts back what it wrote."""
    if not any(isinstance(op, _MAY_FAIL | _MAY_FAIL_IN_GE) for op in trace.module.walk()):
        return trace
    names = assigned_variables(trace.module) - ge.derived_variables(trace.module).keys()

    def link(
        functions: Mapping[str, Function], storage_of: Callable[[str], Tensor]
    ) -> Callable[[Sequence[Tensor]], Any]:
        call = trace.link(functions, storage_of)

        def undoing_call(tensors: Sequence[Tensor]) -> Any:
            inputs = (tensors[position] for position in trace.written_inputs)
            written = [*map(storage_of, names), *(x for x in inputs if isinstance(x, Tensor))]
            spares = [x.clone() for x in written]
            try:
                return call(tensors)
            except BaseException:
                for tensor, spare in zip(written, spares, strict=True):
                    tensor.detach().copy_(spare)
                raise

        return undoing_call

    return replace(trace, link=link) if names or trace.written_inputs else trace
