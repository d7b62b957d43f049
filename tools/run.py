"""`transroad-run`: runs a model file, and checks, times or pictures it."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from transroad.support.errors import Error, InternalError
from transroad.tools.arguments import DIFFERS, add_model_arguments

FAILED = 2
"""The exit status after an error."""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="transroad-run",
        description="Runs IR from after any pass, an .onnx or .pt2 file, or a saved Session.",
        epilog=f"It exits with {DIFFERS} if --check finds a difference, and {FAILED} on an error.",
    )
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="- reads IR from standard input")
    add_model_arguments(parser)
    add("--output", type=Path, metavar="FILE", help=".npz, .safetensors, or .npy for one result")
    add("--engine", help="native, triton, reference, or one's own, as in 'name{option=1}'")
    add("--passes", default="", help="a pipeline to run first, as for transroad-opt -p")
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
