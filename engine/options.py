"""The options, which are the same everywhere."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from transroad.engine.dump import Dump, Dumper
from transroad.engine.precision import PrecisionOption
from transroad.support.encoding import PRECISIONS
from transroad.support.errors import Error, unknown
from transroad.transforms.registry import parse_passes


@dataclass(frozen=True)
class Options:
    engine: str | type | None = None
    """A name, or a subclass of `Engine`. By default, `triton` on a GPU and `native` on a CPU."""
    engine_options: Mapping[str, Any] | None = None
    """Keywords for the engine's constructor."""
    passes: str = ""
    """A pipeline to run on each graph before ours, written as for `transroad-opt -p`."""
    strict: bool = False
    """Whether an operator that has no lowering is an error."""
    variable_fusion: bool = True
    """Whether a Session may store variables in other layouts, and derive some from others."""
    streams: int | None = None
    """The most to use. By default, as many as suit the target."""
    dump: Dump | str | os.PathLike[str] | None = None
    """A folder stands for a dump of everything."""
    precision: PrecisionOption = None
    """How matmuls, convolutions and lookups see their weights: "bf16", "int8", "int4" or "fp8".

    Or a mapping from patterns of variables' names to those, or to None.
    """
    keep_master: bool = True
    """Whether a quantized variable also keeps the floats that were written."""
    winograd: bool = False
    """Whether a CPU may compute 3 x 3 convolutions by Winograd's method, which rounds more."""
    tune: bool = False
    """Whether to choose tiles by measuring."""
    cuda_graphs: bool = True
    """Whether a GPU gets a run of kernels as one CUDA graph, or one by one."""
    vendor_matmuls: bool = True
    """Whether a GPU may give large plain products to the vendor's library."""

    @staticmethod
    def of(given: Mapping[str, Any]) -> "Options":
        known = [field.name for field in fields(Options)]
        for name in given:
            if name not in known:
                error = unknown("option", name, known)
                if given.get("engine") is None:
                    raise error
                raise Error(
                    error.message, hint=f"{error.hint}; an engine's own go in engine_options"
                )
        return Options(**given)

    def __post_init__(self) -> None:
        is_engine = isinstance(self.engine, str | type | None)
        self._expect("engine", is_engine, "an engine's name, or a subclass of Engine")
        is_mapping = isinstance(self.engine_options, Mapping | None)
        self._expect("engine_options", is_mapping, "a dict of keywords")
        self._expect("passes", isinstance(self.passes, str), 'a pipeline such as "my-pass,cse"')
        parse_passes(self.passes)
        for name in (field.name for field in fields(self) if field.type is bool):
            self._expect(name, isinstance(getattr(self, name), bool), "True or False")
        self._check_precision()
        is_count = type(self.streams) is int and self.streams >= 1
        self._expect("streams", is_count or self.streams is None, "a number from 1 up")
        is_dump = isinstance(self.dump, Dump | str | os.PathLike | None)
        self._expect("dump", is_dump, "a transroad.Dump or the path of a folder")

    def _check_precision(self) -> None:
        known = (None, "bf16", *PRECISIONS)
        if isinstance(given := self.precision, Mapping):
            is_valid = all(isinstance(x, str) and value in known for x, value in given.items())
            object.__setattr__(self, "precision", dict(given))  # the caller may change theirs
        else:
            is_valid = given in known
        choices = ", ".join(f'"{name}"' for name in known[1:])
        self._expect("precision", is_valid, f"None, {choices} or a mapping from patterns to those")

    @property
    def needs_variables(self) -> bool:
        """Whether `precision` asks for what only a Session can keep."""
        return self.precision not in (None, "bf16")

    def dumper(self, graph: str) -> Dumper | None:
        if self.dump is None:
            return None
        return Dumper(self.dump if isinstance(self.dump, Dump) else Dump(self.dump), graph)

    def _expect(self, name: str, is_valid: bool, expected: str) -> None:
        if not is_valid:
            raise Error(f"the option {name} must be {expected}, not {getattr(self, name)!r}")
