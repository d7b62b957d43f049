"""The oracle as an engine: nothing is optimised, and PyTorch evaluates each op, at any stage."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from torch import Tensor
from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.engine.base import Build, Engine, Function
from transroad.engine.evaluators.tasks import evaluate
from transroad.runtime.execution.executable import NO_SIZES
from transroad.runtime.execution.signature import Signature
from transroad.runtime.tensors.forms import tiled, untiled
from transroad.support import index
from transroad.support.layout import TensorSpec
from transroad.transforms.analysis.effects import functions
from transroad.transforms.simplification.decompose import Decompose


class ReferenceEngine(Engine):
    name = "reference"

    def optimize_graph(self, module: ModuleOp) -> None:
        pass

    def build_graph(
        self, module: ModuleOp, variables: Mapping[str, Tensor], host: Mapping[str, Function]
    ) -> Build:
        Decompose().apply(Context(), module)
        names = {op.sym_name.data: op for op in functions(module)}
        return Build(
            module, {x: self._function(op, module, variables, host) for x, op in names.items()}
        )

    def _function(
        self,
        op: func.FuncOp,
        module: ModuleOp,
        variables: Mapping[str, Tensor],
        host: Mapping[str, Function],
    ) -> Function:
        signature, place = Signature(op, module), self.place
        declared = ge.stored_forms(module)
        returned = [spec_of(type) for type in op.function_type.outputs]

        def run(inputs: Sequence[Tensor], given: Mapping[str, int] = NO_SIZES) -> list[Tensor]:
            sizes = dict(zip(signature.limits, signature.solve(inputs, given), strict=True))
            signature.check(inputs, sizes, place)
            signature.check_sizes(sizes)
            inputs = signature.separated(inputs)
            with ExitStack() as stack:
                tensors = [
                    stack.enter_context(_logical(tensor, x.spec, sizes, x.is_mutated))
                    for tensor, x in zip(inputs, signature.parameters, strict=True)
                ]
                named = {
                    name: stack.enter_context(_logical(variables[name], spec, sizes, True))
                    for name, spec in declared.items()
                    if name in variables
                }
                results = evaluate(module, op.sym_name.data, tensors, sizes, named, place, host)
            return [
                tiled(result, spec.tiling) if spec.is_tiled else result
                for result, spec in zip(results, returned, strict=True)
            ]

        return run


@contextmanager
def _logical(
    stored: Tensor, spec: TensorSpec, sizes: Mapping[str, int], is_mutated: bool
) -> Iterator[Tensor]:
    """The evaluator knows no tiles, while callers of every engine pass them."""
    if not spec.is_tiled:
        yield stored
        return
    tensor = untiled(stored, spec.tiling, [index.evaluate(n, sizes) for n in spec.shape])
    yield tensor
    if is_mutated:
        stored.copy_(tiled(tensor, spec.tiling))
