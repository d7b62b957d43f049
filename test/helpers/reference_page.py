"""Writes docs/reference.md from the docstrings of the ops, the attributes and the passes."""

import ast
import inspect
import sys
import textwrap
from dataclasses import fields
from itertools import pairwise
from pathlib import Path

from xdsl.irdl import OptionalDef, VariadicDef

from transroad.dialects import ge
from transroad.dialects.ge.elementwise import ANY, FLOATS, INTEGERS
from transroad.dialects.syntax import READS, CompactOp, TypedOp
from transroad.dialects.text import DIALECTS
from transroad.transforms.pipeline import PASSES

PAGE = Path(__file__).parents[2] / "docs/reference.md"

HEAD = """\
# Ops and passes

`make reference-page` generates this page from docstrings. [The IR](ir.md) gives the types and the
syntax. Below, `[x]` is optional and `x...` is any number.

[ge](#ge) | [kernel](#kernel) | [task](#task) | [Passes](#passes)\
"""

PASSES_HEAD = """\
## Passes

They are in the order in which they run. Give one its options as in
`transroad-opt -p 'split-sums{pieces=4 shortest-part=64}'`. xDSL's `cse` and `dce` are there too.\
"""

DTYPES = {ANY: None, FLOATS: "floats", INTEGERS: "integers and bool"}
NO_MEANING = (CompactOp, TypedOp, ge.PureOp, ge.ViewOp, ge.BijectiveViewOp)
"""Bases whose docstrings are for those who define ops."""


def grouped(items, key):
    groups = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups.items()


def prose(thing):
    return inspect.cleandoc(thing.__doc__ or "")


def families(op):
    """The bases that say something of all their ops."""
    ours = (x for x in op.__mro__[1:] if x.__module__.startswith("transroad."))
    return [x for x in ours if x.__doc__ and x not in NO_MEANING]


def listed(ops):
    return ", ".join(f"`{op.name}`" for op in ops)


def entry(head, text):
    yield textwrap.fill(f"- {head}".strip(), 100, subsequent_indent="  ")
    yield textwrap.indent(text, "  ")


def form(op):
    def shown(name, definition):
        if isinstance(definition, OptionalDef):
            return f"`[{name}]`"
        return f"`{name}...`" if isinstance(definition, VariadicDef) else f"`{name}`"

    definition = op.get_irdl_definition()
    dtypes = getattr(op, "ACCEPTS", ANY)
    parts = {
        "Operands": [shown(*each) for each in definition.operands],
        "Properties": [shown(*each) for each in definition.properties.items() if each[0] != READS],
        "Dtypes": [DTYPES[dtypes]] if dtypes in DTYPES else sorted(map(str, dtypes)),
    }
    return " ".join(f"{title}: {', '.join(names)}." for title, names in parts.items() if any(names))


def op_entries(ops):
    """Ops of which there is the same to say share an entry."""
    shared = {base: [op for op in ops if issubclass(op, base)] for x in ops for base in families(x)}
    notes = {base: members for base, members in shared.items() if any(map(prose, members))}

    def description(op):
        texts = [prose(op), *(prose(base) for base in families(op) if base not in notes)]
        return form(op), "\n\n".join(filter(None, texts))

    for (operands, text), alike in grouped(ops, description):
        yield from entry(f"**{listed(alike)}**. {operands}", text)
    for base, members in notes.items():
        yield from entry(f"Each of {listed(members)}:", prose(base))


def dialect_section(dialect):
    yield f"## {dialect.name}"
    modules = dict(grouped(dialect.operations, lambda op: sys.modules[op.__module__]))
    is_package = len(modules) > 1
    if is_package:
        yield prose(sys.modules[next(iter(modules)).__package__])
    for module, ops in modules.items():
        if is_package:
            yield f"### {module.__name__.rpartition('.')[2].title()}"
        yield prose(module)
        yield from op_entries(ops)
    if attributes := list(dialect.attributes):
        yield f"### Types and attributes of {dialect.name}"
        for attribute in attributes:
            yield from entry(f"**`{attribute.name}`**", prose(attribute))


def option_rows(kind):
    """Python keeps no docstring of a field, so they are read from the source."""
    (definition,) = ast.parse(inspect.getsource(kind)).body
    texts = {
        field.target.id: " ".join(after.value.value.split())
        for field, after in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }
    for field in fields(kind):
        assert field.name in texts, f"give {kind.__name__}.{field.name} a docstring"
        default = "None" if field.default in (None, ()) else f"`{str(field.default).lower()}`"
        yield f"| `{field.name.replace('_', '-')}` | {default} | {texts[field.name]} |"


def pass_section(kind):
    path = kind.__module__.removeprefix("transroad.").replace(".", "/") + ".py"
    yield f"### {kind.name}"
    yield f"{prose(kind)}\n([Source](../{path}))"
    if rows := list(option_rows(kind)):
        yield "\n".join(["| Option | Default | |", "|---|---|---|", *rows])


def page():
    dialects = [part for dialect in DIALECTS for part in dialect_section(dialect)]
    passes = [part for kind in PASSES for part in pass_section(kind)]
    return "\n\n".join(filter(None, [HEAD, *dialects, PASSES_HEAD, *passes])) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
