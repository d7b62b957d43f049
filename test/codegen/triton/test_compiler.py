"""What the binaries for an H100 are made of."""

import re
import threading
from dataclasses import replace

import pytest
import triton
from triton.backends.nvidia.compiler import CUDABackend

from helpers.kernel_text import add_bias, attention, layer_norm, linear, parse_kernel
from transroad.codegen.triton.compiler import compile_kernel
from transroad.codegen.triton.loader import LANGUAGE_LOCK
from transroad.support.errors import Error
from transroad.support.target import SM80, SM90

minilm = pytest.mark.parametrize(
    ("batch", "length", "type"),
    [(batch, length, type) for batch, length in ((8, 128), (1, 16)) for type in ("bf16", "f32")],
)


def fitting_ptx(func, target=SM90):
    binary = compile_kernel(func, target)
    assert binary.shared_bytes <= target.shared_bytes
    assert binary.spill_bytes == 0
    assert 0 < binary.registers * binary.threads <= 1 << 16
    return binary.ptx


def has_only_wide_accesses(ptx):
    accesses = set(re.findall(r"(ld|st)\.global(\.v4\.b32|\.v2\.b64)?", ptx))
    return {kind for kind, _ in accesses} == {"ld", "st"} and all(wide for _, wide in accesses)


@minilm
@pytest.mark.parametrize("make", [add_bias, layer_norm])
def test_memory_bound_kernels_move_128_bits_at_a_time(make, batch, length, type):
    assert has_only_wide_accesses(fitting_ptx(make(batch * length, 384, type)))


@minilm
@pytest.mark.parametrize(("n", "k"), [(384, 384), (1536, 384), (384, 1536)])
def test_matmuls_are_pipelined_on_tensor_cores(n, k, batch, length, type):
    ptx = fitting_ptx(linear(batch * length, n, k, type, gelu=n == 1536))
    assert "cp.async" in ptx
    assert (".tf32" if type == "f32" else "wgmma.mma_async" if batch > 1 else "mma.sync") in ptx


@minilm
def test_attention_uses_tensor_cores(batch, length, type):
    ptx = fitting_ptx(attention(batch, 12, length, length, 32, 32, type, biased=True))
    assert ("wgmma.mma_async" if length >= 64 else "mma.sync") in ptx


def test_symbolic_sizes_lose_nothing():
    assert has_only_wide_accesses(fitting_ptx(add_bias("s0*s1", 384, "bf16", (3, 77))))
    assert has_only_wide_accesses(fitting_ptx(add_bias("s0", "s1", "bf16", (3, 128))))
    ptx = fitting_ptx(linear("s0*s1", 384, 384, "bf16", (9, 77), transposed=False))
    assert "wgmma.mma_async" in ptx and "cp.async" in ptx


@pytest.mark.parametrize(
    "func",
    [
        linear(8192, 4096, 4096, "bf16"),
        linear(8192, 4096, 4096, "bf16", gelu=True),
        attention("s0", 12, "s1", "s1", 32, 32, "bf16", (256, 77), biased=True),
        attention(8, 32, 2048, 2048, 128, 128, "bf16", causal=True),
        attention(8, 8, 2048, 2048, 256, 256, "bf16", causal=True),
    ],
    ids=["matmul", "long epilogue", "misaligned bias", "wide heads", "widest heads"],
)
def test_large_tiles_do_not_spill(func):
    assert "wgmma.mma_async" in fitting_ptx(func)


def test_a_transpose_is_wide_on_both_sides():
    func = parse_kernel(
        "(%x: bf16[512*256]) -> (%out: bf16[512*256]) pointwise [d0 < 512, d1 < 256]",
        "%a = kernel.load %x at [512*d1 + d0] : bf16\nkernel.store %out, %a at [256*d0 + d1]",
    )
    assert has_only_wide_accesses(fitting_ptx(func))


def test_float32_takes_three_products_unless_tf32_is_allowed():
    exact, fast = (fitting_ptx(linear(64, 32, 16, "f32", tf32=flag)) for flag in (False, True))
    assert exact.count("mma.sync") > 0 and exact.count("mma.sync") % 3 == 0
    assert fast.count("wgmma.mma_async") == 16 // 8


def test_the_pipeline_shrinks_to_fit_shared_memory():
    ptx = fitting_ptx(linear(1024, 384, 1536, "bf16"), replace(SM80, shared_bytes=48 << 10))
    assert ".target sm_80" in ptx


def test_a_lone_row_is_pipelined_on_the_older_gpu():
    assert "cp.async" in fitting_ptx(linear(1, 64, 512, "bf16", transposed=False), SM80)


def test_a_gemv_reads_its_weight_straight_into_registers():
    ptx = fitting_ptx(linear(1, 2048, 2048, "bf16"))
    assert ptx.count("ld.global.v4.b32") == 10 and "cp.async" not in ptx


def test_only_on_an_h100_a_kernel_starts_by_waiting_for_those_before():
    func = add_bias(16, 384, "bf16")
    assert "ld.global" not in fitting_ptx(func).partition("griddepcontrol.wait")[0]
    assert "griddepcontrol" not in fitting_ptx(func, SM80)


def test_a_kernel_that_triton_cannot_pipeline_takes_one_stage(monkeypatch):
    stock = triton.compile

    def only_unpipelined(source, target, options):
        if options["num_stages"] > 1:
            raise RuntimeError("PassManager::run failed")
        return stock(source, target, options)

    monkeypatch.setattr(triton, "compile", only_unpipelined)
    ptx = fitting_ptx(linear(2, 64, 512, "bf16"), SM80)
    assert "mma.sync" in ptx and "cp.async" not in ptx


def test_only_the_front_end_holds_the_language_lock(monkeypatch, tmp_path):
    stock, was_free = CUDABackend.make_ttir, []

    def try_the_lock():
        was_free.append(LANGUAGE_LOCK.acquire(blocking=False))
        if was_free[-1]:
            LANGUAGE_LOCK.release()

    def make_ttir(*arguments):
        (other := threading.Thread(target=try_the_lock)).start()
        other.join()
        return stock(*arguments)

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(CUDABackend, "make_ttir", staticmethod(make_ttir))
    compile_kernel(add_bias(3, 16, "f32"), SM90)
    assert was_free == [True]


def test_a_kernel_that_cannot_fit_is_an_error():
    with pytest.raises(Error, match=r"'linear' needs \d+ bytes of shared memory, of 64"):
        compile_kernel(linear(16, 16, 16, "bf16"), replace(SM90, shared_bytes=64))


@pytest.mark.parametrize(("read", "written"), [("24*d1 + d0", "32*d0 + d1"), ("32*d0 + d1",) * 2])
def test_a_sum_of_few_parts_reads_128_bits_at_a_time(read, written):
    func = parse_kernel(
        "(%x: f32[3072]) -> (%out: f32[768]) reduction [d0 < 24, d1 < 32, r0 < 4]",
        f"%a = kernel.load %x at [768*r0 + {read}] : f32\n"
        f'%sum = kernel.reduce "sum" %a : f32\nkernel.store %out, %sum at [{written}]',
    )
    assert set(re.findall(r"ld\.global\S*", fitting_ptx(func))) == {"ld.global.v4.b32"}


def test_a_wide_residual_does_not_spill():
    func = parse_kernel(
        "(%x: bf16[6272*1024], %w: bf16[2048*1024], %r: f32[6272*2048]) -> (%out: f32[6272*2048])"
        " contraction [m < 6272, n < 2048, k < 1024]",
        "%a = kernel.load %x at [1024*m + k] : bf16\n%b = kernel.load %w at [1024*n + k] : bf16\n"
        "%c = kernel.contract %a, %b : (bf16, bf16) -> f32\n"
        "%d = kernel.load %r at [2048*m + n] : f32\n"
        "%e = arith.addf %c, %d : f32\nkernel.store %out, %e at [2048*m + n]",
    )
    assert "wgmma.mma_async.sync.aligned.m64n256" not in fitting_ptx(func)


def test_the_table_that_a_sine_keeps_on_the_stack_is_no_spill():
    func = parse_kernel(
        "(%x: f32[64]) -> (%out: f32[64]) pointwise [d0 < 64]",
        "%a = kernel.load %x at [d0] : f32\n%b = math.sin %a : f32\nkernel.store %out, %b at [d0]",
    )
    assert ".local" in fitting_ptx(func)
