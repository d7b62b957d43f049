"""Runs a build's passes again, for the IR after each, what changed and the patterns that fired."""

import gzip
import re
from base64 import b64encode
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from io import StringIO
from itertools import pairwise
from time import perf_counter
from typing import TypeAlias

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from transroad.dialects import flat
from transroad.dialects.text import CachingPrinter, context
from transroad.support.utils.collector import collector_paused
from transroad.transforms.driver import Rewrite, tracing_patterns
from transroad.transforms.history import history_of
from transroad.transforms.registry import show_pass

_NUMBERS = re.compile(r"(?<=%)(?:\d+|([\w$.-]+?)_\d+)\b")
"""Those in values' names, which shift whenever an op comes or goes."""

Lines: TypeAlias = dict[tuple[Operation | None, int, str], str]
"""Printed IR. A line's key is its op, its place among that op's lines, and its unnumbered text."""


@dataclass(frozen=True)
class PassRow:
    name: str
    added: int = 0
    removed: int = 0
    seconds: float = 0
    patterns: Mapping[str, int] | None = None
    diff: str | None = None
    """Each line after a `+`, `-` or space, gzipped and in base 64. None if nothing changed."""


@collector_paused()
def pass_rows(built: ModuleOp) -> list[PassRow]:
    rows: list[PassRow] = []
    module, state, lines, ctx = ModuleOp([]), None, Lines(), context()
    for run in history_of(built):
        if run.before != state:
            module, state = flat.rebuilt(run.before), run.before
            lines = _lines(module)
            name = "(changed by the Session or the engine)" if rows else "(the input)"
            rows.append(PassRow(name, diff=_packed([f" {line}" for line in lines.values()])))
        for each in run.passes:
            rewrites, start = list[Rewrite](), perf_counter()
            with tracing_patterns(rewrites.append):
                each.apply(ctx, module)
            seconds, diff = perf_counter() - start, []
            if state != (state := flat.flattened(module)):
                diff = [*_diff(lines, lines := _lines(module))]
            marks, fired = Counter(line[0] for line in diff), Counter(x.pattern for x in rewrites)
            packed = _packed(diff) if diff else None
            rows.append(PassRow(show_pass(each), marks["+"], marks["-"], seconds, fired, packed))
    return rows


class _MarkingPrinter(CachingPrinter):
    """Notes from where on the text belongs to which op."""

    def __init__(self) -> None:
        self.text, self.marks = StringIO(), list[tuple[int, Operation | None]]()
        super().__init__(self.text)

    def print_op(self, op: Operation) -> None:
        self.marks.append((self.text.tell(), op))
        super().print_op(op)
        self.marks.append((self.text.tell(), op.parent_op()))


def _lines(module: ModuleOp) -> Lines:
    printer = _MarkingPrinter()
    printer.print_op(module)
    text, lines, counts = printer.text.getvalue(), Lines(), Counter[Operation | None]()
    for (start, op), (end, _) in pairwise(printer.marks):
        for line in text[text.rfind("\n", 0, start) + 1 : end].split("\n")[text[start] == "\n" :]:
            if line.strip():
                counts[op] += 1
                lines[op, counts[op], _NUMBERS.sub(r"\1", line).strip()] = line
    return lines


def _diff(old: Lines, new: Lines) -> Iterator[str]:
    """Passes work in place, so an op that stays is the same object. To move is no change."""
    removed_after: dict[object, list[str]] = {}
    kept = None
    for key, line in old.items():
        if key in new:
            kept = key
        else:
            removed_after.setdefault(kept, []).append(f"-{line}")
    yield from removed_after.get(None, ())
    for key, line in new.items():
        yield f"{' ' if key in old else '+'}{line}"
        yield from removed_after.get(key, ())


def _packed(lines: Sequence[str]) -> str:
    data = "\n".join(lines).encode(errors="backslashreplace")
    return b64encode(gzip.compress(data, compresslevel=4, mtime=0)).decode()
