"""How far a result lies from eager's, and how far it may."""

import math

import torch
from torch.utils._pytree import tree_leaves


def max_error(actual: object, expected: object) -> float:
    """The largest absolute difference in any output. A NaN or a wrong form counts as infinite."""
    ours, theirs = tree_leaves(actual), tree_leaves(expected)
    if [(t.shape, t.dtype) for t in ours] != [(t.shape, t.dtype) for t in theirs]:
        return math.inf
    differences = ((a.float() - b.float()).abs() for a, b in zip(ours, theirs, strict=True))
    return max(d.nan_to_num(math.inf, math.inf).max().item() for d in differences)


def tolerance(expected: object, is_narrowed: bool = False) -> float:
    """It follows the outputs, which random weights can make very large or very small."""
    outputs = tree_leaves(expected)
    scale = max(output.abs().max().item() for output in outputs)
    return scale * (5e-2 if is_narrowed or outputs[0].dtype == torch.bfloat16 else 1e-4)
