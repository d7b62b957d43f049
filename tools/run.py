"""`transroad-run`: runs a model file, and checks, times or pictures it."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transroad.support.errors import Error, InternalError

DIFFERS, FAILED = 1, 2
"""Exit statuses."""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="transroad-run",
        description="Runs a .mlir, .onnx or .pt2 file, or a saved Session.",
        epilog=f"It exits with {DIFFERS} if --check finds a difference, and {FAILED} on an error.",
    )
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL")
    add("--graph", metavar="NAME", help="which of a saved Session's graphs")
    add_input = parser.add_mutually_exclusive_group().add_argument
    many: dict[str, Any] = {"action": "append", "default": []}
    add_input(
        "--input",
        metavar="NAME=FILE",
        help=".npy, .npz or safetensors; without NAME=, all that is in it",
        **many,
    )
    add_input(
        "--shape", metavar="NAME=2x128", help="of a seeded input, made if none is given", **many
    )
    add("--output", type=Path, metavar="FILE", help=".npz, .safetensors, or .npy for one result")
    add("--engine", help="native, triton or reference")
    add("--device", default="cpu", help="such as cuda")
    add("--check", action="store_true", help="compare results and writes with the reference engine")
    add("--bench", action="store_true", help="time further calls")
    add("--profile", type=Path, metavar="FILE", help="each task's time, as a Chrome trace")
    add("--report", type=Path, metavar="FILE.html")
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    from transroad.tools.running import run  # so that --help need not wait for torch

    try:
        agrees = run(options)
    except Error as error:
        print(f"transroad-run: error: {error}", file=sys.stderr)
        sys.exit(FAILED)
    except InternalError as error:
        print(f"transroad-run: internal error: {error}", file=sys.stderr)
        sys.exit(FAILED)
    except KeyboardInterrupt:
        sys.exit(130)
    if not agrees:
        sys.exit(DIFFERS)


if __name__ == "__main__":
    main()
