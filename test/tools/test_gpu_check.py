"""The commands for a GPU go on past a failure, keep their budget, and say what happened."""

import sys
from importlib import metadata

import pytest
import torch

from helpers import gpu_check, parts
from helpers.parts import Part

# Whatever starts the tests may ignore SIGINT, which a child inherits.
INTERRUPTIBLE = "import signal, time; signal.signal(signal.SIGINT, signal.default_int_handler)\n"


def script(name, code):
    return Part(name, [sys.executable, "-I", "-S", "-c", code], telling="^found")


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs commands of these parts, and gives the exit status and each one's result."""

    def run(*flags, **commands):
        for name, its_parts in commands.items():
            monkeypatch.setitem(gpu_check.COMMANDS, name, lambda *_, x=its_parts: x)
        status = gpu_check.main([*commands, "--dry-run", f"--out={tmp_path}", *flags])
        return status, *((tmp_path / f"{name}.txt").read_text() for name in commands)

    return run


def test_a_failure_stops_nothing_and_shows(run, tmp_path):
    good = script("good", "print('noise'); print('found 1')")
    bad, absent = script("bad", "1 / 0"), Part("absent", [str(tmp_path / "nothing")], "^found")
    status, test, bench = run(test=[bad, absent, good], bench=[good])
    assert status == 1
    assert "bad: FAILED with status 1" in test and "ZeroDivisionError" in test
    assert "absent: FAILED to start" in test
    assert "good: passed" in test and test.endswith("  found 1\ngpu-test FAILED\n")
    assert bench.endswith("  found 1\ngpu-bench passed\n")
    assert "noise" not in test and "\nnoise\n" in (tmp_path / "test.log").read_text()
    assert run(bench=[good])[0] == 0


def test_parts_are_stopped_at_the_budget(run, monkeypatch):
    monkeypatch.setattr(parts, "GRACE_SECONDS", 1)
    polite = script("polite", INTERRUPTIBLE + "try: time.sleep(99)\nfinally: print('found 1')")
    deaf = script("deaf", INTERRUPTIBLE + "signal.signal(2, signal.SIG_IGN); time.sleep(999)")
    status, result = run("--seconds=1", test=[polite, deaf])
    assert status == 1
    assert "polite: OUT OF TIME" in result and "found 1" in result and "deaf: OUT OF TIME" in result


def test_a_result_stays_short(run):
    _, result = run(test=[script("wordy", "for n in range(1000): print('found', n)")])
    assert result.count("found") == parts.MOST_LINES and "found 999" in result


def test_an_old_llvmlite_is_named(run, monkeypatch):
    version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda x: "0.1" if x == "llvmlite" else version(x))
    _, result = run(test=[script("good", "")])
    assert "WARNING: transroad needs llvmlite" in result and "this is 0.1" in result


def test_skipping_every_test_is_no_pass(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        gpu_check.main(["test"])
    assert "sees no GPU" in capsys.readouterr().err


def test_what_the_dry_run_leaves_out_exists(request):
    workloads = pytest.importorskip("benchmarks.workloads")
    assert set(gpu_check.BENCHED) <= set(workloads.WORKLOADS)
    assert [x for x in gpu_check.SANITIZED if not (request.config.rootpath / x).exists()] == []
