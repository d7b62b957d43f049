"""Finds passes by name: ours, two of xDSL's, and those of plugins."""

import re
from collections.abc import Iterable
from inspect import isabstract

from xdsl.passes import ModulePass
from xdsl.transforms.common_subexpression_elimination import CommonSubexpressionElimination
from xdsl.transforms.dead_code_elimination import DeadCodeElimination
from xdsl.utils.arg_spec import ArgSpec, parse_pipeline
from xdsl.utils.exceptions import ArgSpecParseError

from transroad.dialects.plugins import Contribution, plugin_passes
from transroad.support.errors import Error, unknown
from transroad.transforms.pipeline import PASSES, Compile

BUILT_IN: dict[str, type[ModulePass]] = {
    kind.name: kind for kind in (*PASSES, CommonSubexpressionElimination, DeadCodeElimination)
}
_SPACE_AT_COMMA = re.compile(r"\s*(,)\s*(?=[^{}]*(?:\{|$))")
"""Between passes, where xDSL allows none."""


def parse_passes(text: str) -> list[ModulePass]:
    """A pipeline such as `canonicalize,compile{target=avx2}`, with `compile` spelt out."""
    try:
        specs = list(parse_pipeline(_SPACE_AT_COMMA.sub(r"\1", text.strip())))
    except ArgSpecParseError as error:
        hint = "write it as in canonicalize,split-sums{pieces=4 shortest-part=64}"
        problem = str(error).strip().splitlines()[-1].strip()
        raise Error(f"cannot read the pipeline {text!r}: {problem}", hint=hint) from None
    passes = map(_instance, specs)
    return [x for each in passes for x in (each.passes() if isinstance(each, Compile) else [each])]


def show_passes(passes: Iterable[ModulePass]) -> str:
    return ",".join(map(show_pass, passes))


def show_pass(each: ModulePass) -> str:
    spec = each.spec()
    return str(ArgSpec(spec.name, {x.replace("_", "-"): y for x, y in spec.parameters.items()}))


def plugin_pass(name: str, contribution: Contribution[type[ModulePass]]) -> type[ModulePass]:
    kind: object = contribution.load()
    if not isinstance(kind, type) or not issubclass(kind, ModulePass) or isabstract(kind):
        hint = f'write all_passes={{"{name}": lambda: MyPass}}, for a ModulePass that has an apply'
        raise Error(f"the plugin {contribution.package} has no pass under {name!r}", hint=hint)
    return kind


def _instance(spec: ArgSpec) -> ModulePass:
    if (kind := BUILT_IN.get(spec.name)) is None:
        if spec.name not in (plugins := plugin_passes()):
            raise unknown("pass", spec.name, [*plugins, *BUILT_IN])
        kind = plugin_pass(spec.name, plugins[spec.name])
    try:
        return kind.from_spec(spec)
    except ValueError as error:
        hint = "transroad-opt --list-passes shows each pass's options"
        raise Error(f"{spec.name}: {error}", hint=hint) from None
