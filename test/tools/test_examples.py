"""The printed IR is the whole state of the compiler."""

from pathlib import Path

import pytest

from helpers.engines import ENGINES, Comparison
from transroad.dialects import ge
from transroad.dialects.text import parse
from transroad.tools.opt import main
from transroad.transforms.pipeline import Compile

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.mlir"))
examples = pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)


def opt(source, output, *flags):
    main([str(source), "-o", str(output), *flags])
    return output


@examples
@pytest.mark.parametrize("target", ["mlir", "triton"])
def test_one_pass_at_a_time_gives_the_same_text(example, target, tmp_path):
    step = example
    for number, each in enumerate(Compile().passes()):
        flags = "-p", str(each.spec()), "--print-debuginfo"
        step = opt(step, tmp_path / f"{number}.mlir", *flags)
    in_steps = opt(step, tmp_path / "in_steps", "-t", target).read_text()
    at_once = opt(example, tmp_path / "at_once", "-p", "compile", "-t", target).read_text()
    assert ("@triton.jit" if target == "triton" else "task.launch") in at_once
    assert in_steps == at_once


@examples
@pytest.mark.parametrize("engine", ENGINES)
def test_examples_run(example, engine):
    module = parse(example.read_text())
    Comparison(module, *engine).check(**dict.fromkeys(ge.symbols(module), 19))
