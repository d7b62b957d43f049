"""Writes docs/api.md from the signatures and docstrings of the public names."""

import ast
import inspect
import textwrap
from itertools import pairwise
from pathlib import Path

import transroad
from helpers.reference_page import entry, listed, prose
from transroad import onnx, runtime
from transroad.dialects.ge.builder import Builder, Ref, Value
from transroad.dialects.ge.layers import LayerBuilder
from transroad.runtime.profiling import Row

PAGE = Path(__file__).parents[2] / "docs/api.md"

HEAD = """\
# API reference

`make reference-page` generates this page from signatures and docstrings. Every `**options` takes
[the options](options.md).

[transroad](#transroad) | [The builder's values](#the-builders-values) |
[transroad.runtime](#transroadruntime) | [transroad.onnx](#transroadonnx)\
"""

MADE_FOR_YOU = {"Error", "Graph", "Prepared", "Profile", "Ref", "Report", "Row", "TrainStep"}
MADE_FOR_YOU |= {"Generator", "Value", "Variable"}
"""Classes whose constructors only transroad calls."""

INTERNAL = {
    "Build": {"generator", "generated", "modules"},
    "DenseTensor": {"of_spec", "reset"},
    "Dump": {"includes"},
    "Engine": {"last_compiler"},
    "Generator": {"adapters", "model"},
    "Graph": {"source", "stored_variables"},
    "GraphBuilder": {"apply", "drop_dead_code", "index", "insert", "like"},
    "Profile": {"measure"},
    "Ref": {"rows", "spec"},
    "Report": {"generators", "of_build", "roads"},
    "Session": {"restore", "snapshot"},
    "TensorMeta": {"end", "is_tiled", "spec", "steps"},
    "TrainStep": {"follow", "snapshot"},
    "Value": {"along", "axis", "back_along", "random", "reduce", "slice", "spec", "with_rows"},
}
"""Members that are there for saving, for the passes and for the front ends."""


def definition_of(thing):
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(thing))).body
    return definition


def parameters(function):
    """Without their annotations, many of which name internal types."""
    own = inspect.signature(function).parameters.values()
    plain = [x.replace(annotation=x.empty) for x in own if x.name not in ("self", "cls")]
    return str(inspect.Signature(plain)).replace("'", '"')


def call_form(function, definition):
    result = ast.unparse(definition.returns).removeprefix("state.")
    is_telling = result not in ("None", "Any", "T") and not result.startswith("Iterator")
    return f"{definition.name}{parameters(function)}{f' -> {result}' if is_telling else ''}"


def attributes(body):
    """Those that have a docstring, which Python does not keep."""
    for statement, after in pairwise(body):
        match statement, after:
            case (
                ast.AnnAssign(target=target) | ast.Assign(targets=[target]),
                ast.Expr(ast.Constant(str(text))),
            ):
                name = ast.unparse(target).removeprefix("self.")
                yield name, name, inspect.cleandoc(text)


def members(kind):
    """The name, the form and the docstring of each."""
    body = definition_of(kind).body
    yield from attributes(body)
    for node in (x for x in body if isinstance(x, ast.FunctionDef)):
        member, text = getattr(kind, node.name), ast.get_docstring(node) or ""
        if node.name == "__init__":
            yield from attributes(node.body)
        elif inspect.isroutine(member) and not inspect.ismethoddescriptor(member):
            yield node.name, call_form(member, node), text
        elif not any(isinstance(x, ast.Attribute) for x in node.decorator_list):  # no setter
            yield node.name, node.name, text
    if kind is transroad.GraphBuilder:
        yield from (*members(Builder), *members(LayerBuilder))


def class_section(kind):
    name = kind.__name__
    yield f"### {name}"
    if name not in MADE_FOR_YOU:
        yield textwrap.fill(f"`{name}{parameters(kind)}`", 100)
    yield prose(kind)
    found = {member: (form, text) for member, form, text in members(kind) if member[0] != "_"}
    internal = INTERNAL.get(name, set())
    assert internal <= {*found, *dir(kind)}, f"{name} has lost one of {internal}"
    shown = [pair for member, pair in found.items() if member not in internal]
    yield "\n".join(bullet(form, text) for form, text in shown if text)
    if plain := [form.partition(" -> ")[0] for form, text in shown if not text]:
        yield textwrap.fill(f"It also has {listed(plain)}.", 100)


def bullet(form, text):
    first, _, rest = text.partition("\n\n")
    head, body = entry(f"**`{form}`**: {' '.join(first.split())}", rest)
    return f"{head}\n\n{body}\n" if rest else head


def function_section(function):
    yield f"### {function.__name__}()"
    yield textwrap.fill(f"`{call_form(function, definition_of(function))}`", 100)
    yield prose(function)


def section(title, things):
    yield f"## {title}"
    for thing in things:
        yield from class_section(thing) if inspect.isclass(thing) else function_section(thing)


def exported(module):
    return [getattr(module, name) for name in module.__all__]


def page():
    names = exported(transroad)
    names.insert(names.index(transroad.Profile) + 1, Row)
    parts = [
        HEAD,
        *section("transroad", names),
        *section("The builder's values", [Value, Ref]),
        *section("transroad.runtime", exported(runtime)),
        *section("transroad.onnx", [*exported(onnx), onnx.Prepared]),
    ]
    return "\n\n".join(part.strip("\n") for part in parts if part) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
