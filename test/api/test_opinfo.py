"""A seeded sample of `make opinfo`."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from helpers.opinfo import Verdict
from helpers.opinfo_run import isolated, read_log


@pytest.mark.parametrize(("engine", "count", "seed"), [("native", 24, 1), ("triton", 12, 2)])
@pytest.mark.slow
def test_nothing_is_wrong_and_most_operators_pass(engine, count, seed, tmp_path):
    pytest.importorskip("expecttest")
    # In a process of its own, since importing the samples changes PyTorch's settings.
    flags = f"--engine={engine} --operators={count} --seed={seed} --samples=1".split()
    paths = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    command = [sys.executable, "-m", "helpers.opinfo_run", *flags, f"--folder={tmp_path}"]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, check=True)
    verdicts = [verdict for verdict, _ in read_log(*tmp_path.iterdir()).values()]
    assert len(verdicts) == count
    assert verdicts.count(Verdict.PASSES) >= count / 2


def test_a_crash_or_a_hang_is_a_verdict():
    assert isolated(lambda: os._exit(3), None) == (
        Verdict.CRASHED,
        "the process ended with status 3",
    )
    assert isolated(threading.Event().wait, 0) == (Verdict.CRASHED, "no answer in 0 s")


def test_a_log_may_be_cut_short(tmp_path):
    path = tmp_path / "log"
    path.write_text('["abs", "WRONG", ""]\n["abs", "PASSES", ""]\n["acos", "PAS')
    assert read_log(path) == {"abs": (Verdict.PASSES, "")}
