"""Models go into `transroad-opt`, and what comes out after any pass runs."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional

import transroad
from helpers.tools import after_each_pass, output_of
from transroad.tools.run import FAILED


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def results_of(text, *flags):
    output_of("transroad-run", "-", "--input=in.npz", "--output=out.npz", *flags, stdin=text)
    return {name: torch.from_numpy(x) for name, x in np.load("out.npz").items()}


@pytest.mark.parametrize(
    ("target", "engine"),
    [
        ("avx2", "native"),
        ("sm_90", "reference"),
        pytest.param("sm_90", "native", marks=pytest.mark.slow),
        pytest.param("sm_90", "triton", marks=pytest.mark.slow),
        pytest.param("avx512", "triton", marks=pytest.mark.slow),
    ],
)
def test_a_convolution_with_an_assigned_filter(target, engine):
    build = transroad.GraphBuilder()
    x = build.input("x", torch.float32, (2, 17, 6, 6))
    w = build.variable("w", torch.float32, (20, 17, 3, 3))
    before = build.conv(x, w.read().transdata("FRACTAL_Z"), padding=1)
    w.assign(w.read() * 2 + 1)
    after = build.conv(x, w.read().transdata("FRACTAL_Z"), padding=1)
    x, w = torch.randn(2, 17, 6, 6), torch.randn(20, 17, 3, 3)
    np.savez("in.npz", x=x)
    np.savez("w.npz", w=w)
    filters = {"before": w, "after": w * 2 + 1}
    expected = {name: functional.conv2d(x, w, padding=1) for name, w in filters.items()}
    steps = dict(after_each_pass(str(build.finish(before=before, after=after)), target))
    assert {"fuse-variables", "fuse", "plan-memory"} <= steps.keys()
    for name, text in steps.items():
        found = results_of(text, "--weights=w.npz", "--engine", engine, "--check")
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4, msg=f"after {name}")


@pytest.mark.slow
@pytest.mark.parametrize("target", ["avx2", "sm_90"])
def test_minilm(target):
    hub = pytest.importorskip("huggingface_hub")
    path = hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = np.random.default_rng(0).integers(1000, 9000, (2, 13))
    mask = (np.arange(13) < [[13], [9]]).astype(np.int64)
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
    np.savez("in.npz", **inputs)
    (expected,) = onnxruntime.InferenceSession(path).run(None, inputs)
    for name, text in after_each_pass(output_of("transroad-opt", path), target):
        found = results_of(text, "--weights", path)["last_hidden_state"]
        np.testing.assert_allclose(found, expected, atol=1e-4, err_msg=f"after {name}")


class Model(nn.Module):
    """Its text must keep a result's name, a constant, and a buffer that no state dict has."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32)
        self.second.weight = self.first.weight
        self.register_buffer("ramp", torch.linspace(0, 1, 32), persistent=False)

    def forward(self, x):
        y = self.second(self.first(x).relu()) * self.ramp
        return {"scores": y[:, :3] + torch.tensor([1.5, -2.0, 3.0])}


@pytest.mark.parametrize("name", ["model.pt2", "model.transroad", "model.mlir"])
def test_the_text_is_complete(name):
    model, x = Model().eval().requires_grad_(False), torch.randn(4, 32)
    torch.export.save(torch.export.export(model, (x,)), "model.pt2")
    with transroad.Session() as session:
        graph = session.add_graph(model, example=((x,), {}))
        session.save("model.transroad")
        Path("model.mlir").write_text(str(graph.ir))
    weights = {name: x for name, x in model.state_dict().items() if name != "second.weight"}
    safetensors.torch.save_file(weights, "w.st")
    np.savez("in.npz", x=x)
    for passes in ("", "compile"):
        text = output_of("transroad-opt", name, "-p", passes)
        torch.testing.assert_close(results_of(text, "--weights=w.st"), model(x))


def test_the_ir_of_a_graph_has_the_sessions_names(session):
    model, x = Model().eval().requires_grad_(False), torch.randn(4, 32)
    graph = session.add_graph(model, prefix="a.", example=((x,), {}))
    again = session.add_graph(transroad.parse(str(graph.ir)), share=True)
    session.variables["a.first.bias"].write(model.first.bias.add_(1))
    torch.testing.assert_close(again(x)["scores"], model(x)["scores"])


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_quantized_ir_resumes(precision):
    model, x = nn.Linear(256, 256).requires_grad_(False), torch.randn(4, 256)
    with transroad.Session(precision=precision) as session:
        graph = session.add_graph(model)
        expected, texts = graph(x), [str(graph.ir), str(graph.explain().modules[0])]
        session.save("model.transroad")
    np.savez("in.npz", input=x)
    np.savez("w.npz", **model.state_dict())
    for text in (*texts, output_of("transroad-opt", "model.transroad")):
        (found,) = results_of(text, "--weights=w.npz").values()
        torch.testing.assert_close(found, expected)


def test_variables_that_are_left_at_zero_are_pointed_out(capsys):
    output_of("transroad-run", Path(__file__).parents[2] / "examples/variables.mlir")
    assert "variables left at zero: 'w', 'steps'" in capsys.readouterr().err


DOUBLING = """
func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  %y = ge.add %x, %x : tensor<8xf32>
  func.return %y : tensor<8xf32>
}"""


@pytest.mark.parametrize("engine", ["native", "triton", "reference"])
def test_an_edited_kernel_runs_if_it_is_in_bounds(engine, capsys):
    np.savez("in.npz", x=(x := torch.randn(8)))
    text = output_of("transroad-opt", "-p", "fuse", stdin=DOUBLING).replace("addf", "mulf")
    load = next(line for line in text.splitlines() if "kernel.load" in line)

    def loading(offset):
        return text.replace(load, load.replace("d0", offset))

    (found,) = results_of(loading("7 - d0"), "--engine", engine).values()
    torch.testing.assert_close(found, x.flip(0) ** 2)
    for offset in ("d0 + 1", "d0 - 1", "1000000*d0"):
        with pytest.raises(SystemExit, match=str(FAILED)):
            results_of(loading(offset), "--engine", engine)
        assert "kernel.load in @" in capsys.readouterr().err
