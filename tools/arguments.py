"""The arguments that both tools have. This needs no torch."""

import os
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

DIFFERS = 1
"""The exit status when a comparison finds a difference."""

_SAFETENSORS = re.compile(rb".{6}\0\0\{", re.DOTALL)
"""The length of the header, and then its start."""


def add_model_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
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
    text = "values for the variables: safetensors, .npz, .onnx, .pt2 or a saved Session"
    add("--weights", type=Path, metavar="FILE", help=text)


def is_model(path: Path) -> bool:
    """Whether it is an ONNX model, an exported program or a saved Session, and so no text."""
    if path.suffix.lower() in (".onnx", ".pt2", ".transroad"):
        return True
    if path.suffix.lower() == ".mlir" or not os.path.isfile(path):  # a pipe can be read only once
        return False
    try:
        with path.open("rb") as file:
            return _SAFETENSORS.match(file.read(9)) is not None
    except OSError:
        return False


def files_named(option: str) -> list[Path]:
    """All that `NAME=FILE` may mean before the names are known, since either part may hold `=`."""
    parts = option.split("=")
    paths = (Path("=".join(parts[start:])) for start in range(len(parts)))
    return [path for path in paths if os.path.exists(path)]


def files_read(model: Path | None, options: Namespace) -> Iterator[tuple[Path, str]]:
    """Each with what it is to the user."""
    for option in options.input:
        yield from ((path, "an input") for path in files_named(option))
    for path, what in ((model, "the model itself"), (options.weights, "the weights")):
        if path is None:
            continue
        yield from ((x, what) for x in (path, *(path.iterdir() if os.path.isdir(path) else ())))
        if path.suffix.lower() == ".onnx" and os.path.isfile(path):
            from transroad.tools.external_data import data_files  # other models need no onnx

            yield from ((x, "the model's external data") for x in data_files(path))
