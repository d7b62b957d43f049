"""A matmul's operands as tensor descriptors, whose tiles the GPU's copy engine (TMA) loads."""

from typing import NamedTuple

from xdsl.ir import SSAValue

from transroad.codegen.triton.body import Body
from transroad.codegen.triton.indexer import Tile, shape
from transroad.dialects import kernel
from transroad.dialects.kernel.gpu_schedules import StridedMatrix, strided_operands


class Descriptor(NamedTuple):
    name: str
    axes: Tile
    """In the order of memory."""

    def load(self, tile: Tile, starts: dict[str, str]) -> str:
        """What lies past the end of an axis is zero."""
        text = f"{self.name}.load([{', '.join(starts[axis] for axis in self.axes)}])"
        return text if tile == self.axes else f"tl.trans({text})"


def declare(body: Body) -> dict[SSAValue, Descriptor]:
    """Each program writes them to its scratch memory, once for all its tiles."""
    (op,) = body.func.find(kernel.ContractOp)
    matrices = strided_operands(body.func.accesses())
    assert matrices
    return {x: _declare(body, matrix) for x, matrix in zip((op.lhs, op.rhs), matrices, strict=True)}


def _declare(body: Body, matrix: StridedMatrix) -> Descriptor:
    pointer, indexer = body.pointers[matrix.buffer], body.indexer
    base = f"{pointer} + {matrix.start}" if matrix.start else pointer
    sizes = ", ".join(indexer.spell(indexer.grid[axis].extent) for axis in matrix.axes)
    arguments = f"{base}, [{sizes}], [{matrix.stride}, 1], {shape(matrix.axes)}"
    hint = f"{pointer.removesuffix('_ptr')}_tiles"
    return Descriptor(body.code.let(hint, f"tl.make_tensor_descriptor({arguments})"), matrix.axes)
