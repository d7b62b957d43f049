"""Persistent grids and tensor descriptors."""

import gc
import itertools
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import triton
from cuda.bindings import driver as cu
from torch.testing import assert_close
from xdsl.utils.exceptions import VerifyException

from helpers.kernel_text import linear
from helpers.libcuda import StubDriver
from transroad import GraphBuilder
from transroad.codegen.triton.compiler import compile_kernel
from transroad.codegen.triton.cuda import CudaKernel
from transroad.codegen.triton.graph import CudaGraph
from transroad.codegen.triton.standalone.module import standalone_source
from transroad.dialects import kernel
from transroad.dialects.kernel.gpu_schedules import TiledMatmul
from transroad.support.target import SM80, SM90
from transroad.transforms.pipeline import Compile
from transroad.transforms.running import run_passes
from transroad.transforms.scheduling.gpu import SelectGpuSchedules

SMALL = TiledMatmul(warps=4, stages=3, m=64, n=32, k=32, programs=4, descriptors=True)
ADDRESSES = [0x7F10_0000_0000 + 0x1000 * n for n in range(4)]
STANDALONE = """
import torch, case

x, w = (torch.randint(-3, 4, shape).half() for shape in ((150, 80), (80, 48)))
assert torch.equal(case.main(x, w)[0], x @ w)
"""


def scheduled(func, schedule=SMALL):
    schedule.verify(func.accesses())
    func.schedules = (schedule,)
    return func


def offered(func, target=SM90):
    return [x for (x,) in SelectGpuSchedules.for_target(target).alternatives(func) if x.descriptors]


@pytest.mark.parametrize(
    ("transposed", "misaligned", "rows"),
    [(True, False, 150), (False, False, 150), (True, True, 150), (True, False, 1)],
)
def test_each_program_takes_several_tiles(run, transposed, misaligned, rows):
    x, w, bias = (torch.randint(-2, 3, s).bfloat16() for s in ((rows, 80), (48, 80), (48,)))
    func = scheduled(linear("s0", 48, 80, "bf16", (150,), transposed=transposed))
    found = run(func, x, w if transposed else w.T, bias, sizes=[rows], misaligned=misaligned)
    assert_close(found, torch.addmm(bias, x, w.T).flatten(), rtol=0, atol=0)


def test_they_are_chosen_for_a_large_product_on_an_h100():
    func = linear(8192, 4096, 1024, "bf16")
    schedules = [*SelectGpuSchedules().select(func), *offered(func)]
    assert len(schedules) == 3
    for schedule in schedules:
        binary = compile_kernel(scheduled(func, schedule), SM90)
        assert "cp.async.bulk.tensor" in binary.ptx and "wgmma.mma_async" in binary.ptx
        assert (binary.spill_bytes, binary.scratch_bytes) == (0, 256)
    assert not offered(func, SM80) and not offered(linear(512, 512, 512, "bf16"))
    assert SelectGpuSchedules().select(func)[0].descriptors


@pytest.mark.parametrize(
    ("func", "schedule", "message"),
    [
        (linear(64, 64, 67, "bf16"), SMALL, "aligned 16-bit matrices"),
        (linear(64, 64, 64, "f32"), SMALL, "aligned 16-bit matrices"),
        (linear(64, 64, 64, "bf16"), replace(SMALL, programs=None), "need a persistent grid"),
        (linear(64, 64, 64, "bf16"), replace(SMALL, programs=0), "1 to 65535 programs"),
        (linear(64, 64, 64, "bf16"), replace(SMALL, k=512), "at most 256"),
    ],
)
def test_what_they_cannot_describe_is_refused(func, schedule, message):
    with pytest.raises(VerifyException, match=message):
        scheduled(func, schedule)


def test_each_launch_and_each_node_has_scratch_memory_of_its_own(monkeypatch):
    stub, live, fresh = StubDriver.install(), {}, itertools.count(1 << 20, 1 << 20)

    def allocate(size, *stream):
        live[address := next(fresh)] = size
        return 0, address

    def free(address, *stream):
        del live[address]
        return (0,)

    for suffix in "", "Async":
        monkeypatch.setattr(cu, f"cuMemAlloc{suffix}", allocate)
        monkeypatch.setattr(cu, f"cuMemFree{suffix}", free)
    launch = CudaKernel(scheduled(linear(150, 48, 80, "bf16")), SM90).bind([])
    launch(0, ADDRESSES)
    assert not live
    graph = CudaGraph([(launch, ADDRESSES, ()), (launch, ADDRESSES, ())])
    graph.patch([(1, ADDRESSES[::-1])])
    graph(0, ())
    assert [(x.grid[0], *x.arguments[-2:]) for x in stub.launches] == [
        (4, n << 20, 0) for n in (1, 2, 3)
    ]
    assert [*live.values()] == [4 * 256] * 2
    del graph
    gc.collect()
    assert not live


@pytest.mark.skipif(
    triton.__version__.startswith("3.6."), reason="its interpreter's loops fail with NumPy 2.4"
)
def test_standalone_source(tmp_path):
    build = GraphBuilder()
    x, w = build.input("x", torch.float16, (150, 80)), build.input("w", torch.float16, (80, 48))
    run_passes(module := build.finish(x @ w), [Compile("sm_90")])
    scheduled(*kernel.kernels(module).values())
    (tmp_path / "case.py").write_text(standalone_source(module, {}, SM90))
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", STANDALONE], cwd=tmp_path, env=environment, check=True)
