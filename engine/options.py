"""The options, which are the same everywhere."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from transroad.support.errors import Error, unknown


@dataclass(frozen=True)
class Options:
    engine: str | None = None
    """By default, `triton` on a GPU and `native` on a CPU."""
    strict: bool = False
    """Whether an operator that has no lowering is an error."""
    variable_fusion: bool = True
    """Whether a Session may store variables in other layouts, and derive some from others."""

    @staticmethod
    def of(given: Mapping[str, Any]) -> "Options":
        known = [field.name for field in fields(Options)]
        for name in given:
            if name not in known:
                raise unknown("option", name, known)
        return Options(**given)

    def __post_init__(self) -> None:
        self._expect("engine", isinstance(self.engine, str | None), "an engine's name")
        self._expect("strict", isinstance(self.strict, bool), "True or False")
        self._expect("variable_fusion", isinstance(self.variable_fusion, bool), "True or False")

    def _expect(self, name: str, is_valid: bool, expected: str) -> None:
        if not is_valid:
            raise Error(f"the option {name} must be {expected}, not {getattr(self, name)!r}")
