"""Writes docs/operators.md from the tables of lowerings and decompositions."""

import textwrap
from pathlib import Path

import torch

from transroad.frontends.onnx.lowerings import LOWERINGS as ONNX_LOWERINGS
from transroad.frontends.torch.capture.aot import decompositions
from transroad.frontends.torch.lowerings import LOWERINGS

PAGE = Path(__file__).parents[2] / "docs/operators.md"

TEMPLATE = """\
# Operators

`make operators-page` generates this page. The namespace `aten` and the overload `default` are left
out. The dtypes are float16, bfloat16, float32, float64, int8 to int64, uint8 and bool.

## Lowered

These become generated kernels. PyTorch's own decompositions turn most other operators into them. A
lowering may decline a case, such as a `topk` of integers. PyTorch then runs it, and
`transroad.explain` gives the reason. Unless `strict` is set, so it does where its own kernel is
much faster: for scans, `nonzero`, `repeat_interleave`, `unique_consecutive`, a `topk` of more than
64, a `slice_scatter` with a step and the gradients of adaptive pooling, each on more than 65,536
elements.

A sort is kernels if its rows have at most 128 elements, or if few of the first are wanted. The
order of longer rows comes from PyTorch's stable sort, which does not count as a fallback.

{lowered}

## Core ATen that falls back

PyTorch runs these, as it does any other operator that is neither lowered nor decomposed. In a
forward pass, `strict=True` makes that an error.

{missing}

## ONNX

These have lowerings of their own:

{onnx}

One that ONNX defines as a function runs as its body. All others are
[refused](onnx.md#what-is-refused).
"""


def core_operators():
    """Those that give tensors and can be in a functional graph."""
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = name.partition("::")
        if namespace == "aten":
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            gives_tensors = any("Tensor" in str(result.type) for result in op._schema.returns)
            is_kept = gives_tensors and not op._schema.is_mutable and not op._can_decompose()
            if torch.Tag.core in op.tags and is_kept:
                yield str(op)


def page():
    def listed(names):
        short = sorted(name.removeprefix("aten.").removesuffix(".default") for name in names)
        return textwrap.fill(", ".join(f"`{name}`" for name in short), 100)

    missing = set(core_operators()) - LOWERINGS.keys() - set(map(str, decompositions()))
    lists = {"lowered": LOWERINGS, "missing": missing, "onnx": ONNX_LOWERINGS}
    return TEMPLATE.format(**{key: listed(names) for key, names in lists.items()})


if __name__ == "__main__":
    PAGE.write_text(page())
