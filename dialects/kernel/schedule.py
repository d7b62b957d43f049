"""What all schedules have in common. A schedule says how a back end is to run a kernel."""

from abc import ABC
from collections.abc import Mapping
from dataclasses import dataclass
from enum import auto
from typing import ClassVar

from xdsl.utils.str_enum import StrEnum

from transroad.dialects.kernel.access import Accesses


class KernelKind(StrEnum):
    pointwise = auto()
    reduction = auto()
    contraction = auto()
    attention = auto()
    attention_gradient = auto()


@dataclass(frozen=True)
class Schedule(ABC):
    NAME: ClassVar[str]
    KIND: ClassVar[KernelKind]
    IS_GENERAL: ClassVar[bool] = True
    """Whether it takes every shape."""

    @property
    def is_general(self) -> bool:
        return self.IS_GENERAL

    def takes(self, extents: Mapping[str, int]) -> bool:
        """A launch uses the first of its kernel's schedules that takes its shape."""
        return True

    def verify(self, accesses: Accesses) -> None:  # noqa: B027
        """Raises a `VerifyException` if the generated code would be wrong for this body."""
