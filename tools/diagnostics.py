"""Holds errors against a file's `expected-error` comments, which are written as in MLIR."""

import re
from dataclasses import dataclass

from transroad.support.errors import Error

_WORD = re.compile(r"//.*?\bexpect(ed)?[-_]\w+")
_COMMENT = re.compile(
    r"expected-error(?P<is_regex>-re)? *(?:@(?P<place>[+-]\d+|above|below|unknown))?"
    r" *\{\{(?P<text>.*)\}\}\s*$"
)
_LINE = re.compile(r":(\d+):\d+$")


@dataclass(frozen=True)
class Expectation:
    where: str
    """Of the comment."""
    line: int | None
    """Of the error."""
    text: str
    pattern: re.Pattern[str]

    def is_met_by(self, error: Error) -> bool:
        """A parse error quotes its line, which may hold the comment itself, so that is left out."""
        place = _LINE.search(error.where or "")
        said = "; ".join(filter(None, (error.message.partition("\n")[0], error.hint)))
        return self.line == (place and int(place[1])) and bool(self.pattern.search(said))


def expectations_in(text: str, name: str, first_line: int) -> list[Expectation]:
    lines = dict(enumerate(text.splitlines(), first_line + 1))
    comments = [number for number, line in lines.items() if _WORD.search(line)]
    others = [number for number in lines if number not in comments]
    found = []
    for number in comments:
        where = f"{name}:{number}"
        if not (comment := _COMMENT.search(lines[number])):
            hint = "write // expected-error @+1 {{part of the message}}; there are only errors"
            raise Error("cannot read this expectation", where=where, hint=hint)
        places = {
            "above": max((x for x in others if x < number), default=number),
            "below": min((x for x in others if x > number), default=number),
            "unknown": None,
        }
        place = comment["place"] or "0"
        line = places[place] if place in places else number + int(place)
        pattern = _pattern(comment["text"], bool(comment["is_regex"]), where)
        found.append(Expectation(where, line, comment["text"], pattern))
    return found


def mismatches(expected: list[Expectation], error: Error | None) -> list[str]:
    """A run stops at its first error, so it meets only expectations of that one."""
    unmet = [x for x in expected if error is None or not x.is_met_by(error)]
    problems = [f"{x.where}: the expected error did not come: {x.text}" for x in unmet]
    if error is not None and len(unmet) == len(expected):
        problems.insert(0, f"an error was not expected: {error}")
    elif error is not None and unmet:
        problems.append("  hint: a run stops at its first error; use --split-input-file")
    return problems


def _pattern(text: str, is_regex: bool, where: str) -> re.Pattern[str]:
    parts = re.split(r"\{\{(.*?)\}\}", text) if is_regex else [text]
    try:
        return re.compile(
            "".join(f"(?:{x})" if i % 2 else re.escape(x) for i, x in enumerate(parts))
        )
    except re.error as error:
        raise Error(f"cannot read this regular expression: {error}", where=where) from None
