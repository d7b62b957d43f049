"""Engines of a user's own."""

import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import transroad
from helpers.engines import Comparison, small_integers
from helpers.graphs import Graph
from helpers.random_graphs import RandomGraph
from transroad.dialects import ge, task
from transroad.engine.options import Options
from transroad.engine.reference import ReferenceEngine
from transroad.engine.registry import open_engine
from transroad.transforms.driver import apply_patterns

X = torch.linspace(-1, 1, 4)


def tanh_of_exp():
    graph = Graph()
    return graph.finish(-graph.tensor(4).map(ge.ExpOp).map(ge.TanhOp))


def only(*kinds):
    class Only(transroad.Engine):
        def supports(self, op):
            return isinstance(op, kinds)

    return Only


def test_hooks_reach_the_compiler_in_order():
    calls = []
    hooks = "initialize add_graph partition optimize_graph build_graph remove_graph finalize"

    class Logging(ReferenceEngine):
        def __getattribute__(self, name):
            if name in hooks.split():
                calls.append(name)
            return super().__getattribute__(name)

    class Outer(transroad.Engine):
        def __init__(self):
            self.set_compiler(Logging())

    with transroad.Session(engine=Outer) as session:
        graph = session.add_graph(tanh_of_exp())
        assert_close(graph(X)[0], -X.exp().tanh())
        assert graph.explain().kernels == 0
    assert calls == hooks.split()


def test_a_pass_of_ones_own():
    def drop_tanh(op: ge.TanhOp, build):
        return build.wrap(op.operands[0])

    class WithMyPass(transroad.Engine):
        def optimize_graph(self, module):
            apply_patterns(module, [drop_tanh])
            super().optimize_graph(module)

    graph = transroad.Session(engine=WithMyPass).add_graph(tanh_of_exp())
    assert_close(graph(X)[0], -X.exp())
    assert graph.explain().kernels == 1
    compiled = torch.compile(lambda x: x.exp().tanh(), backend=transroad.Backend(engine=WithMyPass))
    assert_close(compiled(X), X.exp())


def test_three_engines_run_as_one_model():
    class First(only(ge.ExpOp)):
        def __init__(self):
            self.set_compiler(only(ge.TanhOp)())

        def build_graph(self, module, variables, host):
            return self.last_compiler.build_graph(module, variables, host)

    graph = transroad.Session(engine=First).add_graph(tanh_of_exp())
    assert_close(graph(X)[0], -X.exp().tanh())
    whole, *parts = graph.explain().modules
    calls = [op.function.data for op in whole.walk() if isinstance(op, task.HostCallOp)]
    assert (calls, len(parts)) == (["custom0", "custom1"], 2)


def opened(engine):
    return open_engine(torch.device("cpu"), Options(engine=engine))


@pytest.mark.parametrize("seed", range(400, 416))
def test_any_split_keeps_the_meaning(seed):
    class Moody(transroad.Engine):
        def supports(self, op):
            return op.name != "func.func" and random.Random(f"{seed}{op.name}").random() < 0.5

    torch.manual_seed(0)
    graph = RandomGraph(seed)
    comparison = Comparison(graph.module, opened(Moody))
    for sizes in graph.sizes():
        comparison.check(small_integers, graph.tolerance, **sizes)


def test_a_part_gets_a_size_that_only_it_uses():
    graph = Graph()
    module = graph.finish(graph.index((2,), graph.symbol("n", 8)))
    Comparison(module, opened(only(ge.IndexOp))).check(n=5)


def test_a_part_may_return_a_numpy_view_of_working_memory():
    class Viewing(only(ge.SliceOp)):
        def build_graph(self, module, variables, host):
            def run(inputs, sizes):
                return [torch.from_numpy(inputs[0].numpy()[1:])]

            return transroad.Build(module, {"main": run})

    graph = Graph()
    module = graph.finish((-graph.tensor(4)).narrow(0, 1, 3))
    function = transroad.Session(engine=Viewing).add_graph(module)
    assert_close([function(x)[0] for x in (X, 2 * X)], [-X[1:], -2 * X[1:]])


def test_mistakes():
    class Forgetful(transroad.Engine):
        def initialize(self, place, options):
            pass

    with pytest.raises(transroad.Error, match=r"call super\(\).initialize"):
        transroad.Session(engine=Forgetful)
    with pytest.raises(transroad.Error, match="did you mean 'native'"):
        transroad.Session(engine="nativ")
    with pytest.raises(transroad.Error, match="has no compiler"):
        Forgetful().optimize_graph(tanh_of_exp())
    with pytest.raises(transroad.Error, match="a compiler is an Engine"):
        Forgetful().set_compiler("native")


USE_NUMPY = """
import torch, transroad
graph = transroad.GraphBuilder()
x, w = graph.input("x", "float32", (3, 3)), graph.variable("w", "float32", (3, 3)).read()
session = transroad.Session(engine="numpy")
product = session.add_graph(graph.finish(x @ w))
session.variables["w"].write(w := torch.randn(3, 3))
torch.testing.assert_close(product(w)[0], w @ w)
with transroad.profile() as profile:
    product(w)
print(*(row.name for row in profile.rows))
"""


@pytest.mark.slow
def test_the_example_installs_and_is_found_by_name(tmp_path):
    source = shutil.copytree(Path(__file__).parents[2] / "examples/numpy_engine", tmp_path / "src")
    options = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
    site = tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *options, "-t", site, source], check=True
    )
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path}
    output = subprocess.check_output([sys.executable, "-c", USE_NUMPY], env=environment, text=True)
    assert output.split() == ["numpy0"]
