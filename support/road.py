"""Roads: the steps that lead from a variable's declared form to its stored one.

Steps only move bits, so a road can be walked back without loss.
"""

from dataclasses import dataclass, replace
from typing import Literal

from transroad.support.formats import describe
from transroad.support.layout import Strides, TensorSpec


@dataclass(frozen=True)
class RoadStep:
    op: Literal["transdata", "transpose", "reshape"]
    result: TensorSpec
    order: tuple[int, ...] = ()
    """Of a transpose's axes."""

    def follows(self, old: TensorSpec) -> bool:
        """Whether this step can be taken from `old`."""
        new, order = self.result, self.order or tuple(range(old.rank))
        if new.dtype is not old.dtype or isinstance(new.layout, Strides):
            return False
        if self.op == "reshape":
            return new.numel == old.numel
        is_order = sorted(order) == list(range(old.rank))
        return is_order and new.shape == tuple(old.shape[axis] for axis in order)

    def __repr__(self) -> str:
        if self.op == "transdata":
            return f"transdata({describe(self.result)})"
        return f"{self.op}({', '.join(map(str, self.order or self.result.shape))})"


Road = tuple[RoadStep, ...]


def stored_form(declared: TensorSpec, road: Road) -> TensorSpec:
    return road[-1].result if road else declared


def shortest(declared: TensorSpec, road: Road) -> Road:
    """A road to the same bytes that has one transdata, at its end, and no transpose before that."""
    moves = [replace(x, result=x.result.laid_out(None)) for x in road if x.op != "transdata"]
    tiling = stored_form(declared, road).tiling
    while moves and moves[-1].op == "transpose":
        tiling = tiling.renumbered(moves.pop().order)
    plain = stored_form(declared, tuple(moves))
    stored = plain.laid_out(tiling)
    if stored != plain:
        return (*moves, RoadStep("transdata", stored))
    return tuple(moves) if any(move.op == "transpose" for move in moves) else ()
