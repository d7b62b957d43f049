"""Ctrl-C at random instants. An operation happens wholly or not at all, and leaves no lock held.

A seed fixes the operations and their data. The instants are the clock's, so a failure may take a
few runs to come again.
"""

import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import Future, wait
from copy import deepcopy
from functools import partial

import torch
from torch import nn

import transroad
from fuzzing.graphs import showing
from fuzzing.twins import OPTIMIZERS, EagerStep, assert_same, draw_engine, generator_of
from helpers.training import loss_fn

INTERRUPTS = 50
WIDTH, CLASSES, SLOTS = 8, 3, 6
PATIENCE_SECONDS = 30


class Decoder(nn.Module):
    """Attends to a KV cache, which it writes as a ring."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(WIDTH, 2 * WIDTH)
        self.register_buffer("keys", torch.zeros(SLOTS, WIDTH))
        self.register_buffer("values", torch.zeros(SLOTS, WIDTH))
        self.register_buffer("position", torch.zeros(1, dtype=torch.long))

    def forward(self, x):
        key, value = self.project(x).chunk(2, -1)
        self.keys.index_copy_(0, self.position % SLOTS, key)
        self.values.index_copy_(0, self.position % SLOTS, value)
        self.position += 1
        return (x @ self.keys.T).softmax(-1) @ self.values


def classifier():
    """The norm counts batches, which shows whether a call that only accumulates has happened."""
    norm = nn.BatchNorm1d(WIDTH, eps=0.1)
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), norm, nn.Tanh(), nn.Linear(WIDTH, CLASSES))


def is_interrupted(operation, seconds):
    """Runs it, with an interrupt after so long."""
    is_running, has_rung = True, False

    def ring(*_):
        nonlocal has_rung
        if has_rung := is_running:
            raise KeyboardInterrupt

    previous = signal.signal(signal.SIGALRM, ring)
    try:
        try:
            signal.setitimer(signal.ITIMER_REAL, seconds)
            operation()
        finally:
            is_running = False
    except KeyboardInterrupt:
        if not has_rung:  # the user's own
            raise
        return True
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    return False


def in_another_thread(function):
    """Even a reentrant lock that this thread has kept stops that one."""
    future = Future()

    def run():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    assert wait([future], PATIENCE_SECONDS).done, "another thread hangs, so a lock is held"
    return future.result()


class Pair:
    """A Session and its twin. Each operation is a function for the one, and one for the other."""

    def __init__(self, rng, log):
        self.rng, self.data = rng, generator_of(rng)
        engine, kind = draw_engine(rng, 0.7), rng.choice([*OPTIMIZERS])
        accumulate = rng.randint(1, 3)
        log(f"{engine=}, {kind}, {accumulate=}")
        self.models = nn.ModuleDict({"trained": classifier(), "decoder": Decoder()})
        self.twins = deepcopy(self.models)
        self.optimizer, twin_optimizer = (
            OPTIMIZERS[kind](x.trained.parameters()) for x in (self.models, self.twins)
        )
        self.eager = EagerStep(self.twins.trained, loss_fn, twin_optimizer, accumulate)
        self.session = transroad.Session(engine=engine)
        self.train = self.session.add_train_step(
            self.models.trained, loss_fn, self.optimizer, prefix="trained.", accumulate=accumulate
        )
        self.decode = self.session.add_graph(self.models.decoder, prefix="decoder.")
        self.score = self.session.add_graph(nn.Softmax(-1))

    def random(self, *shape):
        return torch.randn(shape, generator=self.data)

    def call(self):
        x = self.random(2, WIDTH)
        return partial(self.score, x), partial(x.softmax, -1)

    def call_with_cache(self):
        x = self.random(1, WIDTH)
        return partial(self.decode, x), partial(torch.no_grad()(self.twins.decoder), x)

    def step(self):
        batch = self.random(6, WIDTH), torch.randint(CLASSES, (6,), generator=self.data)
        return partial(self.train, *batch), partial(self.eager, *batch)

    def step_after_a_write(self):
        for models in (self.models, self.twins):
            for parameter in models.trained.parameters():
                parameter.data.mul_(0.9)
        return self.step()

    def load_state_dict(self):
        state = {
            name: self.random(*x.shape).abs() / 3 if x.is_floating_point() else x + 2
            for name, x in self.twins.state_dict().items()
        }
        return tuple(partial(x.load_state_dict, state) for x in (self.session, self.twins))

    def write_variable(self):
        name = self.rng.choice(["trained.0.weight", "decoder.project.weight", "decoder.keys"])
        rows = self.rng.choice([slice(None), slice(1, 4)])
        target = self.twins.state_dict()[name][rows]
        value = self.random(*target.shape) / 3
        return partial(self.session.variables[name][rows].write, value), partial(
            target.copy_, value
        )

    def write_back(self):
        return self.train.write_back, lambda: None

    def read_module(self):
        return lambda: (self.models.trained.state_dict(), self.optimizer.state_dict()), lambda: None

    def run(self, operation):
        ours, theirs = operation()
        assert_same(ours(), theirs(), f"the result of the next {operation.__name__}")

    def state(self):
        """Read in any order, since one read may mend what another would show."""
        readers = {
            "variables": self.session.state_dict,
            "module": self.models.trained.state_dict,
            "optimizer": lambda: self.optimizer.state_dict()["state"],
        }
        return {name: readers[name]() for name in self.rng.sample([*readers], len(readers))}

    def twin_state(self):
        return {
            "variables": self.twins.state_dict(),
            "module": self.twins.trained.state_dict(),
            "optimizer": self.eager.optimizer.state_dict()["state"],
        }

    def follow(self, on_twin, may_be_undone):
        """Lets the twin do what the Session has done."""
        state = self.state()
        if not (may_be_undone and _is_same(state, self.twin_state())):
            on_twin()
            assert_same(state, self.twin_state(), "it is neither undone nor whole")

    def go_on(self):
        """A whole round of accumulation shows a wrong count, or a gradient that was half added."""
        for operation in (self.call, self.call_with_cache, *[self.step] * self.eager.accumulate):
            self.run(operation)
        assert_same(state := self.state(), self.twin_state(), "after the next update")
        self.twins.load_state_dict(state["variables"])  # or rounding errors would pile up
        for write in self.write_variable():
            write()


def _is_same(ours, theirs):
    try:
        assert_same(ours, theirs, "")
    except AssertionError:
        return False
    return True


OPERATIONS = [
    Pair.call,
    Pair.call_with_cache,
    Pair.step,
    Pair.step,
    Pair.step_after_a_write,
    Pair.load_state_dict,
    Pair.write_variable,
    Pair.write_back,
    Pair.read_module,
]


def check(seed):
    """Counts the interrupts of each operation."""
    rng, lines, counts = random.Random(seed), [f"# fuzzing.interrupts.check({seed})"], Counter()
    seconds = dict.fromkeys(OPERATIONS, 1.0)
    """How long each has lately taken."""
    torch.manual_seed(seed)
    with showing(lambda: "\n".join(lines)):
        pair = Pair(rng, lines.append)
        for _ in range(2):
            pair.go_on()  # all is built before the first interrupt
        while counts.total() < INTERRUPTS:
            pair.run(pair.step)  # leaves the module behind
            operation = rng.choice(OPERATIONS)
            ours, theirs = operation(pair)
            delay, start = rng.uniform(1e-6, 1.2 * seconds[operation]), time.perf_counter()
            with torch.enable_grad():  # PyTorch's own `no_grad` may be cut short
                was_cut = is_interrupted(ours, delay)
            if was_cut:
                counts[operation.__name__] += 1
                lines.append(f"{operation.__name__} is interrupted after {delay * 1e6:.0f} us")
            else:
                seconds[operation] = time.perf_counter() - start
                lines.append(operation.__name__)
            in_another_thread(partial(pair.follow, theirs, may_be_undone=was_cut))
            in_another_thread(pair.go_on)
        in_another_thread(pair.session.close)
    return counts
