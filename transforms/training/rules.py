"""The arithmetic of PyTorch's optimizers, on a whole parameter or on some of its rows."""

from collections.abc import Mapping
from dataclasses import dataclass

from transroad.dialects import ge
from transroad.dialects.ge.builder import Value
from transroad.support.optimizers import Rule

Moments = dict[str, Value]


@dataclass(frozen=True)
class Update:
    rule: Rule
    settings: Mapping[str, Value]
    """Scalars in float64, as PyTorch works with Python's floats."""
    count: Value | None
    """Which update this is, from 1, if the rule keeps state."""

    def __call__(self, weight: Value, gradient: Value, old: Moments) -> tuple[Value, Moments]:
        """The new weight and moments."""
        rate, decay = self.settings["lr"], self.settings["weight_decay"]
        gradient = -gradient if "maximize" in self.rule.flags else gradient
        if "decoupled" in self.rule.flags:
            weight = weight * (1 - rate * decay).cast(weight.dtype)
        else:  # a decay of zero must not turn an infinite weight into NaN
            gradient = decay.eq(0).select(gradient, gradient + weight * decay.cast(weight.dtype))
        change, new = self._adam(gradient, old) if self.rule.is_adam else self._sgd(gradient, old)
        return weight - change, new

    def _sgd(self, gradient: Value, old: Moments) -> tuple[Value, Moments]:
        dtype, rate = gradient.dtype, self.settings["lr"].cast(gradient.dtype)
        if self.count is None:
            return rate * gradient, {}
        momentum, share = self.settings["beta1"].cast(dtype), 1 - self.settings["beta2"]
        later = old["momentum_buffer"] * momentum + gradient * share.cast(dtype)
        velocity = self.count.eq(1).select(gradient, later)
        direction = gradient + velocity * momentum if "nesterov" in self.rule.flags else velocity
        return rate * direction, {"momentum_buffer": velocity}

    def _adam(self, gradient: Value, old: Moments) -> tuple[Value, Moments]:
        assert self.count is not None
        dtype, beta1, beta2 = gradient.dtype, self.settings["beta1"], self.settings["beta2"]
        bias1, bias2 = (1 - beta.map(ge.PowOp, self.count) for beta in (beta1, beta2))
        mean = old["exp_avg"] + (gradient - old["exp_avg"]) * (1 - beta1).cast(dtype)
        square = old["exp_avg_sq"] * beta2.cast(dtype)
        square = square + gradient * (1 - beta2).cast(dtype) * gradient
        new = {"exp_avg": mean, "exp_avg_sq": square}
        if "amsgrad" in self.rule.flags:
            square = new["max_exp_avg_sq"] = square.map(ge.MaximumOp, old["max_exp_avg_sq"])
        deviation = square.map(ge.SqrtOp) * bias2.map(ge.RsqrtOp).cast(dtype)
        rate = (self.settings["lr"] / bias1).cast(dtype)
        return rate * mean / (deviation + self.settings["eps"].cast(dtype)), new
