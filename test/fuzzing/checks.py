"""The kinds of check, under Hypothesis."""

from functools import partial

import hypothesis
from hypothesis import strategies

from fuzzing import files, graphs, programs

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


def run(kind, count, seed, before=lambda seed, steps: None):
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
