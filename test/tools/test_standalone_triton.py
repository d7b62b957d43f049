"""What `-t triton` prints runs in Triton's own interpreter, where transroad cannot be imported."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import transroad
from helpers.language_models import language_model
from helpers.region_graphs import region_graph
from helpers.tools import output_of
from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.frontends.source import only_function
from transroad.runtime.tensors.forms import TORCH_DTYPES
from transroad.support.index import evaluate

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.mlir"))
CHECK = """
import importlib, sys, torch

sys.modules.update(transroad=None, xdsl=None)
for name, (function, inputs, variables, expected) in torch.load("cases.pt").items():
    results = getattr(importlib.import_module(name), function)(*inputs, variables=variables)
    variables.pop("model.rotary_emb.inv_freq", None)  # a buffer, which the call has added
    found = results, inputs, variables
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3, msg=f"{name}: {{}}".format)
"""


def seeded(type):
    spec = spec_of(type)
    shape = [evaluate(size, dict.fromkeys(map(str, spec.shape), 19)) for size in spec.shape]
    return torch.randint(-2, 3, shape).to(TORCH_DTYPES[spec.dtype])


def case_of(module, inputs=None, variables=None):
    """A call, and what the reference engine makes of its results, inputs and variables."""
    function = only_function(module)
    inputs = inputs or [seeded(x.type) for x in function.body.block.args]
    variables = variables or {x: seeded(op.type) for x, op in ge.declared_variables(module).items()}
    with transroad.Session(engine="reference") as session:
        graph = session.add_graph(module)
        for name, value in variables.items():
            session.variables[name].write(value)
        results = graph(*(after := [x.clone() for x in inputs]))
        expected = tuple(results), after, {x: session.variables[x].read() for x in variables}
    return str(module), (function.sym_name.data, inputs, variables, expected)


def check(cases, folder):
    for number, (text, _) in enumerate(cases):
        source = output_of("transroad-opt", "-p", "compile", "-t", "triton", stdin=text)
        (folder / f"case{number}.py").write_text(source)
    torch.save({f"case{n}": call for n, (_, call) in enumerate(cases)}, folder / "cases.pt")
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", CHECK], cwd=folder, env=environment, check=True)


def test_the_examples_and_a_transformer(session, tmp_path):
    model, ids = language_model(use_cache=False).requires_grad_(False), torch.randint(3, 20, (2, 7))
    graph = session.add_graph(model, example=((ids,), {}))
    declared = ge.declared_variables(graph.ir)
    weights = {name: x for name, x in model.state_dict().items() if name in declared}
    transformer = case_of(graph.ir, [ids], weights)
    torch.testing.assert_close(transformer[1][3][0][0], model(ids).logits)
    check([*(case_of(transroad.parse(x.read_text())) for x in EXAMPLES), transformer], tmp_path)


@pytest.mark.slow
def test_branches_and_loops(tmp_path):
    check([case_of(region_graph(seed)) for seed in range(20)], tmp_path)


SHIFT = """
ge.symbol "n" typical 8
!t = tensor<?xf32, #ge.sizes<n>>
!buffer = !kernel.buffer<f32, s0>
kernel.func @shift(%a: !buffer) -> (%b: !buffer) pointwise [d0 < s0] sizes [s0 = 8] {
  %inside = kernel.within at [d0 + 1, s0] : i1
  %0 = kernel.load %a, %inside at [d0 + 1] : f32
  kernel.store %b, %0 at [d0]
}
func.func @main(%x: !t) -> !t {
  %y = kernel.call @shift %x sizes [n] : (!t) -> !t
  func.return %y : !t
}"""
CALLS = """
import importlib, torch

for number in range(4):
    for size in (5, 8, 100):
        try:
            (y,) = importlib.import_module(f"case{number}").main(torch.arange(float(size)))
            print("right" if y.tolist() == [*range(1, size), 0] else "other", end=" ")
        except ValueError as error:
            print("refused" if "not proved safe" in str(error) else error, end=" ")
    print()
"""


def test_an_edited_kernel_runs_only_at_the_sizes_where_it_is_proved_safe(tmp_path):
    edits = [
        ("", ""),
        ("[d0 + 1, s0]", "[d0 + 1, 8]"),
        ("[d0 < s0]", "[d0 < s0 - s0 floordiv 50]"),
        ("%inside at [d0 + 1]", "%inside at [d0 + 1 + 9*(s0 floordiv 50)]"),
    ]
    for number, edit in enumerate(edits):
        source = output_of("transroad-opt", "-t", "triton", stdin=SHIFT.replace(*edit))
        (tmp_path / f"case{number}.py").write_text(source)
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    lines = subprocess.check_output([sys.executable, "-c", CALLS], cwd=tmp_path, env=environment)
    assert [line.split() for line in lines.decode().splitlines()] == [
        ["right", "right", "right"],
        ["refused", "right", "other"],
        ["refused", "right", "refused"],
        ["right", "right", "refused"],
    ]
