"""Imports point one way, and the compiler proper needs no torch."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = [
    ["support"],
    ["dialects"],
    ["transforms", "codegen", "runtime", "frontends"],
    ["engine"],
    ["api"],
    ["tools"],
]
LEVELS = {folder: level for level, layer in enumerate(LAYERS) for folder in layer}
WITHOUT_TORCH = ["support", "dialects", "transforms", "codegen"]


def imports(folder):
    """Each file with each dotted name that it imports, wherever in the file."""
    for path in sorted((ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
            if isinstance(node, ast.Import | ast.ImportFrom):
                start = node.module.split(".") if isinstance(node, ast.ImportFrom) else []
                for alias in node.names:
                    yield str(path.relative_to(ROOT)), [*start, *alias.name.split(".")]


def folder_of(name):
    return name[1] if name[1:] and name[1] in LEVELS else "api"


@pytest.mark.parametrize("folder", LEVELS)
def test_imports_point_down(folder):
    used = {(path, folder_of(name)) for path, name in imports(folder) if name[0] == "transroad"}
    allowed = {folder, *(other for other in LEVELS if LEVELS[other] < LEVELS[folder])}
    assert {(path, other) for path, other in used if other not in allowed} == set()


@pytest.mark.parametrize("folder", WITHOUT_TORCH)
def test_no_file_imports_torch(folder):
    assert [path for path, name in imports(folder) if name[0] == "torch"] == []


def test_nothing_brings_torch_in():
    files = (path for folder in WITHOUT_TORCH for path in (ROOT / folder).rglob("*.py"))
    names = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in files]
    modules = [f"transroad.{name.removesuffix('.__init__')}" for name in [*names, "tools.opt"]]
    script = f"import sys, {', '.join(modules)}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_one_module_holds_pytorchs_private_api():
    def private_names(path):
        for node in ast.walk(ast.parse(path.read_text())):
            names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
            if isinstance(node, ast.Import | ast.ImportFrom):
                start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = [start + alias.name for alias in node.names]
            yield from (name for name in names if re.match(r"torch(\.\w+)*\._[^_]", name))

    files = (path for folder in LEVELS for path in (ROOT / folder).rglob("*.py"))
    users = [path.relative_to(ROOT).as_posix() for path in files if any(private_names(path))]
    assert users == ["frontends/torch/internals.py"]


def test_that_module_also_holds_its_private_attributes_and_patches():
    """The runtime is left out, since it cannot import that module."""
    import torch

    owners = torch.nn.Module(), torch.nn.LSTM(1, 1), torch.empty(0), torch.optim.SGD
    private = {name for owner in owners for name in dir(owner) if re.match("_[^_]", name)}
    private |= {"_orig_mod", "fake_mode"}

    def mentions(path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
                yield node.attr
            elif isinstance(node, ast.Constant):
                yield node.value

    folders = "frontends", "engine", "api", "tools"
    files = (path for folder in folders for path in (ROOT / folder).rglob("*.py"))
    found = {(path.name, name) for path in files for name in private.intersection(mentions(path))}
    assert {(file, name) for file, name in found if file != "internals.py"} == set()
    assert [path for x in folders for path, name in imports(x) if name[0] == "unittest"] == []
