"""What an op is and how it is written, for hints and for the reference."""

import re
from importlib.resources import files

from xdsl.ir import Operation
from xdsl.irdl import OptionalDef, VariadicDef

from transroad.dialects.syntax import READS, CompactOp, RegionOp, TypedOp, property_form


def summary(kind: type[Operation]) -> str:
    """The first paragraph of its docstring, or of a base's."""
    texts = (
        x.__doc__
        for x in kind.__mro__
        if not x.__module__.startswith(("xdsl.", "builtins", "abc", "typing"))
    )
    if first := " ".join(next(filter(None, texts), "").split("\n\n")[0].split()):
        return f"{kind.name}: {first}"
    return f"see MLIR's manual for {kind.name}"


def usage(kind: type[Operation]) -> str:
    """Its summary, syntax and example, on a line each."""
    forms = ("syntax", syntax_of(kind)), ("example", " ".join(example_of(kind).split()))
    return "\n    ".join([summary(kind), *(f"{title}: {text}" for title, text in forms if text)])


def syntax_of(kind: type[Operation]) -> str:
    """`(x)?` is optional, and `...` repeats. It is empty for an op in another package's syntax."""
    if form := getattr(kind, "SYNTAX", None):
        return f"{kind.name} {form}"
    if not issubclass(kind, CompactOp):
        return ""
    definition = kind.get_irdl_definition()
    results = ", ".join(_value_form(*each) for each in definition.results)
    words = [f"{results} = {kind.name}" if results else kind.name]
    if kind.SUBJECT:
        words.append(property_form(definition.properties[kind.SUBJECT]))
    if READS in definition.properties:
        words.append("%read, ... -> %written, ...")
    else:
        words.append(", ".join(_value_form(*each) for each in definition.operands))
    for name, field in definition.properties.items():
        if name not in (kind.SUBJECT, READS):
            form = f"{name} {property_form(field)}".strip()
            words.append(f"({form})?" if isinstance(field, OptionalDef) else form)
    words.append(_types_form(kind))
    if issubclass(kind, RegionOp):
        words += [f"{keyword} {{ ... }}".strip() for keyword in kind.KEYWORDS]
    return " ".join(filter(None, words)).replace(", (%", " (, %")


def example_of(kind: type[Operation]) -> str:
    """From examples.txt, which has a paragraph for each of our ops."""
    text = files(__package__).joinpath("examples.txt").read_text(encoding="utf-8")
    start = re.compile(rf"(%[^=]*= )?{re.escape(kind.name)}(\s|$)")
    return next(filter(start.match, text.strip().split("\n\n")), "")


def _value_form(name: str, definition: object) -> str:
    if isinstance(definition, OptionalDef):
        return f"(%{name})?"
    return f"%{name}, ..." if isinstance(definition, VariadicDef) else f"%{name}"


def _types_form(kind: type[CompactOp]) -> str:
    definition = kind.get_irdl_definition()
    if not issubclass(kind, TypedOp):
        return ": type" if definition.results else ""
    if not definition.operands:
        return ": type"
    is_unary = len(definition.operands) == 1 and "..." not in _value_form(*definition.operands[0])
    return ": type (to type)?" if is_unary else ": (type, ...) -> type"
