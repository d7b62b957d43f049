"""A build for each value of the sizes that a graph needs as constants.

The values are an exact key, so there is nothing to dispatch. Dynamo does not guard on them, so they
do not count towards its limit on recompilations. Nor does it guard on cuDNN's switch for TF32.
"""

from collections.abc import Callable, Hashable
from functools import lru_cache, reduce
from typing import Any

from torch.fx import GraphModule

from transroad.frontends.torch import tf32
from transroad.frontends.torch.importing.importer import Imported, import_graph
from transroad.frontends.torch.sizes import Path, input_symbols
from transroad.support.utils.slow_path import SlowPath

VARIANTS_KEPT = 32


def compile_variants(
    name: str, gm: GraphModule, strict: bool, build: Callable[[Imported], Callable[..., Any]]
) -> Callable[..., Any]:
    """Builds `gm` for the sizes that tracing saw, and for others when a call brings them."""
    first = import_graph(gm, strict=strict, guard=False)
    switches = tf32.switches_of(first.module, first.device)
    if not first.constants and not switches:
        return build(first)
    sources = input_symbols(gm.graph)
    slow_path = SlowPath()
    symbols = list(first.constants)
    paths = [sources[symbol][1] for symbol in symbols]
    unbuilt = [] if symbols else [first]

    @lru_cache(VARIANTS_KEPT)
    def variant(rounding: Hashable, *values: int) -> Callable[..., Any]:
        if unbuilt:
            return build(unbuilt.pop())
        slow_path.taken(
            f"the graph {name!r} is built",
            f"an operator needs as a constant a size that keeps changing, now to {list(values)}",
            "pad the inputs to a few sizes",
        )
        constants = dict(zip(symbols, values, strict=True))
        return build(import_graph(gm, strict=strict, constants=constants))

    def run(*inputs: Any) -> Any:
        slow_path.calls += 1
        return variant(switches and switches(), *[_follow(inputs, path) for path in paths])(*inputs)

    variant(switches and switches(), *first.constants.values())
    return run


def _follow(value: Any, path: Path) -> Any:
    return reduce(lambda x, at: x[at] if isinstance(at, int) else getattr(x, at)(), path, value)
