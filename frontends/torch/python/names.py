"""How a piece of code uses the names of attributes, globals and variables, read off its bytecode.

A name stands for every attribute that has it, so this errs towards too many reads.
"""

import dis
import re
from dataclasses import dataclass, field
from types import CodeType

_NAMED = {"ATTR": "a", "METHOD": "a", "GLOBAL": "v", "NAME": "v", "DEREF": "v", "FAST": "v"}
_LETTERS = {"BINARY_SUBSCR": "[", "STORE_SUBSCR": "=", "LOAD_CONST": "c", "LOAD_SMALL_INT": "c"}
_METHODS = {"append": "+", "extend": "+", "update": "u", "__setitem__": "u", "clear": "u"}
_NOISE = ("EXTENDED_ARG", "PUSH_NULL", "PRECALL")
"""A letter stands for each instruction but these, so that patterns can find the uses."""

_APPENDS = re.compile(r"([vc]a*\[)*\+")
_SETS_AN_ITEM = re.compile(r"([vc]a*\[)*([vc]a*=|u)")
_NAMES_A_CONSTANT = re.compile(r"va*c(\(|[vc]a*\()")


@dataclass
class Uses:
    lines: dict[str, str] = field(default_factory=dict)
    """Each name that it mentions, and where."""
    reads: set[str] = field(default_factory=set)
    """Those whose values may matter. It only assigns or appends to the others."""
    live_in: set[str] = field(default_factory=set)
    """The reads that may find what an earlier call has left."""
    is_dynamic: bool = False
    """Whether it computes the names of attributes."""

    def update(self, other: "Uses") -> None:
        self.lines = other.lines | self.lines
        self.reads |= other.reads
        self.live_in |= other.live_in


def uses_of(code: CodeType) -> tuple[Uses, Uses]:
    """Of attributes, and of variables: globals, cells and locals."""
    attributes, variables, stored = Uses(), Uses(), set()
    steps = _steps(code)
    letters = "".join(letter for letter, _, _ in steps)
    for position, (letter, name, line) in enumerate(steps):
        if not isinstance(name, str):
            continue
        uses, after = attributes if letter in "aAc+u" else variables, position + 1
        uses.lines.setdefault(name, f"{code.co_filename}:{line}")
        if letter in "AV":
            stored.add((letter.lower(), name))
        elif not _APPENDS.match(letters, after):
            uses.reads.add(name)
            if (letter, name) not in stored and not _SETS_AN_ITEM.match(letters, after):
                uses.live_in.add(name)
        if name in ("getattr", "setattr", "hasattr", "vars", "__dict__"):
            attributes.is_dynamic |= not _NAMES_A_CONSTANT.match(letters, after)
    for inner in (x for x in code.co_consts if isinstance(x, CodeType)):
        for own, nested in zip((attributes, variables), uses_of(inner), strict=True):
            own.update(nested)  # such as a branch of `torch.cond`, which Dynamo runs unobserved
    return attributes, variables


def _steps(code: CodeType) -> list[tuple[str, object, int | None]]:
    """Loads are `a` for an attribute and `v` for a variable, and stores are their capitals."""
    steps: list[tuple[str, object, int | None]] = []
    for x in dis.get_instructions(code):
        line = x.positions.lineno if x.positions else None
        # Some instructions do two things, as LOAD_FAST_LOAD_FAST does.
        accesses = re.findall(rf"(LOAD|STORE|DELETE)_(?:SUPER_)?({'|'.join(_NAMED)})", x.opname)
        for (verb, kind), name in zip(accesses, _as_tuple(x.argval), strict=False):
            letter = _NAMED[kind] if verb == "LOAD" else _NAMED[kind].upper()
            steps.append((_METHODS.get(str(name), "a") if letter == "a" else letter, name, line))
        if not accesses and x.opname not in _NOISE:
            letter = "(" if x.opname == "CALL" else "[" if x.argrepr == "[]" else "."
            letter = _LETTERS.get(x.opname, letter)
            steps.append((letter, x.argval if letter == "c" else None, line))
    return steps


def _as_tuple(value: object) -> tuple[object, ...]:
    return value if isinstance(value, tuple) else (value,)
