"""Imports and calls point one way, and the compiler proper needs no torch."""

import ast
import re
import subprocess
import sys
from collections import Counter, defaultdict
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
import torch
from torch import nn

import transroad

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
INTERFACES = {
    ("codegen", "engine", "DiskCache.remember"): "Memo",
    ("runtime", "codegen", "NativeKernel.bind"): "ThreadedKernel",
    ("runtime", "codegen", "Linker.link"): "SegmentLinker",
    ("runtime", "engine", "KernelConverter.compile"): "Converter",
    ("runtime", "engine", "KernelConverter.move"): "Converter",
    ("runtime", "api", "Copies.take"): "ExternalCopies",
    ("runtime", "api", "Copies.update"): "ExternalCopies",
    ("runtime", "api", "_table"): "HostFunction",
}
"""Each call that does not point down, with the type by which its caller knows it."""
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


def module_of(path):
    parts = Path(path).with_suffix("").parts
    return ("transroad", *(x for x in parts[parts[0] == "api" :] if x != "__init__"))


def folder_of(name):
    return name[1] if name[1:] and name[1] in LEVELS else "api"


@pytest.mark.parametrize("folder", LEVELS)
def test_imports_point_down(folder):
    used = {(path, folder_of(name)) for path, name in imports(folder) if name[0] == "transroad"}
    allowed = {folder, *(other for other in LEVELS if LEVELS[other] < LEVELS[folder])}
    assert {(path, other) for path, other in used if other not in allowed} == set()


def test_no_modules_import_each_other():
    """Not by way of others, for annotations, or inside a function either."""
    modules = {module_of(x.relative_to(ROOT)) for f in LEVELS for x in (ROOT / f).rglob("*.py")}
    graph = defaultdict(set)
    for path, name in (pair for folder in LEVELS for pair in imports(folder)):
        target = tuple(name) if tuple(name) in modules else tuple(name[:-1])
        if target in modules and target != module_of(path):
            graph[module_of(path)].add(target)
    assert len(graph) > 100
    TopologicalSorter(graph).prepare()


def test_no_two_classes_share_a_name():
    paths = (path for folder in LEVELS for path in (ROOT / folder).rglob("*.py"))
    nodes = (node for path in paths for node in ast.walk(ast.parse(path.read_text())))
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def calls_between_folders(work):
    """The folder of each caller, and the folder and name of what it calls."""
    calls = set()

    @cache
    def folder(code):
        path = Path(code.co_filename).resolve()
        name = path.relative_to(ROOT).parts[0] if path.is_relative_to(ROOT) else None
        return name if name in LEVELS else None

    def note(frame, event, _):
        # A generator is an argument, and PyTorch calls the special methods of a user's tensors.
        code = frame.f_code
        is_implicit = code.co_name == "<genexpr>" or Path(code.co_filename).name == "trap.py"
        if frame.f_back and folder(code) and not is_implicit:
            calls.add((folder(frame.f_back.f_code), folder(code), code.co_qualname))

    sys.settrace(note)
    try:
        work()
    finally:
        sys.settrace(None)
    return calls


def test_calls_point_down_but_for_a_few_interfaces():
    """Imports alone do not show a call through a closure or a protocol."""

    def work():
        model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))
        optimizer, x = torch.optim.SGD(model.parameters(), 0.1), torch.randn(8, 64)
        with transroad.Session() as session:
            graph = session.add_graph(model.eval())
            step = session.add_train_step(model.train(), lambda m, x: m(x).sum(), optimizer)
            graph(x), step(x), model.state_dict(), graph(x)
            session.variables["0.weight"][:2].write(torch.ones(2, 64))

    upward = {
        (caller, callee, name)
        for caller, callee, name in calls_between_folders(work)
        if caller not in (None, "support", callee) and LEVELS[callee] >= LEVELS[caller]
    }
    assert upward == INTERFACES.keys()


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
