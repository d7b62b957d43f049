"""`--weights`: gives variables their values, and points out those that are left at zero."""

import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path

from torch import Tensor

from transroad.saving import archive
from transroad.saving.loading import load
from transroad.support.errors import Error
from transroad.tools.opening import Opened, open_file
from transroad.tools.tensor_files import read_tensors, seeded_value
from transroad.weights import open_shards


def read_weights(path: Path) -> Mapping[str, Tensor]:
    if path.suffix.lower() in (".onnx", ".pt2"):
        return open_file(path, None, "cpu", engine="reference").session.state_dict()
    if os.path.isdir(path):
        with ExitStack() as files:
            return {name: x.whole() for name, x in open_shards(path, files).items()}
    if archive.is_archive(path):
        return load(path, engine="reference").state_dict()
    return read_tensors(path)


def give_weights(model: Opened, weights: Mapping[str, Tensor], path: Path) -> None:
    variables = model.session.variables
    if variables and variables.keys().isdisjoint(weights):
        hint = f"it has {_some(weights)}, and the graph {_some(variables)}"
        raise Error(f"{path} has no value for any variable", hint=hint)
    for name in (name for name in variables if name in weights):
        variables[name].write(weights[name])


def fill_the_rest(model: Opened, seeds: bool) -> str | None:
    """Seeds the floats that have no value, if it is to. Gives a note on what has none."""
    stored = model.graph.stored_variables
    lacking = [name for name, variable in stored.items() if not variable.has_value]
    floats = [name for name in lacking if seeds and stored[name].tensor.is_floating_point()]
    for name in floats:
        model.session.variables[name].write(seeded_value(model.session.variables[name]))
    groups = {"seeded": floats, "left at zero": [name for name in lacking if name not in floats]}
    notes = [f"variables {what}: {_some(names)}" for what, names in groups.items() if names]
    return f"{'; '.join(notes)}. Give them values with --weights" if notes else None


def tell(note: str | None) -> None:
    if note:
        print(f"note: {note}", file=sys.stderr)


def _some(names: Iterable[str]) -> str:
    listed = [*map(repr, names)]
    more = f" and {len(listed) - 6} more" if len(listed) > 6 else ""
    return (", ".join(listed[:6]) or "none") + more
