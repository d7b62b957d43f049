"""What the code for each target is made of, whether or not this processor can run it."""

import re
from operator import attrgetter

import pytest
from llvmlite import binding

from helpers.graphs import Graph
from transroad.codegen.native.emitter import algorithms, llvm_source
from transroad.codegen.native.jit import assembly, host_target
from transroad.dialects import kernel
from transroad.dialects.ge import compositions
from transroad.support.dtypes import DType
from transroad.support.errors import Error
from transroad.support.target import CPU_TARGETS
from transroad.transforms.pipeline import Compile
from transroad.transforms.running import run_passes

FMA = {"avx2": r"vfmadd\d+ps\s.*%ymm", "avx512": r"vfmadd\d+ps\s.*%zmm", "neon": r"fmla\s+v\d+\.4s"}
VECTOR_ON_STACK = r"%[xyz]mm.*\(%rsp\)|\(%rsp\).*%[xyz]mm|\bq\d+, \[sp"

targets = pytest.mark.parametrize("name", FMA)


def assembly_of(module, name):
    run_passes(module, [Compile(name)])
    target = CPU_TARGETS[name]
    return assembly(llvm_source(kernel.kernels(module).values(), target), target)


def innermost_loops(text):
    """The blocks that jump back to their own label."""
    blocks = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)+)", text, re.MULTILINE)
    return [body[: jump.end()] for label, body in blocks if (jump := re.search(f"{label}\n", body))]


@targets
@pytest.mark.parametrize("rows", [600, 32, 12], ids=["packed", "swapped", "dot_product"])
def test_a_matmul_keeps_its_tile_in_registers(name, rows):
    graph = Graph()
    y = graph.tensor(rows, 384) @ graph.tensor(384, 384).T + graph.tensor(384)
    loops = innermost_loops(assembly_of(graph.finish(y), name))
    hottest = max(loops, key=lambda loop: len(re.findall(FMA[name], loop)))
    assert len(re.findall(FMA[name], hottest)) >= CPU_TARGETS[name].registers * 3 // 4
    assert not re.search(VECTOR_ON_STACK, hottest)


@targets
def test_the_other_kinds_use_vectors_and_no_library(name):
    graph = Graph()
    x = graph.tensor("n", 35, dtype=DType.bfloat16)
    mixed, _ = graph.attention(x, x, x, None, 1.0, causal=True)
    results = (
        compositions.softmax(mixed.cast(DType.float32), 1),
        compositions.gelu(graph.tensor(99)),
    )
    text = assembly_of(graph.finish(*results), name)
    functions = re.findall(r"^\w+\.(\w+):\n(.*?)^\.Lfunc_end", text, re.MULTILINE | re.DOTALL)
    assert {kind for kind, _ in functions} == {
        "decode_attention",
        "packed_attention",
        "vector_reduction",
        "vector_loop",
    }
    assert all(re.search(FMA[name], body) for _, body in functions)
    assert not re.search(r"\t(callq?|bl)\t(?!.*memset)", text)


@pytest.mark.parametrize("name", ["avx2", "avx512"])
def test_floats_become_integers_in_vectors(name):
    graph = Graph()
    text = assembly_of(graph.finish(graph.tensor(256).cast(DType.int32)), name)
    assert "vcvttps2dq" in text
    assert "vcvttss2si" not in text


@pytest.mark.parametrize("triple", ["x86_64-pc-windows-msvc", "riscv64-unknown-linux-gnu"])
def test_an_unsupported_platform_is_an_error(triple, monkeypatch):
    monkeypatch.setattr(binding, "get_process_triple", lambda: triple)
    with pytest.raises(Error, match=f"no native kernels for {triple}"):
        host_target()


def test_bfloat16_weights_are_multiplied_in_pairs():
    graph = Graph()
    w = graph.variable("w", DType.bfloat16, (384, 384)).read()
    y = graph.tensor(600, 384, dtype=DType.bfloat16) @ w.T
    loops = innermost_loops(assembly_of(graph.finish(y), "avx512_bf16"))
    hottest = max(loops, key=lambda loop: loop.count("vdpbf16ps"))
    assert hottest.count("vdpbf16ps") >= 24
    assert not re.search(VECTOR_ON_STACK, hottest)


@pytest.mark.parametrize(
    ("triple", "features", "name"),
    [
        ("x86_64", ["avx2"], "avx2"),
        ("x86_64", ["avx2", "avx512bw"], "avx512"),
        ("x86_64", ["avx2", "avx512bw", "avx512bf16"], "avx512_bf16"),
        ("arm64", ["neon"], "neon"),
    ],
)
def test_the_host_is_described_by_its_features(triple, features, name, monkeypatch):
    found = binding.FeatureMap.fromkeys(features, True)
    monkeypatch.setattr(binding, "get_host_cpu_features", lambda: found)
    monkeypatch.setattr(binding, "get_process_triple", lambda: f"{triple}-unknown-linux-gnu")
    facts = attrgetter("lanes", "registers", "has_bf16_dots")
    assert facts(host_target()) == facts(CPU_TARGETS[name])


@targets
def test_scratch_matrices_start_on_cache_lines(name):
    graph = Graph()
    x = graph.tensor(50, 35)
    module = graph.finish(*graph.attention(x, x, x, None, 1.0, causal=False))
    run_passes(module, [Compile(name)])
    (function,) = kernel.kernels(module).values()
    (algorithm,) = algorithms(function, CPU_TARGETS[name])
    assert {4 * offset % 64 for offset in algorithm.scratch_offsets()} == {0}


@targets
def test_a_product_is_rounded_before_it_is_used(name):
    """Otherwise `x * y - x * y` is not 0, nor is a scaled softmax's peak less itself."""
    graph = Graph()
    x, y, z = (graph.tensor(1024) for _ in range(3))
    assert not re.search(
        r"vfn?m(add|sub)|fml[as]", assembly_of(graph.finish(x * y - z, z + y * z), name)
    )
