"""The oracle as an engine: no pass runs, and PyTorch evaluates each op."""

from collections.abc import Mapping, Sequence

from torch import Tensor
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp

from transroad.engine.base import Build, Engine, Function
from transroad.engine.evaluator import evaluate
from transroad.runtime.model import NO_SIZES
from transroad.runtime.signature import Signature
from transroad.transforms.driver import functions


class ReferenceEngine(Engine):
    name = "reference"

    def build_graph(self, module: ModuleOp, variables: Mapping[str, Tensor]) -> Build:
        built = {
            op.sym_name.data: self._function(op, module, variables) for op in functions(module)
        }
        return Build(module, built)

    def _function(
        self, op: func.FuncOp, module: ModuleOp, variables: Mapping[str, Tensor]
    ) -> Function:
        signature, place = Signature(op, module), self.place

        def run(inputs: Sequence[Tensor], given: Mapping[str, int] = NO_SIZES) -> list[Tensor]:
            sizes = dict(zip(signature.limits, signature.solve(inputs, given), strict=True))
            signature.check(inputs, sizes, place)
            signature.check_sizes(sizes)
            return evaluate(module, op.sym_name.data, inputs, sizes, variables, place)

        return run
