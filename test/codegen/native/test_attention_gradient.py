from dataclasses import replace

import pytest
import torch

from helpers.attention import bias_of_keys, gradients, hiding, sliding_mask, stored_bias
from helpers.engines import Comparison, main, threads
from transroad.codegen.native.emitter import llvm_source
from transroad.codegen.native.jit import assembly, host_target
from transroad.dialects import kernel
from transroad.engine.native import NativeEngine
from transroad.support.dtypes import DType
from transroad.support.target import CPU_TARGETS
from transroad.transforms.pipeline import Compile
from transroad.transforms.running import run_passes

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("causal", "bias"),
    [(True, None), (False, sliding_mask), pytest.param(True, stored_bias, marks=slow)],
)
def test_symbolic_lengths(check, causal, bias):
    lengths = (1, 1), (2, 203), (7, 193), (410, 31), (205, 400), (400, 390), (3, 0), (0, 3)
    module = gradients("m", "j", 20, 19, causal=causal, bias=bias)
    check(module, [{"m": m, "j": j} for m, j in lengths])


@pytest.mark.parametrize(
    "shape",
    [
        (5, 3, 1, 1),
        *(pytest.param(x, marks=slow) for x in [(13, 200, 70, 70), (1, 1, 32, 32), (0, 3, 4, 4)]),
        pytest.param((384, 192, 16, 32), marks=slow),
    ],
    ids=str,
)
@pytest.mark.parametrize("causal", [False, pytest.param(True, marks=slow)])
def test_static_sizes(check, shape, causal):
    check(gradients(*shape, causal=causal))


@pytest.mark.parametrize(
    "dtype", [DType.bfloat16, pytest.param(DType.float16, marks=slow)], ids=str
)
def test_narrow_floats(check, dtype):
    check(gradients(6, 35, 16, 16, dtype, bias=bias_of_keys), tolerance=1e-2)


def test_hidden_queries_and_keys(check):
    check(gradients(210, 200, 8, 8, bias=stored_bias), fill=hiding(210, 200))


def test_threads_do_not_change_a_bit(engine):
    function = main(gradients(402, 402, 8, 8, causal=True), engine)
    inputs, found = [torch.randn(402, 2, 8) for _ in range(4)], []
    for count in (1, 5):
        with threads(count):
            found.append(function(inputs))
    assert all(map(torch.equal, *found))


@slow
@pytest.mark.parametrize("name", ["avx512", "neon"])
def test_the_tiles_of_other_targets_on_this_processor(name):
    other = CPU_TARGETS[name]
    engine = NativeEngine(replace(host_target(), lanes=other.lanes, registers=other.registers))
    comparison = Comparison(gradients("m", "j", 20, 70, causal=True, bias=sliding_mask), engine)
    for m, j in (1, 1), (7, 193), (410, 390):
        comparison.check(m=m, j=j)


@slow
@pytest.mark.parametrize("name", ["avx2", "avx512", "neon"])
def test_every_target_compiles(name):
    module, target = gradients(200, 200, 64, 64, bias=sliding_mask), CPU_TARGETS[name]
    run_passes(module, [Compile(name)])
    text = assembly(llvm_source(kernel.kernels(module).values(), target), target)
    assert text.count(".packed_attention_gradient:") == 3
