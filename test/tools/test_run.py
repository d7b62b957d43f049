"""`transroad-run`."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch

import transroad
from helpers.onnx_models import parse_model
from helpers.training import mlp
from transroad.engine.reference import ReferenceEngine
from transroad.tools.run import FAILED, main

A, B = np.arange(6, dtype="f").reshape(3, 2), np.ones((3, 2), "f")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = parse_model("g (float[n, 2] a, float[n, 2] b) => (file) {file = Sub(a, b)}")
    onnx.save(model, "model.onnx")
    np.save("a.npy", np.asfortranarray(A.astype(">f4")))
    np.savez("both.npz", a=A, b=B)
    safetensors.numpy.save_file({"b": B}, "b é.safetensors")


def status(*arguments):
    try:
        main(arguments)
    except SystemExit as stop:
        return stop.code
    return 0


@pytest.mark.parametrize(
    "inputs", [["both.npz"], ["a=a.npy", "b=b é.safetensors"], ["a=both.npz", "b=both.npz"]]
)
def test_inputs_from_files(inputs):
    assert status("model.onnx", *(f"--input={x}" for x in inputs), "--output", "out.npz") == 0
    assert np.load("out.npz")["file"].tolist() == (A - B).tolist()


def test_seeded_inputs_and_all_that_it_can_tell(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("transroad.tools.running.BENCH_SECONDS", 0)
    options = "--shape a=5x2 --check --bench --profile p.json --report r.html --output 1.npz"
    assert status("model.onnx", *options.split()) == 0
    printed = capsys.readouterr().out
    assert all(x in printed for x in ("file: float32[5, 2]", "check file: ok", "bench: median"))
    assert json.loads((tmp_path / "p.json").read_text())["traceEvents"]
    assert "Generated code" in (tmp_path / "r.html").read_text()
    status("model.onnx", "--shape", "b=5x2", "--engine", "triton", "--output", "2.npz")
    assert np.array_equal(np.load("1.npz")["file"], np.load("2.npz")["file"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            "model.onnx --input a=a.npy",
            "'b' is missing\n  hint: the inputs are a: float32[n, 2], b:",
        ),
        ("model.onnx --input both.npz --input c=a.npy", "'c' is unknown"),
        ("model.onnx --shape a=2x3", "cannot be float32[2, 3]"),
        ("model.onnx --shape a=big", "not written like"),
        ("model.onnx --input a=model.onnx", "cannot read model.onnx"),
        ("model.onnx --input a=torn.npy", "cannot read torn.npy"),
        ("model.onnx --input a=a.pt", "other things than arrays"),
        ("model.onnx --engine fast", "unknown engine"),
        ("model.onnx --report nowhere/r.html", "cannot write"),
        ("a.npy", "not a saved Session"),
        ("missing.pt2", "is no file"),
        ("model.onnx --device meta", "holds no values"),
        ("model.onnx --report ./out.npz", "would be written twice"),
        ("model.onnx --report model.onnx", "is the model itself"),
        ("model.onnx --report LONG", "name too long"),
        ("model.onnx --input a=LONG", "name too long"),
        ("model.onnx --input c=LONG", "name too long"),
        ("LONG.pt2", "is no file"),
        ("LONG.onnx", "name too long"),
        ("LONG.mlir", "name too long"),
        ("LONG", "name too long"),
    ],
)
def test_a_failure_leaves_the_output_as_it_was(tmp_path, capsys, arguments, message):
    (tmp_path / "out.npz").write_text("old")
    (tmp_path / "torn.npy").write_bytes((tmp_path / "a.npy").read_bytes().replace(b"}", b"(", 1))
    torch.save(torch.ones(2), "a.pt")
    assert status(*arguments.replace("LONG", "x" * 300).split(), "--output", "out.npz") == 2
    assert message in capsys.readouterr().err
    assert (tmp_path / "out.npz").read_text() == "old"


def test_a_difference_sets_the_status(tmp_path, monkeypatch, capsys):
    def optimize_graph(self, module):
        (op,) = (op for op in module.walk() if op.name == "ge.sub")
        op.operands = op.operands[::-1]

    monkeypatch.setattr(ReferenceEngine, "optimize_graph", optimize_graph)
    assert status("model.onnx", "--check", "--output", "out.npz") == 1
    assert "DIFFERS" in capsys.readouterr().out
    assert not (tmp_path / "out.npz").exists()


def test_a_quantized_session_passes_its_check():
    with transroad.Session(precision="int8") as session:
        session.add_graph(torch.nn.Linear(64, 64))(torch.ones(2, 64))
        session.save("int8.transroad")
    assert status("int8.transroad", "--check") == 0


def test_programs_and_ir(tmp_path, capsys, logged):
    records = logged("torch.export.pt2_archive._package")
    sizes = ({0: torch.export.Dim("n")},)
    torch.export.save(
        torch.export.export(mlp(), (torch.ones(3, 12),), dynamic_shapes=sizes), "m.pt2"
    )
    assert status("m.pt2", "--shape", "input=7x12", "--check") == 0
    assert "float32[7, 10]" in capsys.readouterr().out
    (tmp_path / "m.pt2").rename("M.PT2")
    assert status("M.PT2", "--graph", "other") == 2
    assert "unknown graph" in capsys.readouterr().err
    assert not any("Unable to load" in x.getMessage() for x in records)
    type = "tensor<3x2xf32>"
    body = f"%y = ge.neg %x : {type} func.return %y : {type}"
    (tmp_path / "m.mlir").write_text(f"func.func @main(%x: {type}) -> {type} {{ {body} }}")
    assert status("m.mlir", "--input", "a.npy", "--output", "out.npz") == 0
    assert np.load("out.npz")["y"].tolist() == (-A).tolist()


def test_seeded_inputs_follow_a_derived_size(capsys):
    class Model(torch.nn.Module):
        def forward(self, a, b):
            return a[1::2] + b

    n, example = torch.export.Dim("n", min=2, max=9), (torch.ones(9), torch.ones(4))
    program = torch.export.export(Model(), example, dynamic_shapes=({0: 2 * n + 1}, {0: n}))
    torch.export.save(program, "m.pt2")
    with transroad.Session() as session:
        session.add_graph(program)
        session.save("saved")
    for file in ("m.pt2", "saved"):
        for shape in ("a=13", "b=6"):
            assert status(file, "--shape", shape, "--engine", "reference") == 0
            assert "float32[6]" in capsys.readouterr().out


def test_a_file_name_need_not_be_unicode(tmp_path):
    (tmp_path / "model.onnx").rename(name := "caf\udce9.onnx")
    assert status(name, "--report", "r.html", "--profile", "p.json") == 0


def test_a_saved_session_runs_without_its_source(capsys):
    model, x = mlp(), torch.randn(9, 12)
    with transroad.Session() as session:
        session.add_graph("model.onnx", "other")
        graph = session.add_graph(model, "mlp")
        for rows in (2, 3):
            graph(x[:rows])
        session.save("saved")
    assert status("saved") == 2
    assert "--graph: other, mlp" in capsys.readouterr().err
    np.save("x.npy", x)
    script = "import sys; sys.modules['transformers'] = sys.modules['onnx'] = None; "
    script += "from transroad.tools.run import main; main()"
    options = ["saved", "--graph", "mlp", "--input", "x.npy", "--output", "y.npz"]
    subprocess.run([sys.executable, "-c", script, *options], check=True)
    np.testing.assert_allclose(np.load("y.npz")["output0"], model(x).detach(), atol=1e-5)


@pytest.mark.parametrize("engine", ["native", "reference"])
def test_what_an_operator_raises_is_an_error(tmp_path, capsys, engine):
    (tmp_path / "clone.mlir").write_text(
        r"""func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
          %0 = ge.library "aten.clone.default" %x arguments "{\"args\": []}" : tensor<2xf32>
          func.return %0 : tensor<2xf32>
        }"""
    )
    assert status("clone.mlir", "--engine", engine) == FAILED
    assert "error: aten.clone.default failed: aten::clone() is missing" in capsys.readouterr().err


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("option", ["--output", "--report", "--profile"])
@pytest.mark.parametrize("name", ["a=b.npz", "./none/../a=b.npz", "soft.npz", "hard.npz"])
@pytest.mark.parametrize("given", ["a=b.npz", "a=a=b.npz", "a=soft.npz"])
def test_an_input_is_not_replaced(tmp_path, capsys, option, name, given):
    file = (tmp_path / "both.npz").rename(tmp_path / "a=b.npz")
    (tmp_path / "soft.npz").symlink_to(file)
    (tmp_path / "hard.npz").hardlink_to(file)
    before = contents(tmp_path)
    assert status("model.onnx", "--input", given, option, name) == FAILED
    assert "is an input" in capsys.readouterr().err
    assert contents(tmp_path) == before


@pytest.mark.parametrize("tensor", ["weight", "constant", "inner"])
def test_external_data_is_not_replaced(tmp_path, capsys, tensor):
    model = parse_model("""g (bool c) => (float[1] y) <float[1] weight = {1}> {
        k = Constant<value = float[1] constant {2}>()
        y = If(c) <then_branch = t () => (float[1] p) <float[1] inner = {3}> {p = Add(inner, k)},
                   else_branch = e () => (float[1] q) {q = Neg(weight)}> }""")
    constant, branch = (node.attribute[0] for node in model.graph.node)
    for x in (*model.graph.initializer, constant.t, *branch.g.initializer):
        x.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(x), x.name))
        onnx.external_data_helper.set_external_data(x, f"{x.name}.npz")
    (tmp_path / "sub").mkdir()
    onnx.save(model, "sub/m.onnx")
    before = contents(tmp_path)
    assert status("sub/m.onnx", "--output", f"sub/{tensor}.npz") == FAILED
    assert "is the model's external data" in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_the_name_of_the_output_says_its_format():
    for name in ("y.NPY", "y.safetensors", "/dev/null"):
        assert status("model.onnx", "--input", "both.npz", "--output", name) == 0
    assert np.load("y.NPY").tolist() == (A - B).tolist()
    assert safetensors.numpy.load_file("y.safetensors")["file"].tolist() == (A - B).tolist()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("y.pt", "says no format"),
        ("y", "says no format"),
        ("y.npy", "there are 2 results"),
        ("y.safetensors", "named __metadata__"),
    ],
)
def test_a_format_that_cannot_hold_the_results(tmp_path, capsys, name, message):
    model = parse_model("g (float[2] x) => (y, z) {y = Neg(x) z = Abs(x)}")
    model.graph.output[1].name = model.graph.node[1].output[0] = "__metadata__"
    onnx.save(model, "two.onnx")
    before = contents(tmp_path)
    assert status("two.onnx", "--output", name, "--report", "r.html") == FAILED
    assert message in capsys.readouterr().err
    assert contents(tmp_path) == before


@pytest.mark.parametrize("kind", ["input", "variable"])
def test_what_a_call_writes_is_checked(tmp_path, monkeypatch, capsys, kind):
    def optimize_graph(self, module):
        for op in module.walk():
            if op.name == "ge.sub":
                op.operands = op.operands[::-1]

    builder = transroad.GraphBuilder()
    x = builder.input("x", torch.float32, (4,))
    declare = builder.mutable_input if kind == "input" else builder.variable
    ref = declare("state", torch.float32, (4,))
    ref.assign(ref.read() - x)
    (tmp_path / "m.mlir").write_text(str(builder.finish(y=-x)))
    assert status("m.mlir", "--check") == 0
    assert f"check {kind} state: ok" in capsys.readouterr().out
    monkeypatch.setattr(ReferenceEngine, "optimize_graph", optimize_graph)
    assert status("m.mlir", "--check") == 1
    assert f"check {kind} state: DIFFERS" in capsys.readouterr().out


def test_results_that_are_all_nan_are_not_called_right(capsys):
    np.savez("nan.npz", a=A * np.nan, b=B)
    assert status("model.onnx", "--input", "nan.npz", "--check") == 0
    printed = capsys.readouterr().out
    assert "check file: all NaN" in printed and "ok" not in printed
