"""Sequences of what a user does around a training step, against a twin in plain PyTorch.

Nothing is compared unless an action reads it, since to read a module brings it up to date.
"""

import copy
import gc
import io
import pickle
import random
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import pytest
import torch
from torch import nn

import transroad
from fuzzing.graphs import showing
from fuzzing.twins import OPTIMIZERS, EagerStep, assert_same, draw_engine, generator_of
from helpers.training import loss_fn

WIDTH, CLASSES, ROWS = 4, 3, 6

# Both sides run these lines, without gradients. `held` has the parameters from before the step.
READS = [
    "model.state_dict()",
    "optimizer.state_dict()['state']",
    "[dict(optimizer.state.get(p, {})) for p in held]",
    "[p.tolist() for p in held]",
    "[p.detach().numpy() for p in model.parameters()]",
    "[b.clone() for b in model.buffers()]",
    "model[-1].weight.data.norm().item()",
    "nn.utils.parameters_to_vector(held)",
    "[a.lerp_(p, 0.25) for a, p in zip(average, held)]",
    "swa.update_parameters(model) or swa.state_dict()",
    "copy.deepcopy(model).state_dict()",
    "copy.deepcopy(optimizer).state_dict()['state']",
    "pickle.loads(pickle.dumps(model)).state_dict()",
    "pickle.loads(pickle.dumps(optimizer)).state_dict()['state']",
    "model(x)",
]
WRITES = [
    "model[0].weight.mul_(0.8)",
    "model[0].weight[1] = 0.25",
    "model[-1].weight.T[0].add_(0.25)",
    "model[-1].bias.data = model[-1].bias.data + 0.25 * torch.arange(3)",
    "model[-1].weight.detach().numpy()[0] *= 0.5",
    "model.state_dict()['0.weight'].neg_()",
    "torch.mul(held[0], 0.8, out=held[0])",
    "nn.init.eye_(model[0].weight)",
    "for p in held: p.clamp_(-0.3, 0.3)",
    "for p in model.parameters(): p.data.clamp_(-0.3, 0.3)",
    "for a, p in zip(average, held): p.copy_(a)",
    "for b in model.buffers(): b.fill_(2)",
    "nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(held) * 0.8, held)",
]
OPTIMIZER_WRITES = [
    "optimizer.param_groups[0]['lr'] *= 0.5",
    "optimizer.param_groups[0]['lr'] = 0.04",
    "optimizer.param_groups[0]['weight_decay'] = 0.2",
    "optimizer.state.clear()",
    "optimizer.state = defaultdict(dict)",
    "optimizer.state.pop(held[-1], None)",
    "for s in optimizer.state.values(): [s[k].mul_(0.25) for k in s if k != 'step']",
    "for s in optimizer.state.values(): s.update({k: s[k] * 2 for k in s})",
]


class ByMode(nn.Module):
    """Tells the modes apart, as dropout would with masks that differ from the twin's."""

    def forward(self, x):
        return x.tanh() * (1.5 if self.training else 1.0)


class Side:
    def __init__(self, seed, has_norm, kind):
        torch.manual_seed(seed)
        norm = [nn.BatchNorm1d(WIDTH, eps=0.1)] * has_norm
        self.model = nn.Sequential(
            nn.Linear(WIDTH, WIDTH), *norm, ByMode(), nn.Linear(WIDTH, CLASSES)
        )
        self.optimizer = OPTIMIZERS[kind](self.model.parameters())
        self.held = [*self.model.parameters()]
        self.average = [p.detach().clone() for p in self.held]
        self.swa = torch.optim.swa_utils.AveragedModel(self.model)
        self.saved = self.checkpoint()

    @torch.no_grad()
    def run(self, function, line, **names):
        modules = {"copy": copy, "pickle": pickle, "torch": torch, "nn": nn}
        return function(line, {**modules, "defaultdict": defaultdict, **vars(self), **names})

    def checkpoint(self):
        torch.save([self.model.state_dict(), self.optimizer.state_dict()], file := io.BytesIO())
        return file.getvalue()

    def loaded(self):
        """The states of the model and the optimizer. Only plain tensors can be loaded so."""
        return torch.load(io.BytesIO(self.saved), weights_only=True)


class User:
    """Does each thing to a model that a Session trains, and to its twin."""

    def __init__(self, seed, log):
        self.rng = rng = random.Random(seed)
        self.log, self.data, self.refusals = log, generator_of(rng), 0
        has_norm, kind = rng.random() < 0.5, rng.choice([*OPTIMIZERS])
        self.sides = self.ours, self.twin = [Side(seed, has_norm, kind) for _ in range(2)]
        self.engine = draw_engine(rng)
        self.settings = {
            "accumulate": rng.choice([1, 1, 1, 2, 3]),
            "max_grad_norm": rng.choice([None, None, 0.3]),
        }
        self.eager = EagerStep(self.twin.model, loss_fn, self.twin.optimizer, **self.settings)
        log(f"model = {self.ours.model}\noptimizer = {kind}")

    def batch(self):
        x = torch.randn(ROWS, WIDTH, generator=self.data)
        return x, torch.randint(CLASSES, (ROWS,), generator=self.data)

    def on_both(self, line):
        self.log(line)
        for side in self.sides:
            side.run(exec, line)

    def twin_in_mode(self, is_training, function, *args):
        was_training = self.twin.model.training
        self.twin.model.train(is_training)
        result = function(*args)
        self.twin.model.train(was_training)
        return result

    def unless_refused(self, may_be_refused, function, *args):
        try:
            return function(*args)
        except transroad.Error:
            if not may_be_refused:
                raise
            self.log("# refused")
            self.refusals += 1
            return None

    def start(self):
        self.trains = self.rng.random() < 0.85
        """The mode that the step is added in."""
        self.on_both(f"model.train({self.trains})")
        self.log(f"session = Session(engine={self.engine!r})")
        self.log(f"step = session.add_train_step(model, loss_fn, optimizer, **{self.settings})")
        self.session, self.graphs = transroad.Session(engine=self.engine), {}
        self.step = self.session.add_train_step(
            self.ours.model, loss_fn, self.ours.optimizer, name="step", **self.settings
        )

    def take_step(self, *others):
        """`train()` after a step was added in evaluation mode is followed, or refused."""
        self.log("step(x, y)")
        batch, is_slip = self.batch(), self.twin.model.training and not self.trains
        if (loss := self.unless_refused(is_slip, self.step, *batch)) is None:
            self.on_both("model.eval()")
            return self.take_step(*others)
        expected = self.twin_in_mode(self.trains or is_slip, self.eager, *batch)
        assert_same(loss, expected, "the loss")
        for other in others:
            assert_same(other(*batch)[0], expected, "the loaded step's loss")

    def finish_update(self):
        """For actions after which it is not settled what becomes of waiting gradients."""
        while self.eager.calls:
            self.take_step()

    def bad_label(self):
        self.log("step(x, y_out_of_range)  # raises")
        x, y = self.batch()
        y[self.rng.randrange(ROWS)] = self.rng.choice([CLASSES, -1, 1000])
        with pytest.raises(transroad.Error):
            self.step(x, y)

    def zero_grad(self):
        self.on_both(self.rng.choice(["optimizer.zero_grad()", "model.zero_grad()"]))
        self.eager.zero_grad()

    def read(self, line=None):
        self.log(line := line or self.rng.choice(READS))
        x, _ = self.batch()
        assert_same(*(side.run(eval, line, x=x) for side in self.sides), line)

    def read_session(self):
        self.log("session.state_dict()")
        assert_same(self.session.state_dict(), self.twin.model.state_dict(), "the variables")

    def write(self):
        self.on_both(self.rng.choice(WRITES))

    def write_optimizer(self):
        self.on_both(self.rng.choice(OPTIMIZER_WRITES))

    def write_variable(self):
        self.log("session.variables['0.weight'][1:3].write(rows)")
        rows = torch.randn(2, WIDTH, generator=self.data) / 2
        self.session.variables["0.weight"][1:3].write(rows)
        self.twin.model[0].weight.data[1:3] = rows

    def checkpoint(self):
        self.log("saved = torch.save([model.state_dict(), optimizer.state_dict()])")
        for side in self.sides:
            side.saved = side.checkpoint()
        states = ([model, optimizer["state"]] for model, optimizer in map(Side.loaded, self.sides))
        assert_same(*states, "the checkpoint")

    def resume(self):
        targets = self.rng.sample(["model", "optimizer", "session"], self.rng.randint(1, 2))
        for target in targets:
            self.log(f"{target}.load_state_dict(saved)")
            for side, session in ((self.ours, self.session), (self.twin, self.twin.model)):
                owner = session if target == "session" else getattr(side, target)
                owner.load_state_dict(side.loaded()[target == "optimizer"])

    def switch_mode(self):
        self.on_both("model.eval()" if self.twin.model.training else "model.train()")

    def call_graph(self):
        """`eval()` after a graph was added in training mode is followed or refused, unless there
        is an evaluation graph. Otherwise a graph keeps its mode.
        """
        is_training = self.twin.model.training
        mode = self.rng.choice([is_training, *self.graphs])
        if mode not in self.graphs:
            self.log(f"graphs[{mode}] = session.add_graph(model)")
            self.graphs[mode] = self.session.add_graph(self.ours.model)
        self.log(f"graphs[{mode}](x)")
        (x, _), is_slip = self.batch(), not is_training and False not in self.graphs
        if (y := self.unless_refused(is_slip, self.graphs[mode], x)) is not None:
            expected = self.twin_in_mode(mode and not is_slip, self.twin.model, x)
            assert_same(y, expected, "the graph's result")

    def evaluate(self):
        self.on_both("model.eval()")
        self.call_graph()
        self.on_both(f"model.train({self.trains})")

    def freeze(self):
        self.finish_update()
        self.on_both(f"model[0].requires_grad_({not self.twin.held[0].requires_grad})")

    def eager_step(self):
        self.finish_update()
        self.log("loss_fn(model, x, y).backward(); optimizer.step(); optimizer.zero_grad()")
        batch = self.batch()
        losses = (EagerStep(x.model, loss_fn, x.optimizer)(*batch) for x in self.sides)
        assert_same(*losses, "the eager loss")

    def save_and_load(self):
        """The loaded step goes on as the live one does, whatever came just before the save."""
        if not self.trains:
            self.on_both("model.eval()")
        self.take_step()
        self.rng.choice([self.write, self.write_optimizer, self.freeze, self.read_session])()
        self.log("session.save(path); loaded = load(path)  # its step takes the next batches too")
        with tempfile.TemporaryDirectory() as folder:
            self.session.save(path := Path(folder, "saved"))
            with transroad.load(path, engine=self.engine) as loaded:
                for _ in range(self.eager.accumulate + 1):
                    self.take_step(loaded.graphs["step"])
                assert_same(loaded.state_dict(), self.twin.model.state_dict(), "what was loaded")

    def write_back(self):
        self.log("step.write_back()")
        self.step.write_back()
        self.check_plain()

    def check_plain(self):
        model, optimizer = self.ours.model, self.ours.optimizer
        for parameters in (model.parameters(), optimizer.param_groups[0]["params"]):
            assert [*map(id, parameters)] == [*map(id, self.ours.held)], "parameters were replaced"
        assert {*map(type, model.parameters())} == {nn.Parameter}, "parameters are not plain"
        state = [x for entry in optimizer.state.values() for x in entry.values()]
        assert {*map(type, [*model.buffers(), *state])} <= {torch.Tensor}, "state is not plain"

    def end(self):
        self.finish_update()
        match self.rng.choice(["close", "close", "remove", "remove", "drop"]):
            case "close":
                self.log("session.close()")
                self.session.close()
            case "remove":
                self.log("session.remove_graph(each)")
                for name in self.session.graphs:
                    self.session.remove_graph(name)
            case "drop":
                self.log("del session, graphs")
                del self.session, self.graphs
                self.take_step()
                self.finish_update()
                self.log("del step; gc.collect()")
                del self.step
                gc.collect()
        self.check_plain()
        self.eager_step()
        self.read("model.state_dict(), optimizer.state_dict()['state']")

    def start_again(self):
        self.end()
        self.start()


ACTIONS = {
    User.take_step: 30,
    User.read: 10,
    User.write: 10,
    User.write_optimizer: 6,
    User.resume: 5,
    User.checkpoint: 4,
    User.read_session: 3,
    User.bad_label: 3,
    User.zero_grad: 3,
    User.switch_mode: 3,
    User.write_back: 3,
    User.write_variable: 2,
    User.eager_step: 2,
    User.call_graph: 1.5,
    User.evaluate: 1.5,
    User.freeze: 1,
    User.save_and_load: 1,
    User.start_again: 0.5,
}
"""With their weights. The last five cost builds."""
LENGTH = 20


def check(seed):
    """Counts the refusals."""
    lines = [f"# fuzzing.actions.check({seed})"]
    with showing(lambda: "\n".join(lines)):
        user = User(seed, lines.append)
        user.start()
        for action in user.rng.choices([*ACTIONS], [*ACTIONS.values()], k=LENGTH):
            action(user)
        user.end()
    return Counter({"sequences": 1, "calls refused for their mode": user.refusals})
