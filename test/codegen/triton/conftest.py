import math

import numpy as np
import pytest
import torch
from triton.runtime import interpreter

from transroad.codegen.triton.compiler import compile_kernel
from transroad.codegen.triton.cuda import CudaKernel
from transroad.codegen.triton.emitter import TritonKernel
from transroad.codegen.triton.interpreter import InterpretedKernel
from transroad.codegen.triton.variants import GENERAL
from transroad.dialects.attributes import dtype_of
from transroad.support.index import evaluate
from transroad.support.target import SM90

GUARD, POISON = 256, 0x7F


class Runner:
    """Runs a kernel on tensors, between guard bands, and gives its flat outputs."""

    def __init__(self, device):
        self.device, self.status, self.readable = device, None, []

    def __call__(self, func, *inputs, sizes=(), misaligned=False, in_place=False):
        plan = TritonKernel(func, SM90)
        named = plan.named_sizes(sizes)
        blocks, tensors = zip(
            *(self._allocate(b, named, misaligned) for b in func.buffers), strict=True
        )
        for tensor, source in zip(tensors, inputs, strict=False):
            tensor.copy_(source.flatten().view(tensor.dtype))
        # An empty tensor's data_ptr() is null, which would count as aligned.
        addresses = [
            b.data_ptr() + GUARD + misaligned * t.itemsize
            for b, t in zip(blocks, tensors, strict=True)
        ]
        self.readable = [(at, at + t.nbytes) for at, t in zip(addresses, tensors, strict=True)]
        outputs = list(tensors[len(inputs) :])
        if in_place:
            addresses[len(inputs)], outputs[0] = addresses[0], tensors[0]
        status = torch.zeros(1, dtype=torch.int32, device=self.device)
        addresses += [status.data_ptr()] * plan.has_status
        if self.device == "cuda":
            stream = torch.cuda.current_stream().cuda_stream
            CudaKernel(func, SM90).bind(sizes)(stream, addresses)
        else:
            InterpretedKernel(func, SM90).bind(sizes)(0, addresses)
            # The interpreter accepts some code that the compiler does not.
            compile_kernel(func, SM90, GENERAL if misaligned else plan.variants.choose(named))
        self.status = status.item()
        for block, (start, end) in zip(blocks, self.readable, strict=True):
            outside = block[: start - block.data_ptr()], block[end - block.data_ptr() :]
            assert (torch.cat(outside) == POISON).all(), "a store left its buffer"
        outputs = [output.cpu() for output in outputs]
        return outputs[0] if len(outputs) == 1 else outputs

    def _allocate(self, buffer, sizes, misaligned):
        dtype = getattr(torch, dtype_of(buffer.type.element).name)
        size = evaluate(buffer.type.span.data[0], sizes) * dtype.itemsize
        total = 8 * math.ceil(size / 8) + 2 * GUARD
        block = torch.full((total,), POISON, dtype=torch.uint8, device=self.device)
        return block, block[GUARD + misaligned * dtype.itemsize :][:size].view(dtype)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def run(request, monkeypatch):
    torch.manual_seed(0)
    runner, load = Runner(request.param), interpreter.InterpreterBuilder.create_masked_load

    def checked_load(builder, pointers, mask, *rest, **options):
        at = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        inside = [(start <= at) & (at < end) for start, end in runner.readable]
        assert np.any(inside, axis=0).all(), "a load left its buffer"
        return load(builder, pointers, mask, *rest, **options)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_masked_load", checked_load)
    return runner
