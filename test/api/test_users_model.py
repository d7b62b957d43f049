"""`torch.compile` sees every write to a model, and leaves the model as it was."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn, randn
from torch.testing import assert_close

import transroad


def network():
    return nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Linear(7, 3)).eval()


def step(model, kind, **settings):
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    kind(model.parameters(), lr=0.1, **settings).step()


def update_statistics(model):
    model.train()(randn(9, 5) + 3)
    model.eval()


def write_from_another_process(model):
    memory = model.share_memory()[0].weight.detach().numpy()
    child = torch.multiprocessing.get_context("fork").Process(target=memory.fill, args=[0.75])
    child.start()
    child.join()


def writes(model):
    layer, early_alias = model[0], model[0].weight.data
    optimizers = torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.Adagrad
    return {
        "in place": lambda: layer.weight.mul_(2),
        "view": lambda: layer.weight[1].add_(1),
        "detach": lambda: layer.weight.detach().neg_(),
        "out=": lambda: torch.add(layer.bias, 1, out=layer.bias),
        "init": lambda: nn.init.normal_(layer.weight),
        "load_state_dict": lambda: model.load_state_dict(network().state_dict()),
        "optimizer": partial(step, model, torch.optim.SGD, foreach=False),
        "foreach": partial(step, model, torch.optim.Adam, foreach=True),
        **{f"fused {x.__name__}": partial(step, model, x, fused=True) for x in optimizers},
        "statistics": partial(update_statistics, model),
        "data": lambda: layer.weight.data.mul_(2),
        "row of data": lambda: layer.weight.data.__setitem__(3, 0),
        "early alias": lambda: early_alias.add_(1),
        "storage": lambda: layer.weight.untyped_storage().fill_(0),
        "new data": lambda: setattr(layer.weight, "data", randn(7, 5)),
        "to": lambda: model.to(torch.bfloat16).to(torch.float32),
        "assign": lambda: model.load_state_dict(network().state_dict(), assign=True),
        "swap": lambda: torch.utils.swap_tensors(layer.weight, nn.Parameter(randn(7, 5))),
        "numpy": lambda: layer.weight.detach().numpy().fill(0.25),
        "dlpack": lambda: torch.from_dlpack(np.from_dlpack(layer.weight.detach())).add_(1),
        "process": partial(write_from_another_process, model),
    }


@pytest.mark.parametrize("engine", ["native", "triton"])
@torch.no_grad()
def test_each_kind_of_write_is_seen_with_no_new_build(engine):
    model, x, backend = network(), randn(4, 5), transroad.Backend(engine=engine, strict=True)
    fast = torch.compile(model, backend=backend)
    answer = fast(x)
    for name, write in writes(model).items():
        write()
        old, answer = answer, fast(x)
        assert not torch.equal(old, answer), name
        assert_close(answer, model(x), msg=name)
        assert backend.report().builds == 1, name


@torch.inference_mode()
def test_a_write_to_a_weight_made_in_inference_mode_is_seen():
    model, x, backend = network(), randn(4, 5), transroad.Backend(strict=True)
    fast = torch.compile(model, backend=backend)
    for _ in range(2):
        assert_close(fast(x), model(x))
        model[0].weight.mul_(2)
    assert backend.report().builds == 1


@torch.no_grad()
def test_a_compiled_model_can_be_saved_copied_and_converted(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    model, x = network(), randn(4, 5)
    original, places = (
        copy.deepcopy(model),
        [(p.data_ptr(), p.stride()) for p in model.parameters()],
    )
    fast = torch.compile(model, backend="transroad")
    fast(x)
    assert [(p.data_ptr(), p.stride()) for p in model.parameters()] == places
    safetensors.save_file(model.state_dict(), tmp_path / "weights")
    assert_close(safetensors.load_file(tmp_path / "weights"), original.state_dict(), rtol=0, atol=0)
    assert_close(copy.deepcopy(fast)(x), original(x))
    assert_close(fast.double()(x.double()), original.double()(x.double()))


def test_threads_may_call_the_compiled_and_the_eager_model():
    model, inputs = network().requires_grad_(False), randn(32, 4, 5).unbind()
    fast = torch.compile(model, backend="transroad")
    fast(inputs[0])
    with ThreadPoolExecutor(4) as pool:
        ours, theirs = zip(*pool.map(lambda x: (fast(x), model(x)), inputs), strict=True)
    assert_close(ours, theirs)


@pytest.mark.parametrize("training", [False, True])
def test_a_deleted_model_is_freed(training):
    model = network().train(training).requires_grad_(training)
    weight = weakref.ref(model[0].weight.untyped_storage())
    torch.compile(model, backend="transroad")(randn(4, 5))
    del model
    gc.collect()
    assert weight() is None
