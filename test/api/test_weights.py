"""`weights=` reads safetensors files into a module on the meta device."""

import copy

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import transroad
from helpers.language_models import assert_generates_alike, language_model, prompts
from transroad.runtime.tensors import lazy


def small():
    return nn.Sequential(nn.Linear(40, 700), nn.BatchNorm1d(700), nn.Linear(700, 3)).eval()


def on_meta(model):
    return copy.deepcopy(model).to("meta")


@pytest.fixture
def saved(tmp_path):
    model = small()
    model[1].running_mean.normal_()
    save_file(model.state_dict(), tmp_path / "model é.safetensors")
    return model, tmp_path / "model é.safetensors"


def test_large_tensors_go_a_few_rows_at_a_time(session, saved, tmp_path, monkeypatch):
    monkeypatch.setattr(lazy, "PIECE_BYTES", 9000)
    (model, path), x = saved, torch.randn(32, 40)
    graph = session.add_graph(on_meta(model), weights=path)
    torch.testing.assert_close(graph(x), model(x))
    assert session.variables["0.weight"].road
    session.save(tmp_path / "saved")
    for each in (session, transroad.load(tmp_path / "saved")):
        torch.testing.assert_close(each.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_shards_of_a_tied_model_with_rotary_buffers(tmp_path):
    model = language_model(tie_word_embeddings=True)
    model.generation_config.repetition_penalty = 3.0
    model.save_pretrained(tmp_path, max_shard_size="30KB")
    with torch.device("meta"):
        empty = type(model)(model.config)
    session = transroad.Session(engine="reference")
    assert_generates_alike(session.add_generator(empty, weights=tmp_path), model, prompts(4))
    held = session.variable_bytes
    session.add_graph(empty)
    session.add_graph(empty, weights=tmp_path)
    assert session.variable_bytes == held


def test_other_files_under_another_prefix_are_other_variables(session, saved, tmp_path):
    (model, path), other = saved, small().bfloat16()
    save_file(other.state_dict(), tmp_path / "other.safetensors")
    empty = on_meta(model)
    session.add_graph(empty, weights=path)
    session.add_graph(empty, prefix="other.", weights=tmp_path / "other.safetensors")
    assert session.variables["other.0.weight"].read().equal(other[0].weight.float())
    assert session.variables["0.weight"].read().equal(model[0].weight)


def test_a_step_makes_the_module_live(session, saved):
    def loss_fn(model, x):
        return model(x).square().mean()

    (model, path), x = saved, torch.randn(5, 40)
    empty = on_meta(model)
    optimizer = torch.optim.SGD(empty.parameters(), lr=0.1)
    session.add_train_step(empty, loss_fn, optimizer, weights=path)(x)
    loss_fn(model, x).backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    torch.testing.assert_close(empty.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda path: path.unlink(), "cannot read .*No such file"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "cannot read"),
        (lambda path: save_file({"0.weight": torch.ones(700, 40)}, path), "no tensor for '0.bias'"),
        (lambda path: save_file({"0.weight": torch.ones(2)}, path), r"and float32\[2\] in"),
    ],
)
def test_wrong_files_are_refused_and_nothing_changes(session, saved, change, message):
    model, path = saved
    change(path)
    with pytest.raises(transroad.Error, match=message):
        session.add_graph(on_meta(model), weights=path)
    assert not session.variables


def test_tied_tensors_that_differ_in_the_file_are_refused(session, tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    model[1].weight = model[0].weight
    with pytest.raises(transroad.Error, match=r"ties '1\.weight' to a tensor that differs"):
        session.add_graph(model, weights=tmp_path)


def test_tensors_that_the_model_lacks_give_a_warning(session, saved):
    model, path = saved
    with pytest.warns(RuntimeWarning, match="no use for 2 tensors"):
        session.add_graph(on_meta(model)[:2], weights=path.parent)
