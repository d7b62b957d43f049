"""A module and its optimizer read and write through to the Session that trains them."""

import copy
import gc
import io
import pickle
import threading
import warnings

import pytest
import safetensors.torch
import torch
from torch import nn, optim
from torch._subclasses.fake_tensor import FakeTensorMode, in_kernel_invocation_manager

import transroad
from helpers.training import assert_close, loss_fn, mlp, points, stock_step
from transroad.runtime.variables.store import Store

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Pair:
    """A step, and its twin in plain PyTorch."""

    def __init__(self, make=mlp, session=None, **settings):
        self.session = session or transroad.Session(engine="reference")
        self.model, self.twin = (model := make()), copy.deepcopy(model)
        self.optimizer, self.theirs = (optim.Adam(x.parameters(), 0.01) for x in self.models)
        self.step = self.session.add_train_step(model, loss_fn, self.optimizer, **settings)
        self.train()

    @property
    def models(self):
        return self.model, self.twin

    def train(self):
        batches = [points() for _ in range(self.step._recipe.accumulate)]
        losses = [self.step(*batch) for batch in batches]
        assert_close(losses, stock_step(self.twin, self.theirs, *batches))

    def assert_alike(self):
        self.train()
        assert_close(self.model.state_dict(), self.twin.state_dict())
        assert_close(*(x.state_dict()["state"] for x in (self.optimizer, self.theirs)))


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


DOUBLED = torch.jit.CompilationUnit("def doubled(x):\n  return 2 * x\n").doubled


def through_dlpack(x):
    return torch.from_dlpack(torch.utils.dlpack.to_dlpack(x))


READS = {
    "checkpoint": lambda model: through_a_file(model.state_dict()),
    "parameters": lambda model: through_a_file(dict(model.named_parameters())),
    "safetensors": lambda model: safetensors.torch.load(safetensors.torch.save(model.state_dict())),
    "deepcopy": lambda model: copy.deepcopy(model).state_dict(),
    "pickle": lambda model: pickle.loads(pickle.dumps(model)).state_dict(),
    "call": lambda model: model(torch.ones(1, model[0].in_features)),
    "vector": lambda model: nn.utils.parameters_to_vector(model.parameters()),
    "foreach": lambda model: torch._foreach_norm([*model.parameters()]),
    "as data": lambda model: [torch.Tensor(x).clone() for x in model.parameters()],
    "torchscript": lambda model: DOUBLED(model[0].weight),
    "jit.trace": lambda model: torch.jit.trace(model, points()[0]).state_dict(),
    "numpy": lambda model: torch.tensor(model[0].weight.detach().numpy()),
    "export": lambda model: (
        torch.export.export(model, (torch.ones(1, model[0].in_features),)).state_dict
    ),
}


@pytest.mark.parametrize("name", READS)
def test_reading_gives_the_sessions_values(name):
    pair = Pair()
    for _ in range(2):
        assert_close(*map(READS[name], pair.models))
        pair.train()


@pytest.mark.parametrize("read", [DOUBLED, torch.Tensor, torch.tensor, through_dlpack])
def test_what_bypasses_a_kept_reference_gets_no_old_values(read):
    pair = Pair()
    weight = pair.model[0].weight
    pair.train()
    warnings.filterwarnings("ignore", "To copy construct")
    with pytest.raises((transroad.Error, RuntimeError)):
        read(weight) + 1
    assert_close(read(weight.detach()), read(pair.twin[0].weight.detach()))


def test_a_step_may_be_collected_in_the_midst_of_another_trace():
    pair = Pair()
    pair.train()
    with (mode := FakeTensorMode()), in_kernel_invocation_manager(mode):
        drop(pair)
    assert_close(pair.model.state_dict(), pair.twin.state_dict())


def test_a_replaced_parameter_starts_with_no_state():
    pair = Pair()
    for model, optimizer in zip(pair.models, (pair.optimizer, pair.theirs), strict=True):
        model[0].weight = optimizer.param_groups[0]["params"][0] = nn.Parameter(
            -model[0].weight.data
        )
    for _ in range(2):
        pair.train()


def test_what_wants_gradients_outside_the_model_gets_them(session):
    def loss(model, x, y):
        return loss_fn(model, x * gain, y)

    model, (x, y), gain = mlp(), points(), torch.ones((), requires_grad=True)
    expected = torch.autograd.grad(loss(model, x.requires_grad_() * 2, y), (x, gain))
    session.add_train_step(model, loss, optim.SGD(model.parameters()))(x * 2, y)
    assert_close((x.grad, gain.grad), expected)


def test_a_loop_that_drops_every_gradient_is_refused():
    pair = Pair(accumulate=2)
    with pytest.raises(transroad.Error, match="dropped the gradients 8 times"):
        for _ in range(9):
            pair.optimizer.zero_grad()
            pair.step(*points())


def test_a_copy_needs_nothing_of_transroad():
    pair = Pair()
    assert b"transroad" not in pickle.dumps((pair.model, pair.optimizer))
    pair.train()
    assert {type(x) for x in copy.deepcopy(pair.model).parameters()} == {nn.Parameter}


@torch.no_grad()
def test_torch_compile_sees_each_step():
    with torch.enable_grad():
        pair = Pair()
    backend, x = transroad.Backend(), points()[0]
    fast = torch.compile(pair.model, backend=backend, fullgraph=True)
    for _ in range(3):
        assert_close(fast(x), pair.twin(x))
        with torch.enable_grad():
            pair.train()
    assert backend.report().builds == 1


WRITES = {
    "in place": lambda model: model[0].weight.clamp_(-0.1, 0.1),
    "data": lambda model: model[0].weight.data.mul_(2),
    "new data": lambda model: setattr(model[0].weight, "data", model[0].weight * 2),
    "numpy": lambda model: model[0].bias.detach().numpy().fill(0.5),
    "load": lambda model: model.load_state_dict({k: -x for k, x in model.state_dict().items()}),
    "there and back": lambda model: model.bfloat16().float(),
}


@pytest.mark.parametrize("name", WRITES)
def test_writing_reaches_every_graph(name):
    pair = Pair()
    graph, x = pair.session.add_graph(pair.model), points()[0]
    with torch.no_grad():
        for model in pair.models:
            WRITES[name](model)
        assert_close(graph(x), pair.twin(x))
    pair.assert_alike()


def test_an_alias_that_is_kept_follows_and_can_be_written():
    pair = Pair()
    ours, theirs = (model[0].weight.data for model in pair.models)
    for _ in range(2):
        pair.train()
        assert_close(ours, theirs)
        ours.mul_(0.5), theirs.mul_(0.5)
    pair.assert_alike()


def test_a_buffer_that_is_replaced_is_taken():
    pair = Pair(lambda: nn.Sequential(nn.BatchNorm1d(mlp()[0].in_features), mlp()))
    for model in pair.models:
        model[0].running_mean = torch.full_like(model[0].running_mean, 3)
    pair.train()
    assert_close(*(x[0].running_mean for x in pair.models))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.double(), r"is float64\[.*but its step has float32"),
        (lambda model: setattr(model[0], "bias", None), "'0.bias' is gone"),
        (lambda model: model[0].__init__(*reversed(model[0].weight.shape)), "the model lacks"),
    ],
)
def test_a_module_that_has_become_another_is_refused(change, message):
    change((pair := Pair()).model)
    with pytest.raises(transroad.Error, match=message):
        pair.step(*points())


def test_the_optimizers_state_can_be_saved_loaded_and_changed():
    pair = Pair()
    old = through_a_file(pair.optimizer.state_dict())
    pair.train()
    for model, optimizer in zip(pair.models, (pair.optimizer, pair.theirs), strict=True):
        optimizer.load_state_dict(copy.deepcopy(old))
        optimizer.state[model[0].weight]["exp_avg"].zero_()
        del optimizer.state[model[0].bias]
    pair.assert_alike()


@pytest.mark.parametrize("owner", ["model", "optimizer"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad_drops_what_has_accumulated(owner, set_to_none):
    pair = Pair(accumulate=2)
    pair.step(*(batch := points()))
    pair.theirs.zero_grad()
    (loss_fn(pair.twin, *batch) / 2).backward()
    assert_close(*([x.grad for x in model.parameters()] for model in pair.models))
    getattr(pair, owner).zero_grad(set_to_none)
    pair.assert_alike()
    assert all(x.grad is None for x in pair.model.parameters())


def test_a_step_that_nobody_looks_at_copies_nothing(monkeypatch):
    pair = Pair()
    pair.train()
    monkeypatch.setattr(Store, "read_as_stored", lambda *_: pytest.fail("a variable is read"))
    pair.optimizer.zero_grad(), pair.model.zero_grad(), pair.model.train(), pair.train()
    moments = [x for state in pair.optimizer.state.values() for x in state.values()]
    copies = pair.step._state.copies
    assert {copies.find(x).memory.untyped_storage().nbytes() for x in moments} == {4}
    monkeypatch.undo()


def drop(pair):
    del pair.session, pair.step
    gc.collect()


ENDS = {
    "write_back": lambda pair: pair.step.write_back(),
    "remove_graph": lambda pair: pair.session.remove_graph(pair.step),
    "close": lambda pair: pair.session.close(),
    "drop": drop,
}


@pytest.mark.parametrize("name", ENDS)
def test_each_end_leaves_them_plain_and_up_to_date(name):
    ENDS[name](pair := Pair(session=transroad.Session()))
    states = [
        [x for state in each.state.values() for x in state.values()]
        for each in (pair.optimizer, pair.theirs)
    ]
    assert {type(x) for x in pair.model.parameters()} == {nn.Parameter}
    assert {type(x) for x in states[0]} == {torch.Tensor}
    assert_close(([*pair.model.parameters()], states[0]), ([*pair.twin.parameters()], states[1]))


def test_two_sessions_take_turns_at_one_module():
    pair = Pair()
    steps = pair.step, transroad.Session().add_train_step(pair.model, loss_fn, pair.optimizer)
    for pair.step in steps * 2:
        pair.train()
    pair.assert_alike()


def test_another_thread_sees_real_tensors_while_the_loss_is_traced(session):
    def looking(model, x, y):
        thread = threading.Thread(target=seen)
        thread.start(), thread.join()
        return loss_fn(model, x, y)

    class Seen(list):
        def __call__(self):
            assert_close(model.state_dict(), before)
            done.set()

    model, seen, done = mlp(), Seen(), threading.Event()
    before = copy.deepcopy(model.state_dict())
    session.add_train_step(model, looking, optim.SGD(model.parameters()))(*points())
    assert done.is_set()


@pytest.mark.parametrize("is_added_training", [False, True])
def test_a_step_follows_its_module_but_keeps_training_mode(session, is_added_training):
    def drops():
        return bool(step(*batch) != step(*batch))

    model, batch = nn.Sequential(nn.Dropout(), mlp()).train(is_added_training), points()
    step = session.add_train_step(model, loss_fn, optim.SGD(model.parameters(), lr=0))
    for mode in (False, True, False):
        model.train(mode)
        assert drops() == (mode or is_added_training)
    model.train()[0].eval()
    assert not drops()
