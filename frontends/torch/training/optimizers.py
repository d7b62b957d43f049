"""Reads PyTorch's optimizers: which rule each parameter follows, and with which numbers."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, optim

from transroad.frontends.torch.internals import has_hooks
from transroad.frontends.torch.wrappers import is_wrapper
from transroad.support.errors import Error
from transroad.support.optimizers import Rule

KINDS = (optim.SGD, optim.Adam, optim.AdamW)
_OTHERWISE = "or keep your own loop, with the model under torch.compile"


def check_kind(optimizer: object) -> None:
    """A subclass is refused too, since its `step` would never run."""
    if type(optimizer) not in KINDS:
        message = f"a training step cannot take the optimizer {type(optimizer).__name__}"
        raise Error(message, hint=f"use torch.optim's SGD, Adam or AdamW, {_OTHERWISE}")


def rules_of(
    optimizer: optim.Optimizer, names: Mapping[int, str], includes_frozen: bool = False
) -> dict[str, Rule]:
    """For each parameter that it trains. `names` go by the `id` of the model's own."""
    if has_hooks(optimizer):
        raise Error("the optimizer's step has hooks", hint=f"remove them, {_OTHERWISE}")
    rules: dict[str, Rule] = {}
    for number, group in enumerate(optimizer.param_groups):
        rule = Rule(not isinstance(optimizer, optim.SGD), number, _flags(group))
        for parameter in group["params"]:
            is_trainable = parameter.is_floating_point() and not is_wrapper(parameter)
            if parameter.requires_grad or (includes_frozen and is_trainable):
                rules[_name_of(parameter, names)] = rule
    return rules


def _name_of(parameter: Tensor, names: Mapping[int, str]) -> str:
    if is_wrapper(parameter):
        message = f"a training step cannot update a parameter that is a {type(parameter).__name__}"
        raise Error(message, hint=f"freeze it and train adapters, {_OTHERWISE}")
    if (name := names.get(id(parameter))) is None:
        message = (
            f"the optimizer has a tensor of shape {list(parameter.shape)} that the model lacks"
        )
        raise Error(message, hint="make every trained tensor a parameter of the model")
    if has_hooks(parameter):
        raise Error(f"the gradient of {name!r} has hooks", hint=f"remove them, {_OTHERWISE}")
    if not parameter.is_floating_point():
        raise Error(f"cannot train {name!r}, which is {parameter.dtype}", hint="use real floats")
    return name


def _flags(group: Mapping[str, Any]) -> frozenset[str]:
    if group.get("differentiable"):
        raise Error("a training step cannot be differentiable=True", hint="turn that off")
    flags = {key for key in ("nesterov", "amsgrad", "maximize") if group.get(key)}
    if group.get("decoupled_weight_decay"):
        flags.add("decoupled")
    if group.get("momentum") and "dampening" in group:
        flags.add("momentum")
    return frozenset(flags)


def settings_of(optimizer: optim.Optimizer) -> list[list[float]]:
    """A row of `SETTINGS` for each group."""

    def row(group: Mapping[str, Any]) -> list[Any]:
        if isinstance(optimizer, optim.SGD):
            return [group["lr"], group["weight_decay"], group["momentum"], group["dampening"], 0]
        return [group["lr"], group["weight_decay"], *group["betas"], group["eps"]]

    try:
        return [[*map(float, row(group))] for group in optimizer.param_groups]
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        message = f"cannot read the optimizer's settings: {type(error).__name__}: {error}"
        raise Error(message, hint="check the values in optimizer.param_groups") from None
