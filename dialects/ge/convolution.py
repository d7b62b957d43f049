"""Convolution, which keeps its name until a target has chosen how to compute it."""

from xdsl.dialects.builtin import UnitAttr
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, prop_def

from transroad.dialects.attributes import SizesAttr, spec_of
from transroad.dialects.ge.contractions import MATRIX_DTYPES
from transroad.dialects.ge.elementwise import PureOp
from transroad.dialects.ge.movement import integers
from transroad.dialects.syntax import require
from transroad.support.dtypes import DType


@irdl_op_definition
class ConvolutionOp(PureOp):
    """`[N, C, ...] x [O, C / groups, ...] -> [N, O, ...]`, in the operands' dtype or a wider.

    Output `o` takes input `o * stride + tap * dilation - padding`, which is zero where it does not
    exist. So the result's shape decides the padding at the far end. If `transposed`, the roles of
    input and output in that formula are swapped, and the filter's shape stays as above.
    The wider dtype is float32, or int32 for operands of int8.

    A `precise` one is not given to a faster method that rounds more. `tf32` and `keeps_precision`
    are as for `ge.matmul`.
    """

    name = "ge.convolution"
    source = operand_def()
    filter = operand_def()
    strides = prop_def(SizesAttr)
    padding = prop_def(SizesAttr)
    dilations = prop_def(SizesAttr)
    transposed = opt_prop_def(UnitAttr)
    tf32 = opt_prop_def(UnitAttr)
    precise = opt_prop_def(UnitAttr)
    keeps_precision = opt_prop_def(UnitAttr)

    @property
    def groups(self) -> int:
        channels, in_group = spec_of(self.source).shape[1], spec_of(self.filter).shape[1]
        count = channels // in_group
        require(isinstance(count, int) and count * in_group == channels, "uneven groups")
        assert isinstance(count, int)
        return count

    def verify_(self) -> None:
        x, w, y = map(spec_of, (self.source, self.filter, self.result))
        counts = {len(sizes.data) + 2 for sizes in (self.strides, self.padding, self.dilations)}
        fits = counts == {x.rank} == {w.rank} == {y.rank} and 3 <= x.rank <= 5
        require(fits, "expected 1 to 3 spatial axes, with a stride, padding and dilation for each")
        integers(self.padding)
        require(min(*integers(self.strides), *integers(self.dilations)) > 0, "steps are positive")
        is_grouped = self.groups and w.shape[0] % self.groups == 0
        require(is_grouped and y.shape[:2] == (x.shape[0], w.shape[0]), f"{x} and {w} give no {y}")
        is_wider = y.dtype is DType.float32 and x.dtype in MATRIX_DTYPES
        is_wider |= (x.dtype, y.dtype) == (DType.int8, DType.int32)
        require(x.dtype is w.dtype and (y.dtype is x.dtype or is_wider), "unsupported dtypes")
