"""A wrong pattern is found by `--bisect`, and named by `--trace-patterns`."""

from pathlib import Path

import pytest

from helpers.tools import output_of
from transroad.dialects import ge
from transroad.tools.opt import main
from transroad.transforms.driver import apply_patterns
from transroad.transforms.simplification.recover import Recover

MLP = str(Path(__file__).parents[2] / "examples/mlp.mlir")


def swap_maximum(op: ge.MaximumOp, build):
    return build.wrap(op.lhs).map(ge.MinimumOp, build.wrap(op.rhs))


def forget_to_wrap(op: ge.MaximumOp, build):
    return op.lhs


def misspell(op: ge.MaximumOp, build):
    return build.wrap(op.left)


def plant(monkeypatch, pattern):
    monkeypatch.setattr(Recover, "apply", lambda self, ctx, op: apply_patterns(op, [pattern]))


def test_a_right_pipeline_passes():
    assert "stay the same" in output_of("transroad-opt", MLP, "-p", "compile", "--bisect")


def test_a_wrong_pattern_is_found_and_named(monkeypatch, capsys):
    plant(monkeypatch, swap_maximum)
    with pytest.raises(SystemExit, match="1"):
        main([MLP, "-p", "compile", "--bisect", "--trace-patterns"])
    found, trace = capsys.readouterr()
    assert "first change after pass" in found and ", recover\n" in found
    assert "fired 1x, first: swap_maximum on ge.maximum" in found
    assert "recover: swap_maximum on ge.maximum" in trace and "mlp.mlir:17" in trace


@pytest.mark.parametrize(
    ("pattern", "message"),
    [(forget_to_wrap, "use build.wrap"), (misspell, "raised AttributeError at .*test_bisect.py")],
)
def test_a_faulty_pattern_is_named(monkeypatch, pattern, message):
    plant(monkeypatch, pattern)
    with pytest.raises(SystemExit, match=f"the pattern {pattern.__name__} .*{message}"):
        main([MLP, "-p", "compile"])
