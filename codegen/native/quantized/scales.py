"""The scales and zero points of one panel, as float32 in scratch memory."""

from collections.abc import Mapping

from xdsl.dialects import arith
from xdsl.dialects.builtin import FloatAttr

from transroad.codegen.native.algorithms.packing import Span
from transroad.codegen.native.algorithms.point import Point
from transroad.codegen.native.quantized.base import Scratch
from transroad.dialects import kernel
from transroad.dialects.kernel.access import LANE
from transroad.support.index import Size


class PanelScales:
    def __init__(self, decode: kernel.DecodeCodeOp, groups: Size, kc: int, nr: int):
        self.groups, self.kc, self.nr = groups, kc, nr
        self.zero_point = _small_integer(decode)
        """The one for all codes, or None if each group has its own."""
        self._values = {"scales": decode.scale}
        if self.zero_point is None:
            self._values["zero_points"] = decode.zero_point

    def scratch(self) -> Mapping[str, tuple[Size, Size]]:
        return dict.fromkeys(self._values, (self.groups, self.nr))

    def load(self, point: Point, columns: Span, scratch: Scratch) -> None:
        """It also prefetches the next panel's."""
        code = point.code
        for group in code.loop(self.groups):
            line = point.at(k=group * self.kc)
            # What a narrow panel leaves unwritten might be subnormal, and slow to multiply.
            for vector in code.loop(0 if columns.count == self.nr else self.nr // code.lanes):
                for name in self._values:
                    scratch[name].put(group, vector * code.lanes, code.floats(0.0))
            for column, mask in code.vectors(columns.count):
                for name, value in self._values.items():
                    here = line.at(mask, n=columns.start + column + LANE)
                    scratch[name].put(group, column, here.floats(value))
                    line.at(n=columns.start + self.nr + column).prefetch(value)


def _small_integer(decode: kernel.DecodeCodeOp) -> int | None:
    constant = decode.zero_point.owner
    if isinstance(constant, arith.ConstantOp) and isinstance(constant.value, FloatAttr):
        number = float(constant.value.value.data)
        return int(number) if number.is_integer() and abs(number) < 256 else None
    return None
