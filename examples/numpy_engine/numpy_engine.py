"""An engine that gives float32 matmuls to NumPy, and leaves all else to transroad's own.

After `pip install examples/numpy_engine`, choose it with `engine="numpy"`.
"""

import numpy as np
import torch
from xdsl.dialects import func

import transroad
from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.support.dtypes import DType


class NumpyEngine(transroad.Engine):
    name = "numpy"

    def supports(self, op):
        return isinstance(op, ge.MatmulOp) and spec_of(op.lhs).dtype is DType.float32

    def optimize_graph(self, module):
        """NumPy needs no layouts, so the compiler's passes are left out."""

    def build_graph(self, module, variables, host):
        (function,) = (op for op in module.ops if isinstance(op, func.FuncOp))
        block = function.body.block

        def run(inputs, sizes=None):
            arrays = {
                x: tensor.numpy(force=True) for x, tensor in zip(block.args, inputs, strict=True)
            }
            for op in block.ops:
                if isinstance(op, ge.MatmulOp):
                    arrays[op.result] = np.matmul(arrays[op.lhs], arrays[op.rhs])
            return [torch.from_numpy(arrays[x]).to(self.place) for x in block.last_op.operands]

        return transroad.Build(module, {function.sym_name.data: run})
