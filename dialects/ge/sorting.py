"""Sorting."""

from xdsl.dialects.builtin import TensorType, UnitAttr
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, result_def, traits_def
from xdsl.traits import Pure

from transroad.dialects.attributes import spec_of
from transroad.dialects.syntax import TypedOp, require
from transroad.dialects.traits import FixedLayouts
from transroad.support.dtypes import DType
from transroad.support.index import is_nonnegative


@irdl_op_definition
class ArgsortOp(TypedOp):
    """The positions that put each row in order, or just the first of them.

    Equal elements keep their order, and NaN is the greatest.
    """

    name = "ge.argsort"
    source = operand_def(TensorType)
    descending = opt_prop_def(UnitAttr)
    result = result_def(TensorType)
    traits = traits_def(Pure(), FixedLayouts())

    def verify_(self) -> None:
        old, new = spec_of(self.source), spec_of(self.result)
        fits = old.rank == new.rank > 0 and old.shape[:-1] == new.shape[:-1]
        fits = fits and not is_nonnegative(new.shape[-1] - old.shape[-1] - 1)
        require(fits and new.dtype is DType.int64, f"{new} are not positions in the rows of {old}")
        require(not (old.is_tiled or new.is_tiled), "it takes no tiled tensor")
