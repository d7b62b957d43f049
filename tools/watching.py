"""Runs `transroad-opt`'s passes one by one, and shows what its flags ask for."""

import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from inspect import cleandoc
from itertools import starmap
from time import perf_counter

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from transroad.dialects import flat
from transroad.dialects.plugins import plugin_passes
from transroad.dialects.text import show
from transroad.transforms.driver import Rewrite, tracing_patterns
from transroad.transforms.registry import BUILT_IN, plugin_pass, show_pass
from transroad.transforms.running import blaming, verify_result


@dataclass(frozen=True)
class PassResult:
    applied: ModulePass
    has_changed: bool
    rewrites: Sequence[Rewrite]


def run_watched(
    ctx: Context, module: ModuleOp, passes: Sequence[ModulePass], flags: Namespace
) -> Iterator[PassResult]:
    """Stops after each pass."""
    times, before = [], flat.flattened(module)
    with blaming(module, [] if flags.disable_verify else list(passes)):
        for number, each in enumerate(passes, 1):
            rewrites: list[Rewrite] = []

            def note(
                rewrite: Rewrite, name: str = each.name, seen: list[Rewrite] = rewrites
            ) -> None:
                seen.append(rewrite)
                if flags.trace_patterns:
                    print(f"{name}: {rewrite}", file=sys.stderr)

            start = perf_counter()
            with tracing_patterns(note):
                each.apply(ctx, module)
            times.append(perf_counter() - start)
            has_changed = before != (before := flat.flattened(module))
            is_between = flags.print_between_passes and number < len(passes)
            is_asked = (flags.print_changed and has_changed) or each.name in flags.print_after
            if is_between or is_asked:  # xDSL's own flag writes to standard output
                text = f"IR after {each.name}:\n{show(module, flags.print_debuginfo)}\n\n"
                print(text, file=sys.stdout if is_between else sys.stderr)
            if has_changed and not flags.disable_verify:
                verify_result(module)
            yield PassResult(each, has_changed, rewrites)
    if flags.time_passes:
        for name, seconds in (
            *zip(map(show_pass, passes), times, strict=True),
            ("all", sum(times)),
        ):
            print(f"{seconds * 1e3:10.1f} ms  {name}", file=sys.stderr)


def pass_list() -> str:
    """Each pass with its options' defaults, and the start of its docstring."""
    kinds = [*BUILT_IN.values(), *starmap(plugin_pass, plugin_passes().items())]
    lines = []
    for kind in kinds:
        defaults = (f"{x.name.replace('_', '-')}={_shown(x.default)}" for x in fields(kind))
        options = " ".join(defaults)
        text = cleandoc(kind.__doc__ or "").split("\n\n")[0]
        is_made_up = text.startswith(f"{kind.__name__}(")  # by `dataclass`
        lines.append(f"{kind.name}{{{options}}}" if options else kind.name)
        lines += [] if is_made_up else [f"    {line}" for line in text.splitlines()]
    return "\n".join(lines)


def _shown(default: object) -> str:
    return str(default).lower() if isinstance(default, int | float | str) else ""
