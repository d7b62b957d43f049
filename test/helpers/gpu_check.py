"""The commands for a GPU. Each goes on past a failure, and leaves NAME.txt and NAME.log."""

import argparse
import shlex
import signal
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import torch
from packaging.requirements import Requirement

from benchmarks import machine
from helpers.parts import Part, run_parts
from transroad.support.utils.jobs import cores

SECONDS = 420
"""With the setup before and the parts' grace after, a command stays under eight minutes."""
MOST_WORKERS = 16

PYTEST = [sys.executable, "-m", "pytest", "-v", "--tb=short", "-rfE", "--durations=10"]
PYTEST_LINES = r"^(FAILED|ERROR) |^=+ .* in [\d.]+s"
# In a narrow terminal, pytest cuts the reason off its line about a failure.
PYTEST_ENVIRONMENT = {"COLUMNS": "240", "OMP_NUM_THREADS": "2"}

SANITIZED = [
    "test/gpu/test_kernels.py",
    "test/codegen/triton/test_attention.py",
    "test/codegen/triton/test_contraction.py",
    "test/codegen/triton/test_reduction.py",
    "test/engine/test_convolution.py",
]
SANITIZER = [
    "compute-sanitizer",
    "--error-exitcode=1",
    "--print-limit=20",
    "--launch-timeout=0",  # The imports before the first CUDA call can outlast the default.
]
TOOLS = {
    # Libraries probe the driver with calls that may fail, and those are no faults of memory.
    "memcheck": ["--padding=256", "--report-api-errors=no"],
    "racecheck": [],
}

BENCHED = ["minilm-8", "minilm-1", "resnet-8", "smollm-decode", "cnn-train"]


def selection(is_dry):
    return ["--simulate", "-m", "dry_run"] if is_dry else ["-m", "gpu"]


def testing(is_dry, scratch):
    command = [
        *PYTEST,
        *selection(is_dry),
        "test/gpu" if is_dry else "test",
        f"--numprocesses={1 if is_dry else min(cores(), MOST_WORKERS)}",
        "--maxschedchunk=1",  # Tests are handed out in their order.
        "--max-worker-restart=100",
        "--continue-on-collection-errors",
        "--override-ini=faulthandler_timeout=300",  # The log shows where a test hangs.
    ]
    return [Part("pytest", command, PYTEST_LINES, PYTEST_ENVIRONMENT)]


def sanitizing(is_dry, scratch):
    # In the caching allocator's large blocks, an access beyond a tensor would count as valid.
    environment = {**PYTEST_ENVIRONMENT, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    telling = rf"{PYTEST_LINES}|^=+ (Invalid|Error|Warning|\w+ SUMMARY)"

    def part(tool, path):
        sanitizer = [] if is_dry else [*SANITIZER, f"--tool={tool}", *TOOLS[tool]]
        command = [*sanitizer, *PYTEST, *selection(is_dry), path]
        return Part(f"{tool} of {path}", command, telling, environment)

    parts = [part(tool, path) for path in SANITIZED for tool in TOOLS]
    return parts[:1] if is_dry else parts


def benching(is_dry, scratch):
    where = ["--simulate", "--rounds=1"] if is_dry else ["--device=cuda"]
    peers = ["eager"] if is_dry else ["eager", "inductor"]
    flags = [*where, "--random-weights", f"--lock={scratch / 'lock'}", "--peers", *peers]
    telling = r"median ms|\d\.\d\dx|is skipped|^Wrong|^Timeout|(Error|Failed|RuntimeWarning): "
    environment = {"OMP_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "4"}
    return [
        Part(name, [sys.executable, "-m", "benchmarks", name, *flags], telling, environment)
        for name in (BENCHED[:1] if is_dry else BENCHED)
    ]


COMMANDS = {"test": testing, "sanitize": sanitizing, "bench": benching}


def unmet_requirements():
    """The machine's own packages are used as they are, so pip has checked none of them.

    They only warn: with an old llvmlite, say, all but the native engine still works.
    """
    for requirement in map(Requirement, metadata.requires("transroad")):
        if requirement.marker and not requirement.marker.evaluate():
            continue
        try:
            version = metadata.version(requirement.name)
        except metadata.PackageNotFoundError:
            yield f"WARNING: transroad needs {requirement}, which is not installed"
            continue
        if not requirement.specifier.contains(version, prereleases=True):
            yield f"WARNING: transroad needs {requirement}, and this is {version}"


def run_command(name, heading, arguments):
    """Whether all its parts passed."""
    print(f"\ngpu-{name}, for at most {arguments.seconds:g} s", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        outcomes = run_parts(COMMANDS[name](arguments.dry_run, Path(scratch)), arguments.seconds)
    passed = all(outcome.passed for outcome in outcomes)
    summaries = "\n".join(outcome.summary() for outcome in outcomes)
    result = f"{summaries}\ngpu-{name} {'passed' if passed else 'FAILED'}"
    log = "\n".join(f"$ {shlex.join(x.part.command)}\n{x.output}" for x in outcomes)
    (arguments.out / f"{name}.txt").write_text(f"{heading}\n\n{result}\n")
    (arguments.out / f"{name}.log").write_text(log)
    print(f"{result}: see {arguments.out / name}.log", flush=True)
    return passed


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commands", nargs="+", choices=COMMANDS)
    parser.add_argument("--dry-run", action="store_true", help="a sample, on the simulated device")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="for each: %(default)s")
    parser.add_argument("--out", type=Path, default="build/gpu", help="default: %(default)s")
    arguments = parser.parse_args(argv)
    if not (arguments.dry_run or torch.cuda.is_available()):
        parser.error(f"torch {torch.__version__} sees no GPU; DRY_RUN=1 needs none")
    lines = [machine.describe("cpu" if arguments.dry_run else "cuda"), *unmet_requirements()]
    if arguments.dry_run:
        lines.append("A dry run: the device is simulated, and no sanitizer runs")
    print(heading := "\n".join(lines))
    arguments.out.mkdir(parents=True, exist_ok=True)
    verdicts = [run_command(name, heading, arguments) for name in arguments.commands]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    # A background job ignores SIGINT, and the parts, which it stops, would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.exit(main())
