"""The file is whole or refused, and runs no code."""

import os
import random
import signal
import time
from functools import reduce
from operator import getitem

import pytest
import safetensors
import safetensors.torch
import torch
from torch import nn

import transroad
from helpers import archives


@pytest.fixture
def saved(session, tmp_path):
    class Model(nn.Linear):
        def forward(self, x):
            return super().forward(x).lgamma()

    session.add_graph(Model(2, 2), example=((torch.ones(1, 2),), {}))
    session.save(tmp_path / "saved")
    return tmp_path / "saved"


def test_safetensors_reads_the_variables(session, saved):
    tensors = safetensors.torch.load_file(saved)
    assert tensors["variable/weight"].equal(session.variables["weight"].read())


def test_a_cut_file_says_so(saved):
    whole = saved.read_bytes()
    for size in (0, 5, 9, 12, 40, 700, len(whole) - 300, len(whole) - 1):
        saved.write_bytes(whole[:size])
        with pytest.raises(transroad.Error, match="is cut short"):
            transroad.load(saved)


def test_any_changed_byte_is_found(saved):
    whole = saved.read_bytes()
    for position in [*range(24), *random.Random(0).sample(range(len(whole)), 300)]:
        saved.write_bytes(whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :])
        # A changed digit may give the header of a longer file, or of a later version.
        with pytest.raises(transroad.Error, match=r"has been altered|is cut short|is newer"):
            transroad.load(saved)
    saved.write_bytes(whole + b"more")
    with pytest.raises(transroad.Error, match="has been altered"):
        transroad.load(saved)


def test_newer_and_foreign_files(saved):
    saved.write_bytes(saved.read_bytes().replace(b'"version":"2"', b'"version":"3"'))
    with pytest.raises(transroad.Error, match=r"is newer .* version is 3"):
        transroad.load(saved)
    for write in (torch.save, safetensors.torch.save_file):
        write({"w": torch.ones(3)}, saved)
        with pytest.raises(transroad.Error, match="is not a saved Session"):
            transroad.load(saved)
    with pytest.raises(transroad.Error, match="cannot read"):
        transroad.load(saved.with_name("missing"))


@pytest.mark.parametrize(
    "operator",
    [
        "aten.from_file.default",
        "load_library",
        "aten._print.default",
        "aten.as_strided.default",
        "aten.add_.Tensor",
        "aten.lgamma.default.__call__",
    ],
)
def test_it_may_name_only_harmless_operators(saved, operator):
    manifest, tensors = archives.read(saved)
    key = manifest["graphs"][0]["traces"][0]["ir"]
    text = tensors[key].numpy().tobytes().replace(b"aten.lgamma.default", operator.encode())
    tensors = {name: x.clone() for name, x in tensors.items()}
    archives.write(saved, manifest, tensors | {key: torch.tensor([*text], dtype=torch.uint8)})
    with pytest.raises(transroad.Error, match=f"operator '{operator}'"):
        transroad.load(saved)


def test_a_variable_without_a_name(saved):
    manifest, tensors = archives.read(saved)
    manifest["variables"].append(manifest["variables"][0] | {"names": {}})
    archives.write(saved, manifest, {name: x.clone() for name, x in tensors.items()})
    with pytest.raises(transroad.Error, match="has been altered"):
        transroad.load(saved)


@pytest.mark.parametrize(
    ("path", "value", "problem"),
    [
        ("order", ["weight"], "does not list each variable"),
        ("variables 0 has_value", 1, r"variables\[0\].has_value cannot be 1"),
        ("variables 0 names weight", "other", "cannot be 'other'"),
        ("variables 0 first_value", "first/9", "no tensor 'first/9'"),
        ("graphs 0", {"name": "graph0"}, "lacks the key 'traces'"),
        ("graphs 0 traces", [], "has no trace"),
        ("graphs 0 variables", {"weight": "weight"}, "no variable 'bias'"),
        ("graphs 0 variables bias", "other", "no variable 'other'"),
        ("graphs 0 traces 0 ir", "variable/bias", "is not text"),
        ("graphs 0 traces 0 outputs", [], "inputs and outputs that are listed"),
        ("graphs 0 traces 0 call 0 name", 3, "name cannot be 3"),
        ("graphs 0 traces 0 fixed", {"y": "variable/bias"}, "no input 'y'"),
        ("graphs 0 traces 0 rules is_new", True, "unknown key 'is_new'"),
    ],
)
def test_a_manifest_is_checked_field_by_field(saved, path, value, problem):
    manifest, tensors = archives.read(saved)
    *parents, last = (int(key) if key.isdigit() else key for key in path.split())
    reduce(getitem, parents, manifest)[last] = value
    archives.write(saved, manifest, {name: x.clone() for name, x in tensors.items()})
    with pytest.raises(transroad.Error, match=f"has been altered: .*{problem}"):
        transroad.load(saved)


def test_a_snapshot_is_restored_only_into_an_empty_session(session, saved):
    snapshot, x = session.snapshot(), torch.ones(1, 2)
    expected = session.graphs["graph0"](x)
    session.variables["bias"].write(torch.ones(2))
    with transroad.Session() as other:
        other.restore(snapshot)
        assert other.graphs["graph0"](x)[0].equal(expected)
        with pytest.raises(transroad.Error, match="only an empty Session"):
            other.restore(snapshot)


def test_a_weight_of_another_shape(saved):
    manifest, tensors = archives.read(saved)
    tensors = {name: x.clone() for name, x in tensors.items()}
    archives.write(saved, manifest, tensors | {"variable/bias": torch.ones(1)})
    with pytest.raises(transroad.Error, match=r"cannot load .* takes the variable 'bias' for"):
        transroad.load(saved)


def saved_step(session, path, accumulate):
    model = nn.Embedding(9, 2, sparse=True)
    optimizer = torch.optim.SGD(model.parameters())
    session.add_train_step(
        model, lambda model, x: model(x).sum(), optimizer, "step", accumulate=accumulate
    )(torch.arange(4))
    session.save(path)
    manifest, tensors = archives.read(path)
    return manifest, {name: x.clone() for name, x in tensors.items()}


@pytest.mark.parametrize(("accumulate", "state"), [(1, "slot"), (2, "grad.step")])
def test_state_of_another_shape_is_never_run(session, tmp_path, accumulate, state):
    manifest, tensors = saved_step(session, path := tmp_path / "saved", accumulate)
    key = f"variable/optimizer.weight.{state}"
    archives.write(path, manifest, tensors | {key: tensors[key][:1].clone()})
    with transroad.load(path) as loaded, pytest.raises(transroad.Error, match=rf"{state}' for"):
        loaded.graphs["step"](torch.arange(4))


def test_a_step_resumes_only_where_one_can_be(session, tmp_path):
    manifest, tensors = saved_step(session, path := tmp_path / "saved", accumulate=2)
    step = manifest["graphs"][0]["step"]
    for change in ({"calls": 2}, {"calls": -1}, {"calls": 0.5}, {"waiting": ["bias"]}):
        manifest["graphs"][0]["step"] = step | change
        archives.write(path, manifest, tensors)
        with pytest.raises(transroad.Error, match="has been altered"):
            transroad.load(path)


def test_a_step_has_only_an_optimizer_that_pytorch_takes(session, tmp_path):
    manifest, tensors = saved_step(session, path := tmp_path / "saved", accumulate=1)
    step = manifest["graphs"][0]["step"]
    groups = [], [{}], [{"params": ["bias"]}], step["groups"] * 2
    for change in ({"kind": "LBFGS"}, {"trained": ["bias"]}, *({"groups": x} for x in groups)):
        manifest["graphs"][0]["step"] = step | change
        archives.write(path, manifest, tensors)
        with pytest.raises(transroad.Error, match="has been altered"):
            transroad.load(path)


def test_a_save_keeps_a_link_and_permissions(session, saved):
    saved.chmod(0o640)
    (link := saved.with_name("link")).symlink_to(saved)
    session.save(link)
    assert (link.is_symlink(), saved.stat().st_mode & 0o777) == (True, 0o640)
    with pytest.raises(transroad.Error, match="cannot write"):
        session.save(saved.parent / "missing" / "file")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_killing_a_save_leaves_a_whole_file(tmp_path):
    path, chance = tmp_path / "saved", random.Random(0)
    versions = [{"w": torch.full([1 << 14], float(value))} for value in range(2)]
    archives.write(path, {}, versions[0])
    for _ in range(30):
        if not (child := os.fork()):
            try:
                while True:
                    for tensors in versions:
                        archives.write(path, {}, tensors)
            finally:
                os._exit(1)
        time.sleep(chance.uniform(0.002, 0.03))
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        assert archives.read(path)[1]["w"].unique().tolist() in ([0], [1])
