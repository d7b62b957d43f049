"""How a piece of code uses the names of attributes, globals and variables, read off its bytecode.

A name stands for every attribute that has it, so this errs towards too many reads.
"""

import dis
import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

# A letter stands for each instruction, so that patterns can find the uses. Loads are `a` for an
# attribute and `v` for a variable, and stores are their capitals.
_NAMED = {"ATTR": "a", "METHOD": "a", "GLOBAL": "v", "NAME": "v", "DEREF": "v", "FAST": "v"}
_METHODS = {
    "append": "+",
    "extend": "+",
    "update": "u",
    "__setitem__": "u",
    "clear": "u",
    "get": "g",
}
_LETTERS = {"LOAD_CONST": "c", "LOAD_SMALL_INT": "c", "CALL": "(", "IMPORT_NAME": "i"}
_LETTERS |= {"BINARY_SUBSCR": "[", "STORE_SUBSCR": "=", "IMPORT_FROM": "a"}
_NOISE = ("EXTENDED_ARG", "PUSH_NULL", "PRECALL")

_APPENDS = re.compile(r"([vc]a*\[)*\+")
_SETS_AN_ITEM = re.compile(r"([vc]a*\[)*([vc]a*=|u)")
_TAKES_A_KEY = re.compile(r"c[\[=]|gc(\(|[vc]a*\()")
_COMPUTES_A_NAME = re.compile(r"(va*)(?!a|c\(|c[vc]a*\()")


@dataclass
class Uses:
    lines: dict[str, str] = field(default_factory=dict)
    """Each name that it mentions, and where."""
    reads: set[str] = field(default_factory=set)
    """Those whose values may matter. It only assigns or appends to the others."""
    live_in: set[str] = field(default_factory=set)
    """The reads that may find what an earlier call has left."""
    wholes: set[str] = field(default_factory=set)
    """The reads that do more than call a method of that name, or look up one of the `keys`."""
    keys: dict[str, frozenset[Hashable]] = field(default_factory=dict)

    @staticmethod
    def reading(*names: str) -> "Uses":
        return Uses(dict.fromkeys(names, ""), {*names}, {*names}, {*names})

    def update(self, other: "Uses") -> None:
        self.lines |= {x: line for x, line in other.lines.items() if not self.lines.get(x)}
        self.reads |= other.reads
        self.live_in |= other.live_in
        self.wholes |= other.wholes
        self.keys |= {x: keys | self.keys.get(x, keys) for x, keys in other.keys.items()}


@dataclass
class Summary:
    attributes: Uses = field(default_factory=Uses)
    variables: Uses = field(default_factory=Uses)
    """Globals, cells and locals."""
    opened: set[str] = field(default_factory=set)
    """The names of the objects whose attributes it reaches by names that it computes."""
    assigned_to: set[str] = field(default_factory=set)
    """The variables on which it sets an attribute."""
    imports: set[str] = field(default_factory=set)


class _Step(NamedTuple):
    letter: str
    value: Any
    line: int | None
    is_method: bool = False


def summary_of(code: CodeType) -> Summary:
    """Nested code counts too, since Dynamo runs the branches of `torch.cond` unobserved."""
    summary = Summary()
    stored = set()
    steps = [*_steps(code)]
    letters = "".join(step.letter for step in steps)
    for after, (letter, name, line, is_method) in enumerate(steps, start=1):
        if letter == "i":
            summary.imports |= {name, name.partition(".")[0]}
        if letter == "i" or not isinstance(name, str):
            continue
        uses = summary.variables if letter in "vV" else summary.attributes
        uses.lines.setdefault(name, f"{code.co_filename}:{line}")
        if letter in "AV":
            stored.add((letter.lower(), name))
        elif not _APPENDS.match(letters, after):
            uses.reads.add(name)
            if (letter, name) not in stored and not _SETS_AN_ITEM.match(letters, after):
                uses.live_in.add(name)
            if _TAKES_A_KEY.match(letters, after):
                key = steps[letters.index("c", after)].value
                uses.keys[name] = uses.keys.get(name, frozenset()) | {key}
            elif not is_method:
                uses.wholes.add(name)
        if letter == "v" and (
            letters[after : after + 1] == "A" or steps[after - 2].value == "setattr"
        ):
            summary.assigned_to.add(name)
        if name == "__dict__":
            summary.opened.add(steps[after - 2].value)
        elif name in ("getattr", "setattr", "hasattr", "vars"):
            found = _COMPUTES_A_NAME.match(letters, after)
            summary.opened.update([steps[found.end() - 1].value] if found else [])
    for nested in (summary_of(x) for x in code.co_consts if isinstance(x, CodeType)):
        summary.attributes.update(nested.attributes)
        summary.variables.update(nested.variables)
    return summary


def _steps(code: CodeType) -> Iterator[_Step]:
    for x in dis.get_instructions(code):
        line = x.positions.lineno if x.positions else None
        # Some instructions do two things, as LOAD_FAST_LOAD_FAST does.
        accesses = re.findall(rf"(LOAD|STORE|DELETE)_(?:SUPER_)?({'|'.join(_NAMED)})", x.opname)
        names = x.argval if isinstance(x.argval, tuple) else (x.argval,)
        for (verb, kind), name in zip(accesses, names, strict=False):
            letter = _NAMED[kind] if verb == "LOAD" else _NAMED[kind].upper()
            is_method = kind == "METHOD" or "NULL|self" in x.argrepr
            yield _Step(_METHODS.get(name, "a") if letter == "a" else letter, name, line, is_method)
        if not accesses and x.opname not in _NOISE:
            letter = _LETTERS.get(x.opname, "[" if x.argrepr == "[]" else ".")
            yield _Step(letter, x.argval if letter in "cia" else None, line)
