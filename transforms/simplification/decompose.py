"""Replaces plugins' ops by what they are made of."""

from collections.abc import Callable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from transroad.dialects import ge
from transroad.dialects.ge.builder import Builder, Value
from transroad.transforms.driver import apply_patterns


@dataclass(frozen=True)
class Decompose(ModulePass):
    """Replaces each `CompositeOp`, which a plugin defines, by what its `decompose` builds."""

    name = "decompose"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        while kinds := {type(x): None for x in op.walk() if isinstance(x, ge.CompositeOp)}:
            apply_patterns(op, [*map(_pattern_for, kinds)])


def _pattern_for(kind: type[ge.CompositeOp]) -> Callable[[ge.CompositeOp, Builder], list[Value]]:
    """It has the method's name, for traces and errors."""

    def pattern(op: ge.CompositeOp, build: Builder) -> list[Value]:
        return [op.decompose(build)]

    pattern.__name__, pattern.__module__ = f"{kind.__name__}.decompose", kind.__module__
    pattern.__annotations__ = {"op": kind}
    return pattern
