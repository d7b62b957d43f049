"""The ways in which people write modules. Each takes and gives rows of `WIDTH` numbers."""

import functools
import warnings

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, parametrize

WIDTH = 4
MUST_WORK, MAY_BE_REFUSED = [], []


def must_work(idiom):
    MUST_WORK.append(idiom)
    return idiom


def may_be_refused(idiom):
    MAY_BE_REFUSED.append(idiom)
    return idiom


def linear():
    return nn.Linear(WIDTH, WIDTH)


def gains():
    return torch.rand(WIDTH) + 0.5


def ramp(width):
    return torch.linspace(0.5, 1.5, width)


class Idiom(nn.Module):
    collected = ()
    """Names of the containers that a caller reads after a call."""
    carried = ()
    """Names of the attributes that a call changes, which only a step gives back to its module."""

    def __init__(self):
        super().__init__()
        self.fc = linear()
        self.prepare()

    def prepare(self):
        pass

    def forward(self, x):
        return self.fc(x)

    def arguments(self):
        """What `forward` takes after `x`. The caller keeps them from call to call."""
        return []

    def penalty(self):
        """What the loss adds."""
        return 0

    def change_outside(self, number):
        """What a user does between two calls, to something other than the module."""

    def change_module(self, number):
        """What a user does to the module between two steps. No graph would see it."""


# Layers and parameters


@must_work
class SharedLayer(Idiom):
    def prepare(self):
        self.layers = nn.Sequential(self.fc, nn.Tanh(), self.fc)

    def forward(self, x):
        return self.layers(x)


@must_work
class TiedWeights(Idiom):
    def prepare(self):
        self.head = linear()
        self.head.weight = self.fc.weight

    def forward(self, x):
        return self.head(self.fc(x).tanh())


@must_work
class LayerContainers(Idiom):
    def prepare(self):
        self.listed = nn.ModuleList([linear(), nn.Tanh()])
        self.named = nn.ModuleDict({"used": linear(), "unused": linear()})

    def forward(self, x):
        for layer in self.listed:
            x = layer(x)
        return self.named["used"](x)


@must_work
class ParameterContainers(Idiom):
    def prepare(self):
        self.listed = nn.ParameterList([gains(), gains()])
        self.named = nn.ParameterDict({"shift": nn.Parameter(gains()), "bias": self.fc.bias})

    def forward(self, x):
        return self.fc(x) * self.listed[0] * self.listed[-1] + sum(self.named.values())


@must_work
class FrozenLayer(Idiom):
    def prepare(self):
        self.fc.weight.requires_grad_(False)


@must_work
class PlainTensor(Idiom):
    def prepare(self):
        self.gains = gains()

    def forward(self, x):
        return self.fc(x) * self.gains


@may_be_refused
class ParameterInList(Idiom):
    def prepare(self):
        self.decayed = [self.fc.weight]

    def forward(self, x):
        return self.fc(x) + x @ self.decayed[0]

    def penalty(self):
        return sum(weight.square().mean() for weight in self.decayed)


@may_be_refused
class ParametersInDict(Idiom):
    def prepare(self):
        self.table = {"registered": self.fc.bias, "unregistered": nn.Parameter(gains())}

    def forward(self, x):
        return self.fc(x) * self.table["unregistered"] + self.table["registered"]


@may_be_refused
class LayerInList(Idiom):
    def prepare(self):
        self.order = [self.fc, torch.tanh, self.fc]

    def forward(self, x):
        return functools.reduce(lambda y, layer: layer(y), self.order, x)


@may_be_refused
class LayerInClosure(Idiom):
    def prepare(self):
        layer = self.fc
        self.function = lambda x: layer(x).tanh()

    def forward(self, x):
        return self.function(x)


@may_be_refused
class ViewsOfWeight(Idiom):
    def prepare(self):
        self.turned, self.row = self.fc.weight.detach().T, self.fc.weight.data[1]

    def forward(self, x):
        return F.linear(self.fc(x), self.turned) + self.row


@may_be_refused
class WeightClippedInForward(Idiom):
    def prepare(self):
        self.gains = nn.Parameter(gains())

    def forward(self, x):
        self.gains.data.clamp_(0.8, 1.2)
        return self.fc(x) * self.gains


# Parametrizations and norms


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight.triu() + weight.triu(1).T


@must_work
class Parametrized(Idiom):
    def prepare(self):
        parametrize.register_parametrization(self.fc, "weight", Symmetric())


@must_work
class WeightNorm(Idiom):
    def prepare(self):
        parametrizations.weight_norm(self.fc)


@must_work
class SpectralNorm(Idiom):
    def prepare(self):
        parametrizations.spectral_norm(self.fc)


@may_be_refused
class WeightNormByHook(Idiom):
    def prepare(self):
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            nn.utils.weight_norm(self.fc)


@may_be_refused
class SpectralNormByHook(Idiom):
    def prepare(self):
        nn.utils.spectral_norm(self.fc)


@must_work
class BatchNorm(Idiom):
    def prepare(self):
        self.norm = nn.BatchNorm1d(WIDTH, eps=0.1)

    def forward(self, x):
        return self.norm(self.fc(x))


# Caches


@may_be_refused
class CacheInDict(Idiom):
    def prepare(self):
        self.ramps = {}

    def forward(self, x):
        if (rows := len(x)) not in self.ramps:
            self.ramps[rows] = ramp(rows)[:, None]
        return self.fc(x) * self.ramps[rows]


@may_be_refused
class CacheInAttribute(Idiom):
    def forward(self, x):
        if not hasattr(self, "ramp"):
            self.ramp = ramp(WIDTH)
        return self.fc(x) * self.ramp


@may_be_refused
class CacheInEmptyBuffer(Idiom):
    def prepare(self):
        self.register_buffer("ramp", None, persistent=False)

    def forward(self, x):
        if self.ramp is None:
            self.ramp = ramp(WIDTH)
        return self.fc(x) * self.ramp


@may_be_refused
class CacheThatGrows(Idiom):
    def prepare(self):
        self.register_buffer("positions", torch.arange(4.0), persistent=False)

    def forward(self, x):
        if x.shape[0] > self.positions.shape[0]:
            self.positions = torch.arange(x.shape[0]).float()
        return self.fc(x) + self.positions[: x.shape[0], None].cos()


@may_be_refused
class CacheOfFirstInput(Idiom):
    def prepare(self):
        self.center = None

    def forward(self, x):
        if self.center is None:
            self.center = x.detach().mean(0)
        return self.fc(x - self.center)


@may_be_refused
class CachedFunction(Idiom):
    def prepare(self):
        self.ramp = functools.lru_cache(ramp)

    def forward(self, x):
        return self.fc(x) * self.ramp(WIDTH)


@may_be_refused
class CachedProperty(Idiom):
    @functools.cached_property
    def first_bias(self):
        return self.fc.bias.detach().clone()

    def forward(self, x):
        return self.fc(x) + self.first_bias


# State


class WithBuffers(Idiom):
    def prepare(self):
        self.register_buffer("front", gains())
        self.register_buffer("back", gains())


@must_work
class BufferWrittenInPlace(WithBuffers):
    def forward(self, x):
        self.front.lerp_(x.detach().mean(0), 0.3)
        return self.fc(x) - self.front


@must_work
class BufferRebound(WithBuffers):
    def forward(self, x):
        y = self.fc(x) * self.front
        self.front = 0.7 * self.front + 0.3 * y.detach().mean(0)
        return y


@may_be_refused
class BuffersSwapped(WithBuffers):
    def forward(self, x):
        self.front, self.back = self.back, self.front
        return self.fc(x) * self.front - self.back


@may_be_refused
class BufferHandedOn(WithBuffers):
    def forward(self, x):
        oldest, self.back, self.front = self.back, self.front, x.detach().mean(0)
        return self.fc(x) + oldest


@may_be_refused
class HiddenState(Idiom):
    carried = ("hidden",)

    def prepare(self):
        self.hidden = gains()

    def forward(self, x):
        y = self.fc(x + self.hidden)
        self.hidden = y.detach().mean(0)
        return y


@may_be_refused
class HiddenStateWrittenInPlace(HiddenState):
    def forward(self, x):
        self.hidden += 0.3 * x.detach().mean(0)
        return self.fc(x + self.hidden)


@may_be_refused
class WarmUpCounter(Idiom):
    carried = ("calls",)

    def prepare(self):
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return self.fc(x) * min(self.calls / 3, 1.0)


@may_be_refused
class History(Idiom):
    collected = ("means",)

    def prepare(self):
        self.means = []

    def forward(self, x):
        self.means.append(x.detach().mean(0))
        return self.fc(x) + self.means[0]


@may_be_refused
class AuxiliaryLoss(Idiom):
    def forward(self, x):
        y = self.fc(x)
        self.activity = y.square().mean()
        return y

    def penalty(self):
        return 0.3 * self.activity


# Hooks


@must_work
class HookAltersResult(Idiom):
    def prepare(self):
        self.fc.register_forward_hook(lambda layer, inputs, y: y * 0.5 + inputs[0] + layer.bias)


@must_work
class HookAltersInput(Idiom):
    def prepare(self):
        self.fc.register_forward_pre_hook(lambda layer, inputs: (inputs[0].flip(-1),))


@may_be_refused
class HookAppends(Idiom):
    collected = ("features",)

    def prepare(self):
        self.features = features = []
        self.fc.register_forward_hook(lambda layer, inputs, y: features.append(y.detach()))


@may_be_refused
class HookKeepsLatest(Idiom):
    collected = ("latest",)

    def prepare(self):
        self.latest = latest = {}
        self.fc.register_forward_pre_hook(lambda layer, inputs: latest.update(x=inputs[0].detach()))


@may_be_refused
class HookAddedLater(Idiom):
    def change_module(self, number):
        self.fc.register_forward_hook(lambda layer, inputs, y: y * number)


@may_be_refused
class HookOnGradient(Idiom):
    def forward(self, x):
        y = self.fc(x)
        if y.requires_grad:
            y.register_hook(torch.neg)
        return y


@may_be_refused
class BackwardHook(Idiom):
    def prepare(self):
        self.squash = nn.Tanh()
        self.squash.register_full_backward_hook(lambda layer, before, after: (before[0] * 3,))

    def forward(self, x):
        return self.squash(self.fc(x))


# Arguments


@must_work
class TensorArgumentWritten(Idiom):
    def arguments(self):
        return [torch.ones(WIDTH)]

    def forward(self, x, total):
        total += x.detach().mean(0)
        return self.fc(x) + total


@may_be_refused
class ListArgumentWritten(Idiom):
    def arguments(self):
        return [[torch.ones(WIDTH)]]

    def forward(self, x, cache):
        cache[0] = cache[0] * 0.5 + x.detach().mean(0)
        return self.fc(x) + cache[0]


@may_be_refused
class DictArgumentFilled(Idiom):
    def arguments(self):
        return [{}]

    def forward(self, x, cache):
        past, cache["past"] = cache.get("past", 0), x.detach().mean(0)
        return self.fc(x) + past


# Seeds and numbers


@may_be_refused
class SeedInForward(Idiom):
    def forward(self, x):
        torch.manual_seed(11)
        return self.fc(x) + torch.rand(WIDTH)


@may_be_refused
class OwnGenerator(Idiom):
    def prepare(self):
        self.generator = torch.Generator().manual_seed(11)

    def forward(self, x):
        return self.fc(x) + torch.rand(WIDTH, generator=self.generator)


@may_be_refused
class NumberInAttribute(Idiom):
    def prepare(self):
        self.temperature = 1.0

    def forward(self, x):
        return self.fc(x) / self.temperature

    def change_module(self, number):
        self.temperature = number


@may_be_refused
class NumberInClosure(Idiom):
    def prepare(self):
        scale = 1.0

        def set_scale(number):
            nonlocal scale
            scale = number

        self.scaled, self.change_outside = lambda x: x * scale, set_scale

    def forward(self, x):
        return self.scaled(self.fc(x))


SCALE, SETTINGS = 1.0, {"decay": 1.0}


@may_be_refused
class NumberInGlobal(Idiom):
    def prepare(self):
        self.change_outside(1.0)

    def forward(self, x):
        return self.fc(x) * SCALE

    def change_outside(self, number):
        global SCALE
        SCALE = number


@may_be_refused
class NumberInSettings(Idiom):
    def prepare(self):
        self.change_outside(1.0)

    def penalty(self):
        return SETTINGS["decay"] * self.fc.weight.square().mean()

    def change_outside(self, number):
        SETTINGS["decay"] = number
