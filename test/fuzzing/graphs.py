"""Random `ge` programs against the reference engine."""

import random
from contextlib import contextmanager

import torch

from helpers.engines import AfterPasses, Comparison, small_integers
from helpers.guard_pages import guard_bands
from helpers.random_graphs import RandomGraph
from transroad.dialects.text import show
from transroad.support.target import TARGETS
from transroad.transforms.pipeline import graph_passes

SPECIALS = torch.tensor([torch.nan, torch.inf, -torch.inf, -0.0])


@contextmanager
def showing(text):
    try:
        yield
    except Exception as error:
        error.add_note(text())
        raise


def with_specials(spec, shape):
    numbers = small_integers(spec, shape)
    if not spec.dtype.is_float:
        return numbers
    is_special = torch.rand(shape) * max(numbers.numel(), 2) < 1.5
    return SPECIALS[torch.randint(len(SPECIALS), shape)].where(is_special, numbers)


def _compare(graph, comparison, calls):
    torch.manual_seed(0)
    for sizes in calls:
        comparison.check(small_integers, graph.tolerance, **sizes)
    comparison.check(with_specials, graph.tolerance, **calls[-1])


def check_passes(seed, steps):
    graph, target = RandomGraph(seed, steps), random.Random(seed).choice([*TARGETS.values()])
    passes, calls, last = graph_passes(target), graph.sizes(), None
    for count in range(1, len(passes) + 1):
        with showing(lambda name=passes[count - 1].name: f"after {name}:\n{show(graph.module)}"):
            comparison = Comparison(graph.module, AfterPasses(passes[:count]))
            if not (last and last.is_structurally_equivalent(comparison.loaded.modules[0])):
                _compare(graph, comparison, calls)
            last = comparison.loaded.modules[0]


def check_engine(engine, seed, steps):
    graph = RandomGraph(seed, steps)
    in_arena = random.Random(seed).random() < 0.3
    with showing(lambda: show(graph.module)), guard_bands(seed, in_arena) as guard:
        _compare(graph, Comparison(graph.module, engine, allocate=guard), graph.sizes())
