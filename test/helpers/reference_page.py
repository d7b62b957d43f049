"""Writes docs/reference.md from the docstrings of the ops, attributes, schedules and passes."""

import ast
import inspect
import sys
import textwrap
from dataclasses import MISSING, fields
from enum import EnumType
from itertools import pairwise
from pathlib import Path

from transroad.dialects import ge, task
from transroad.dialects.ge.elementwise import ANY, FLOATS, INTEGERS
from transroad.dialects.kernel.code_schedules import CODE_SCHEDULES
from transroad.dialects.kernel.cpu_schedules import CPU_SCHEDULES
from transroad.dialects.kernel.gpu_schedules import GPU_SCHEDULES
from transroad.dialects.summaries import example_of, syntax_of
from transroad.dialects.syntax import CompactOp, RegionOp, TypedOp
from transroad.dialects.text import DIALECTS
from transroad.transforms.pipeline import PASSES

PAGE = Path(__file__).parents[2] / "docs/reference.md"

HEAD = """\
# Ops and passes

`make reference-page` generates this page from docstrings. [The IR](ir.md) gives the types and the
syntax, and [the glossary](glossary.md) the words. Each op has its syntax and then an example.
In the syntax, `(x)?` is optional and `...` repeats, and one type may stand for all if they are
equal. A `size` is an index expression, such as `2*n + d0 floordiv 4`.

[ge](#ge) | [kernel](#kernel) | [Schedules](#schedules) | [task](#task) | [Passes](#passes)\
"""

SCHEDULES_HEAD = """\
## Schedules

A schedule is a `kernel.func`'s algorithm and tiles, written as in `gemv<lanes = 16, unroll = 8>`.
A field without a value is a flag, and `[x]` is optional. A launch uses the first of its kernel's
schedules that takes its shape. Each is verified against the kernel's body, so you may edit one by
hand, and [run the result](toolchain.md#run-any-ir).\
"""
BACK_ENDS = {
    "Native schedules": (CPU_SCHEDULES, "`lanes` is the number of float32 elements in a vector."),
    "Native schedules for quantized weights": (CODE_SCHEDULES, "They have `lanes` too."),
    "Triton schedules": (GPU_SCHEDULES, "`warps` is the number of warps in a program."),
}

PASSES_HEAD = """\
## Passes

They are in the order in which they run. Give one its options as in
`transroad-opt -p 'split-sums{pieces=4 shortest-part=64}'`. xDSL's `cse` and `dce` are there too.\
"""

DTYPES = {ANY: None, FLOATS: "floats", INTEGERS: "integers and bool"}
NO_MEANING = (CompactOp, RegionOp, TypedOp, ge.PureOp, ge.ViewOp, ge.BijectiveViewOp)
NO_MEANING += (ge.ControlOp, ge.StorageOp, ge.ElementwiseOp, ge.MathOp, ge.BitwiseOp, task.TaskOp)
"""Bases whose docstrings are for those who define ops, or repeat what the page says."""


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


def listed(names):
    return ", ".join(f"`{name}`" for name in names)


def entry(head, text):
    yield textwrap.fill(f"- {head}".strip(), 100, subsequent_indent="  ", break_on_hyphens=False)
    yield textwrap.indent(text, "  ")


def form(op):
    """Its dtypes, and its syntax without its name."""
    accepted = getattr(op, "ACCEPTS", ANY)
    dtypes = DTYPES[accepted] if accepted in DTYPES else ", ".join(sorted(map(str, accepted)))
    return f"Dtypes: {dtypes}." if dtypes else "", syntax_of(op).replace(op.name, "")


def op_entries(ops):
    """Ops of which there is the same to say share an entry, and a base's text stands once."""
    told = set()
    for (dtypes, *_), alike in grouped(ops, lambda op: (*form(op), prose(op), *families(op))):
        bases = [base for base in families(alike[0]) if base not in told]
        told.update(bases)
        text = "\n\n".join(filter(None, map(prose, [alike[0], *bases])))
        usage = f"```text\n{syntax_of(alike[0])}\n{example_of(alike[0])}\n```"
        head = f"**{listed(op.name for op in alike)}**. {dtypes}"
        yield from entry(head, f"{text}\n\n{usage}".strip())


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
    if dialect.name == "kernel":
        yield from schedules_section()


def schedules_section():
    def shown(field):
        if isinstance(field.type, EnumType):
            return f"{field.name} = {' | '.join(field.type)}"
        return field.name if field.default is MISSING else f"[{field.name}]"

    yield SCHEDULES_HEAD
    for title, (kinds, text) in BACK_ENDS.items():
        yield from (f"### {title}", text)
        for kind in kinds:
            head = f"**`{kind.NAME}`** ({kind.KIND}). Fields: {listed(map(shown, fields(kind)))}."
            yield from entry(head, prose(kind))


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
