"""Past a limit comes a quick refusal, under a cap on memory and time."""

import resource
import subprocess
import sys

import pytest

from transroad.support import limits

SUMS = "*".join(f"(a{n} + b{n})" for n in range(40))


def function(type):
    return f"func.func @f(%x: {type}) {{ func.return }}"


def capped():
    resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))


def opt(path):
    command = [sys.executable, "-m", "transroad.tools.opt", path]
    return subprocess.run(command, capture_output=True, text=True, preexec_fn=capped)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("module {" * 100_000, "nested too deeply"),
        (function(f"tensor<?xf32, #ge.sizes<{'-' * 100_000}n>>"), "nested too deeply"),
        (function(f"tensor<{'1x' * 65}f32>"), "more than 64 axes"),
        (function(f"tensor<{'65536x' * 4}f32>"), "elements in a tensor"),
        (function(f"tensor<2xf32, #ge.layout<strides [{1 << 60}]>>"), "elements in a tensor"),
        (function(f"tensor<?xf32, #ge.sizes<{SUMS}>>"), "more than 4,096 terms"),
        (function(f"tensor<{'?x' * 40}f32, #ge.sizes<{SUMS.replace('*', ',')}>>"), "4,096 terms"),
    ],
    ids=["brackets", "signs", "rank", "elements", "strides", "terms", "sizes"],
)
def test_ir(text, message, tmp_path):
    (path := tmp_path / "in.mlir").write_text(text)
    run = opt(path)
    assert run.returncode == 1 and message in run.stderr and len(run.stderr) < 1000
    assert "in.mlir:1:" in run.stderr and "hint: " in run.stderr


def test_a_huge_file_and_an_endless_one(tmp_path):
    with (path := tmp_path / "in.mlir").open("wb") as file:
        file.truncate(100 * limits.TEXT_BYTES)
    for each in (path, "/dev/zero"):
        assert "bytes in a file, which is the limit" in opt(each).stderr


def test_what_is_just_within_the_limits(tmp_path):
    (path := tmp_path / "in.mlir").write_text(function(f"tensor<{'2x' * 48}{'1x' * 16}f32>"))
    assert opt(path).returncode == 0
