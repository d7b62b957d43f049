"""Element types, named as PyTorch names them."""

from enum import Enum

from transroad.support.errors import unknown


class DType(Enum):
    """An element type: its kind, its width, and for floats the bits of its significand."""

    bool = ("bool", 1, 1)
    uint8 = ("unsigned", 8, 8)
    int8 = ("signed", 8, 7)
    int16 = ("signed", 16, 15)
    int32 = ("signed", 32, 31)
    int64 = ("signed", 64, 63)
    float16 = ("float", 16, 11)
    bfloat16 = ("float", 16, 8)
    float32 = ("float", 32, 24)
    float64 = ("float", 64, 53)

    def __init__(self, kind: str, bits: int, digits: int):
        self.bits = bits
        self.digits = digits
        self.itemsize = max(bits // 8, 1)
        self.is_float = kind == "float"
        self.is_signed = kind in ("signed", "float")

    @property
    def arithmetic(self) -> "DType":
        """The type in which arithmetic on this one is carried out."""
        if self.is_float:
            return DType.float32 if self.bits == 16 else self
        return self if self.is_signed else DType.int32

    @property
    def limits(self) -> tuple[float, float]:
        """The least and the greatest value."""
        if self.is_float:
            return float("-inf"), float("inf")
        least = -(1 << self.digits) if self.is_signed else 0
        return least, (1 << self.digits) - 1

    def __str__(self) -> str:
        return self.name


def as_dtype(dtype: object) -> DType:
    """From a `DType`, PyTorch's dtype, or its name."""
    name = str(dtype).removeprefix("torch.")
    if name not in DType.__members__:
        raise unknown("dtype", name, DType.__members__)
    return DType[name]


def holds_exactly(wide: DType, narrow: DType) -> bool:
    """Whether a cast from `narrow` to `wide` keeps every value."""
    if narrow.is_float:
        return wide is narrow or (wide.is_float and wide.bits > narrow.bits)
    return wide.digits >= narrow.digits and (wide.is_signed or not narrow.is_signed)


def convert(value: float, dtype: DType) -> float:
    """A Python number as `dtype` sees it: integers wrap, and floats are left to the back end."""
    if dtype.is_float:
        return float(value)
    if dtype is DType.bool:
        return int(bool(value))
    least = int(dtype.limits[0])
    return (int(value) - least) % (1 << dtype.bits) + least
