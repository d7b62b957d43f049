"""Interpreting leaves Triton as it found it."""

from concurrent.futures import ThreadPoolExecutor
from inspect import getattr_static

import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from helpers.kernel_text import add_bias, layer_norm
from transroad.codegen.triton.compiler import compile_kernel
from transroad.codegen.triton.interpreter import InterpretedKernel
from transroad.support.target import SM90


def state():
    language = tl, tl.core, tl.math, tl.tensor, tl.dtype, tl.core.tensor_descriptor_base
    owners = *language, JITFunction, interpreter.ReduceOps, interpreter.interpreter_builder
    ignored = "grid_", "__annotations__"  # Python makes the latter on first use
    return [
        {name: id(getattr_static(o, name)) for name in dir(o) if not name.startswith(ignored)}
        for o in owners
    ]


def normalize(x):
    tensors = x, torch.ones(7), torch.zeros(7), torch.empty_like(x)
    launch = InterpretedKernel(layer_norm(3, 7, "f32"), SM90).bind([])
    launch(0, [tensor.data_ptr() for tensor in tensors])
    return tensors[-1]


def test_no_patch_outlives_a_launch():
    before = state()
    normalize(torch.randn(3, 7))
    assert state() == before


def test_no_patch_outlives_a_failure(monkeypatch):
    monkeypatch.delattr(interpreter.InterpreterBuilder, "create_rsqrt")
    before = state()
    with pytest.raises(AttributeError, match="create_rsqrt"):
        normalize(torch.randn(3, 7))
    assert state() == before


def test_threads_interpret_while_another_compiles(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    inputs = torch.randn(12, 3, 7)
    with ThreadPoolExecutor(3) as pool:
        binary = pool.submit(compile_kernel, add_bias(3, 7, "f32"), SM90)
        found = torch.stack(list(pool.map(normalize, inputs)))
    assert binary.result().name == "add_bias"
    torch.testing.assert_close(found, torch.nn.functional.layer_norm(inputs, [7]))
