"""Keeps which passes a module has been through, so that a report can run them again."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from transroad.dialects import flat
from transroad.dialects.xdsl_patches import notes_on


@dataclass(frozen=True)
class PassRun:
    before: flat.FlatBlock
    passes: Sequence[ModulePass]


def record(module: ModuleOp, passes: Sequence[ModulePass]) -> None:
    """Call it before they run."""
    history_of(module).append(PassRun(flat.flattened(module), passes))


def history_of(module: ModuleOp) -> list[PassRun]:
    runs: list[PassRun] = notes_on(module).setdefault("history", [])
    return runs
