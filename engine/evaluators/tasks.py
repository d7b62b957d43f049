"""Runs a function from any point of the pipeline. Tasks run in program order.

Streams, barriers, offsets in the arena and schedules change no result, and so are ignored.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from transroad.dialects import ge, kernel, task
from transroad.dialects.attributes import spec_of
from transroad.dialects.syntax import where
from transroad.engine.evaluators.graphs import Evaluator
from transroad.engine.evaluators.kernels import run_kernel
from transroad.runtime.execution.control import size_from_data
from transroad.runtime.execution.library import library_function
from transroad.runtime.execution.tasks import HostFunction
from transroad.runtime.tensors.forms import TORCH_DTYPES, Form, tiled, untiled
from transroad.support.errors import unknown
from transroad.support.utils.interrupts import signal_poll

_NO_WORK = (
    task.ArenaOp | task.StatusOp | task.DeallocOp | task.EventOp | task.BarrierOp | task.FenceTaskOp
)


def evaluate(
    module: ModuleOp,
    function: str,
    inputs: Sequence[Tensor],
    sizes: Mapping[str, int],
    variables: Mapping[str, Tensor],
    place: torch.device | str | None = None,
    host: Mapping[str, HostFunction] | None = None,
) -> list[Tensor]:
    """The results of `function`, each a new tensor. Assigns write to `inputs` and `variables`.

    `place` is where to compute: by default, where the first input or variable lies.
    """
    functions = {op.sym_name.data: op for op in module.ops if isinstance(op, func.FuncOp)}
    if function not in functions:
        raise unknown("function", function, functions)
    block = functions[function].body.block
    device = torch.device(place or next((x.device for x in (*inputs, *variables.values())), "cpu"))
    declared = functions, ge.symbols(module), kernel.kernels(module)
    evaluator = TaskEvaluator({**sizes}, variables, device, host or {}, *declared)
    assert block.last_op is not None
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        results = evaluator.run_block(block, inputs, {})
        return [*map(evaluator.laid_out, block.last_op.operands, results)]


@dataclass(frozen=True)
class TaskEvaluator(Evaluator):
    kernels: Mapping[str, kernel.FuncOp]

    def ops_of(self, block: Block) -> list[Operation]:
        runs = (op.body.ops if isinstance(op, task.SegmentOp) else [op] for op in block.ops)
        return [op for run in runs for op in run if not isinstance(op, _NO_WORK)]

    def run(self, op: Operation, operands: list[Tensor]) -> Sequence[Tensor]:
        match op:
            case task.AllocOp():
                return [self._zeros(op.result)]
            case kernel.CallOp():
                reads = operands[: len(op.reads)]
                results = [operands[-1].clone()] if op.partial else [*map(self._zeros, op.outputs)]
                self._launch(op, [*op.reads, *op.outputs], [*reads, *results])
                return results
            case task.LaunchOp():
                self._launch(op, op.operands, operands)
            case task.CopyOp():
                operands[1].copy_(operands[0].clone())
            case task.LibraryCallOp() | task.HostCallOp() | task.CollectiveOp():
                self._call_python(op, operands)
            case task.BindTaskOp(symbol=name):
                limits = self.symbols[name.data].limits
                self.sizes[name.data] = size_from_data(operands[0], limits, where(op))
            case task.IfTaskOp():
                callee = op.callee if operands[0] else op.otherwise
                self._call(callee.root_reference.data, operands[1:])
            case task.WhileTaskOp():
                poll = signal_poll()
                while operands[len(op.reads)]:
                    poll()
                    self._call(op.callee.root_reference.data, operands)
            case task.CallTaskOp():
                return self._call(op.callee.root_reference.data, operands)
            case _:
                return super().run(op, operands)
        return []

    def _zeros(self, value: SSAValue) -> Tensor:
        spec = spec_of(value)
        dtype = TORCH_DTYPES[spec.dtype]
        return torch.zeros(self.numbers(spec.shape), dtype=dtype, device=self.device)

    def _call(self, name: str, operands: Sequence[Tensor]) -> list[Tensor]:
        return self.run_block(self.functions[name].body.block, operands, {})

    def _call_python(self, op: task.PythonCallOp, operands: Sequence[Tensor]) -> None:
        tensors = [*map(self.laid_out, op.reads, operands)]
        if isinstance(op, task.LibraryCallOp):
            function = library_function(op.operator.data, op.arguments.data, self.device)
            results: Sequence[Tensor] = function(tensors, self._sizes_of(op))
        else:
            name = (op.function if isinstance(op, task.HostCallOp) else op.group).data
            if name not in self.host:
                raise unknown("host function", name, self.host)
            results = self.host[name](tensors, self.sizes)
        for written, result in zip(operands[len(op.reads) :], results, strict=True):
            written.copy_(result)

    def _launch(
        self,
        op: kernel.CallOp | task.LaunchOp,
        values: Sequence[SSAValue],
        tensors: Sequence[Tensor],
    ) -> None:
        """A kernel sees each tensor as flat memory in its layout."""
        specs = [*map(spec_of, values)]
        stored = [
            tiled(x, spec.tiling)
            if spec.is_tiled
            else Form.of_spec(spec, self.sizes, self.device).copy_of(x)
            for spec, x in zip(specs, tensors, strict=True)
        ]
        spans = self.numbers(spec.span for spec in specs)
        flat = [
            x.as_strided([n if x.numel() else 0], [1]) for x, n in zip(stored, spans, strict=True)
        ]
        run_kernel(self.kernels[op.callee.root_reference.data], flat, self._sizes_of(op))
        for spec, tensor, x in [*zip(specs, tensors, stored, strict=True)][len(op.reads) :]:
            tensor.copy_(untiled(x, spec.tiling, tensor.shape) if spec.is_tiled else x)

    def _sizes_of(self, op: kernel.CallOp | task.LaunchOp | task.LibraryCallOp) -> list[int]:
        return self.numbers(op.sizes.data if op.sizes else ())
