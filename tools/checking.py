"""Compares all that two calls give or write, for `--check` and `--bisect`."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from transroad.support.errors import InputError
from transroad.tools.opening import Opened
from transroad.variables import Variable

TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
"""Of a tensor's greatest magnitude, or of 1 if that is more."""


@dataclass(frozen=True)
class Outcome:
    """All that one call gives or writes."""

    results: Mapping[str, Tensor]
    inputs: Mapping[str, Tensor]
    variables: Mapping[str, Variable]
    written_inputs: set[str]
    written_variables: set[str]


def outcome_of(model: Opened, inputs: Mapping[str, Tensor]) -> Outcome:
    """On copies, since a graph may write to its inputs."""
    device, variables = model.session.device, model.session.variables
    copies = {name: x.to(device, copy=True) for name, x in inputs.items()}
    versions = {name: x.version for name, x in variables.items()}
    torch.manual_seed(0)
    try:
        results = model.run(copies)
    except InputError as error:
        if str(model.expected) in (error.hint or ""):
            raise
        raise InputError(error.message, hint=f"the model expects {model.expected}") from None
    changed = {name for name, x in copies.items() if not same_elements(x.cpu(), inputs[name]).all()}
    assigned = {name for name, x in variables.items() if x.version != versions.get(name)}
    return Outcome(results, copies, variables, changed, assigned)


def agree(ours: Outcome, reference: Outcome) -> bool:
    """Prints a line for each tensor."""
    verdicts = [*compared(ours, reference)]
    for _, line in verdicts:
        print(f"check {line}")
    return all(is_right for is_right, _ in verdicts)


def compared(
    ours: Outcome, reference: Outcome, is_narrow: bool = False
) -> Iterator[tuple[bool, str]]:
    """For each tensor, whether it agrees, and a line that says so."""
    is_narrow |= any(variable.encoding for variable in ours.variables.values())
    for label, found, expected in _pairs(ours, reference):
        is_right, verdict = _compare(found, expected, is_narrow)
        yield is_right, f"{label}: {verdict}"


def same_elements(first: Tensor, second: Tensor) -> Tensor:
    return (first == second) | (first.isnan() & second.isnan())


def _pairs(ours: Outcome, reference: Outcome) -> Iterator[tuple[str, Tensor, Tensor]]:
    for name, expected in reference.results.items():
        yield name, ours.results[name], expected
    for name in sorted(ours.written_inputs | reference.written_inputs):
        yield f"input {name}", ours.inputs[name], reference.inputs[name]
    for name, variable in reference.variables.items():
        found, expected = ours.variables[name].read(), variable.read()
        if name in reference.written_variables or not same_elements(found, expected).all():
            yield f"variable {name}", found, expected


def _compare(found: Tensor, expected: Tensor, is_narrow: bool) -> tuple[bool, str]:
    if found.shape != expected.shape:
        return False, f"DIFFERS, shape {list(found.shape)} for {list(expected.shape)}"
    is_same = same_elements(found, expected)
    ours, theirs = found.double(), expected.double()
    if theirs.numel() and theirs.isnan().all() and is_same.all():
        return True, "all NaN on both engines, so nothing was compared; try other inputs"
    errors = (ours - theirs).abs().nan_to_num(math.inf, math.inf)[~is_same]
    largest = theirs.nan_to_num(0, 0, 0).abs().max().item() if theirs.numel() else 0
    error = errors.max().item() if errors.numel() else 0.0
    # Kernels round activations to 8 bits, as many as bfloat16 has. The reference engine does not.
    dtype = torch.bfloat16 if is_narrow and expected.is_floating_point() else expected.dtype
    limit = TOLERANCES.get(dtype, 0) * max(largest, 1)
    is_right = bool(is_same.all()) or 0 < error <= limit
    return is_right, f"{'ok' if is_right else 'DIFFERS'}, error {error:.2g}, limit {limit:.2g}"
