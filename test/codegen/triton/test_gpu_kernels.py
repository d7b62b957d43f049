"""The check of the benchmarks' kernels passes good code, and fails each kind of bad code."""

from dataclasses import replace

import pytest
import torch

from helpers.kernel_text import add_bias, linear
from transroad.codegen.triton.compiler import compile_variant
from transroad.codegen.triton.emitter import TritonKernel
from transroad.support.target import SM90

pytest.importorskip("transformers")
from benchmarks import gpu_kernels
from benchmarks.workloads import WORKLOADS


def faults(func, **schedule):
    plan = TritonKernel(func, SM90)
    plan.grid = replace(plan.grid, **schedule)
    return "; ".join(gpu_kernels.faults(plan, compile_variant(plan, None)))


def test_a_workload_gives_its_kernels():
    def tiny():
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 32 * 32, 10))

    kernels = gpu_kernels.kernels_of(replace(WORKLOADS["cnn-train"], model=tiny))
    assert "contraction" in {func.kind for func in kernels}


def test_narrow_loads_fail():
    func = add_bias(16, 384, "bf16")
    assert not faults(func)
    assert "bytes at a time" in faults(func, warps=4)


def test_a_loop_without_asynchronous_copies_fails():
    func = linear(2, 64, 512, "bf16")
    assert not faults(func)
    assert faults(func, stages=1).count("waits for") == 2


def test_a_gemv_with_narrow_loads_fails():
    assert not faults(linear(1, 64, 512, "bf16"))
    assert "2 bytes at a time" in faults(linear(1, 64, 511, "bf16"))


def test_spills_and_lesser_tensor_cores_fail():
    found = faults(linear(2048, 2048, 16, "bf16"), warps=1)
    assert "spills" in found and "no wgmma" in found


def test_a_kernel_must_fit_the_older_gpu_too(monkeypatch, capsys):
    monkeypatch.setattr(gpu_kernels, "SM80", replace(gpu_kernels.SM80, shared_bytes=64))
    assert not gpu_kernels.check(linear(1, 64, 512, "bf16"))
    assert "sm_80" in capsys.readouterr().out
