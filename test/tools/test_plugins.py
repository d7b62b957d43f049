"""The example plugin, installed, and our own entry point for `xdsl-opt`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import transroad

EXAMPLES = Path(__file__).parents[2] / "examples"
SAVE_AND_LOAD = """
import torch, transroad
from softplus_plugin import SoftplusOp

build, x = transroad.GraphBuilder(), torch.tensor([-1.0, 0.0, 500.0])
value = build.input("x", torch.float32, (3,))
with transroad.Session(passes="recover-softplus") as session:
    graph = session.add_graph(build.finish(value.map(SoftplusOp), build.log(build.exp(value) + 1)))
    found = [*graph(x)]
    session.save("model.transroad")
found += transroad.load("model.transroad").graphs[graph.name](x)[:1]
torch.testing.assert_close(found, [torch.nn.functional.softplus(x)] * 3)
"""


@pytest.fixture(scope="module")
def with_plugin(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(EXAMPLES / "softplus_plugin", folder / "source")
    options = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
    install = [sys.executable, "-m", "pip", "install", *options, "-t", folder / "site", source]
    subprocess.run(install, check=True)
    return os.environ | {"PYTHONPATH": str(folder / "site")}


@pytest.mark.slow
def test_its_own_lit_tests_pass(with_plugin):
    lit = Path(sys.executable).with_name("lit")
    subprocess.run([lit, "-v", EXAMPLES / "softplus_plugin/test"], env=with_plugin, check=True)


def test_its_op_runs_is_saved_and_is_missed(with_plugin, tmp_path):
    subprocess.run([sys.executable, "-c", SAVE_AND_LOAD], env=with_plugin, cwd=tmp_path, check=True)
    with pytest.raises(transroad.Error, match="'act', from the plugin 'transroad-softplus'"):
        transroad.load(tmp_path / "model.transroad")
    with pytest.raises(transroad.Error, match="plugin"):
        transroad.parse((EXAMPLES / "softplus_plugin/test/softplus.mlir").read_text())


def test_xdsl_opt_knows_our_dialects_and_passes():
    command = [Path(sys.executable).with_name("xdsl-opt"), EXAMPLES / "mlp.mlir"]
    printed = subprocess.check_output([*command, "-p", "ge-canonicalize,fuse"], text=True)
    assert "kernel.contract" in printed


def test_an_engine_has_options_of_its_own():
    class Scaled(transroad.Engine):
        def __init__(self, factor=1):
            super().__init__()
            seen.append(factor)

    seen = []
    transroad.Session(engine=Scaled, engine_options={"factor": 3}).add_graph(torch.nn.ReLU())
    assert seen == [3]
    with pytest.raises(transroad.Error, match="its options are factor"):
        transroad.Session(engine=Scaled, engine_options={"factr": 3})
