"""A saved step resumes exactly."""

import pytest
import torch
from torch import optim
from torch.testing import assert_close

import transroad
from helpers.training import MODELS, loss_fn, mlp, over_all, points


def variables(session):
    return {name: x.read() for name, x in session.variables.items()}


@pytest.mark.parametrize(
    ("model", "optimizer", "accumulate"), [("cnn", "momentum", 1), ("transformer", "adamw", 2)]
)
def test_it_goes_on_bit_for_bit(session, tmp_path, model, optimizer, accumulate):
    make, batch = MODELS[model]
    model = make()
    settings = {"prefix": "m.", "max_grad_norm": 0.5, "accumulate": accumulate}
    step = session.add_train_step(model, loss_fn, over_all(optimizer)(model), "step", **settings)
    for _ in range(3):
        step(*batch())
    step.optimizer.param_groups[0]["lr"] *= 0.5
    session.save(tmp_path / "checkpoint")
    loaded = transroad.load(tmp_path / "checkpoint")
    resumed = loaded.graphs["step"]
    assert type(resumed.optimizer) is type(step.optimizer)
    schedules = [optim.lr_scheduler.ExponentialLR(x.optimizer, 0.5) for x in (step, resumed)]
    for _ in range(3):
        x, y = batch()
        assert resumed(x, y=y).item() == step(x, y).item()
        for schedule in schedules:
            schedule.step()
    assert_close(variables(loaded), variables(session), atol=0, rtol=0)
    assert loaded.state_dict().keys() == session.state_dict().keys()
    for each in (step, resumed):
        each.write_back()
    ours, theirs = (x.optimizer.state_dict() for x in (resumed, step))
    assert_close(ours["state"], theirs["state"], atol=0, rtol=0)
    assert ours["param_groups"] == theirs["param_groups"]


def test_frozen_parameters_stay_so_and_others_can_be_frozen(session, tmp_path):
    model = mlp()
    model[0].bias.requires_grad_(False)
    session.add_train_step(model, loss_fn, over_all("adam")(model), "step")(*points())
    session.save(tmp_path / "checkpoint")
    loaded = transroad.load(tmp_path / "checkpoint")
    step, before = loaded.graphs["step"], loaded.state_dict()
    weight, bias, *_ = step.optimizer.param_groups[0]["params"]
    weight.requires_grad_(False)
    step(*points())
    moved = [name for name, x in loaded.state_dict().items() if not x.equal(before[name])]
    assert moved == ["2.weight", "2.bias"]
    bias.requires_grad_(True)
    with pytest.raises(transroad.Error, match=r"no gradient for '0\.bias'"):
        step(*points())


def test_a_saved_step_names_no_device(tmp_path):
    def loss_fn(model, x):
        return (model(x) * torch.rand(4, device=x.device)).sum()

    model, session = (
        torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout()),
        transroad.Session(),
    )
    session.add_train_step(model, loss_fn, torch.optim.SGD(model.parameters()))(torch.ones(3, 4))
    session.save(tmp_path / "step")
    saved = (tmp_path / "step").read_bytes()
    assert saved.count(b"device") >= 2 and b"cpu" not in saved
