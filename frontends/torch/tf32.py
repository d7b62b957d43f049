"""PyTorch's switches that let a GPU round float32 operands to TF32. A trace bakes them in."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.support.dtypes import DType


def in_matmuls() -> bool:
    # Unlike `get_float32_matmul_precision`, this answers whichever of PyTorch's switches was used.
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def in_convolutions(place: torch.device) -> bool:
    """cuDNN has a switch of its own, which is on by default. Without it, they are matmuls."""
    cudnn: Any = torch.backends.cudnn
    if _is_gpu(place) and cudnn.enabled:
        return bool(cudnn.conv.fp32_precision == "tf32")
    return in_matmuls()


def switches_of(module: ModuleOp, place: torch.device) -> Callable[[], Hashable] | None:
    """Reads those that decide how `module` rounds, if any do."""
    ops = module.walk() if _is_gpu(place) else ()
    products = (x for x in ops if isinstance(x, ge.ContractionOp | ge.ConvolutionOp))
    kinds = {type(x) for x in products if spec_of(x.operands[0]).dtype is DType.float32}
    readers: list[Callable[[], bool]] = [in_matmuls] if kinds - {ge.ConvolutionOp} else []
    if ge.ConvolutionOp in kinds:
        readers.append(partial(in_convolutions, place))
    return (lambda: tuple(read() for read in readers)) if readers else None


def _is_gpu(place: torch.device) -> bool:
    return place.type == "cuda"
