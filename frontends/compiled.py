"""Makes a call of compiled IR happen wholly or not at all."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from transroad.dialects import ge, kernel, task
from transroad.dialects.stages import assigned_variables
from transroad.frontends.source import Function, Trace

_MAY_FAIL = kernel.CheckOp | task.PythonCallOp | task.ControlTaskOp | task.BindTaskOp
_MAY_FAIL_IN_GE = ge.IndexedMoveOp | ge.DivOp | ge.RemOp | ge.LibraryOp | ge.ControlOp | ge.BindOp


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
