"""The kinds of check, and how each is run."""

from collections import Counter
from functools import partial

import hypothesis
from hypothesis import strategies

from fuzzing import (
    actions,
    encodings,
    files,
    graphs,
    interrupts,
    modules,
    numerics,
    programs,
    regions,
)

CHECKS = {
    "passes": graphs.check_passes,
    "native": partial(graphs.check_engine, "native"),
    "triton": partial(graphs.check_engine, "triton"),
    "pytorch": programs.check,
    "ir": files.check_ir,
    "layouts": files.check_layout,
    "saved": files.check_saved,
    "onnx": files.check_onnx,
}
BY_SEED = {
    "modules": modules.check,
    "actions": actions.check,
    "interrupts": interrupts.check,
    "numerics": numerics.check,
    "regions": regions.check,
    "encodings": encodings.check,
}
"""These take a seed alone, and may count what they met. Their cases are small without shrinking."""
CHECKS |= BY_SEED


def run(kind, count, seed, before=lambda *case: None):
    """Gives what the checks have counted."""
    counts = Counter()
    if kind in BY_SEED:
        for case in range(seed * 1000, seed * 1000 + count):
            before(case)
            counts.update(CHECKS[kind](case))
    else:
        _run_under_hypothesis(kind, count, seed, before)
    return counts


def _run_under_hypothesis(kind, count, seed, before):
    seeds = strategies.integers(0, 1 << 30)

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(seeds, strategies.lists(seeds, min_size=1, max_size=12))
    def check(first, steps):
        before(f"{seed}.{first}", steps)
        CHECKS[kind](f"{seed}.{first}", steps)

    check()
