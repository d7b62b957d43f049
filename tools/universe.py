"""Our dialects, passes and Triton source for `xdsl-opt`, which imports this on every start."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from xdsl.universe import Universe

from transroad.dialects.text import DIALECTS
from transroad.tools.targets import TritonSource
from transroad.transforms.pipeline import PASSES
from transroad.transforms.simplification.canonicalize import Canonicalize

T = TypeVar("T")


@dataclass(frozen=True)
class GeCanonicalize(Canonicalize):
    """Our `canonicalize`, whose name is taken there."""

    name = "ge-canonicalize"


def factory(thing: T) -> Callable[[], T]:
    return lambda: thing


UNIVERSE = Universe(
    all_dialects={dialect.name: factory(dialect) for dialect in DIALECTS},
    all_passes={x.name: factory(x) for x in (*PASSES, GeCanonicalize) if x is not Canonicalize},
    all_targets={TritonSource.name: factory(TritonSource)},
)
