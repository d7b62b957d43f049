"""Writes the graphs of a corpus of models, and the Triton and LLVM that is generated for them.

A change that should leave kernels alone is checked by `diff -r` of two such folders.
"""

import argparse
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from xdsl.dialects.builtin import ModuleOp

import transroad
from benchmarks import contenders, training
from benchmarks.architectures import ARCHITECTURES
from benchmarks.models import Model
from benchmarks.workloads import WORKLOADS
from transroad.codegen.native.emitter import llvm_source
from transroad.codegen.triton.emitter import triton_source
from transroad.dialects import kernel
from transroad.dialects.text import parse, show
from transroad.support.target import TARGETS, GpuTarget
from transroad.transforms.pipeline import graph_passes, lowering_passes
from transroad.transforms.running import run_passes
from transroad.transforms.variables.storage import StoragePlan

SHALLOW = {"num_hidden_layers": 1, "n_layer": 1, "depths": [1, 1, 1, 1]}
"""More layers would repeat their kernels."""

CORPUS = {
    "minilm-1.session": ["avx512", "avx2", "neon", "sm_90", "avx512_bf16+bf16", "sm_90+bf16"],
    "minilm-1.compile": ["avx512", "avx2", "sm_90"],
    "minilm-8.symbolic": ["avx512", "sm_90"],
    "gpt2-decode.compile": ["avx512", "sm_90"],
    "smollm-decode.session": ["avx512", "avx512_bf16+bf16", "sm_90", "sm_80+bf16"],
    "resnet-1.session": ["avx512", "avx2+winograd", "sm_90"],
    "resnet-1.compile": ["avx512"],
    "convnext.session": ["avx2", "sm_90"],
    "cnn-train.session": ["avx512", "avx512+bf16", "sm_90"],
}
"""Each is a workload and its route, with targets and their options."""


@dataclass
class Captured(BaseException):
    module: ModuleOp


class Capturing(transroad.Engine):
    def optimize_graph(self, module):
        raise Captured(module)


def graph_of(name):
    workload_name, route = name.split(".")
    workload = (WORKLOADS | ARCHITECTURES)[workload_name]
    if isinstance(source := workload.model, Model):
        usual = source.architecture.config_class()
        shallow = {key: value for key, value in SHALLOW.items() if key in vars(usual)}
        workload = replace(workload, model=replace(source, config={**source.config, **shallow}))
    model, inputs = workload.load("cpu", random_weights=True)
    routes = training.OURS if workload.trains else contenders.OURS | contenders.VARIANTS
    torch.compiler.reset()
    try:
        with torch.no_grad():
            routes[route](model, inputs, "cpu", engine=Capturing)()
    except Captured as captured:
        return show(captured.module)
    raise AssertionError(f"{name} built no graph")


def code_of(graph, variant):
    name, *options = variant.split("+")
    module, target = parse(graph), TARGETS[name]
    passes = graph_passes(target, narrows="bf16" in options, winograd="winograd" in options)
    run_passes(module, passes)
    modules = [module, *(x.refresh for x in StoragePlan.of(module).derived.values())]
    source = triton_source if isinstance(target, GpuTarget) else llvm_source
    for each in modules:
        run_passes(each, lowering_passes(target))
    return "\n".join(source(kernel.kernels(each).values(), target) for each in modules)


def main():
    parser = argparse.ArgumentParser(prog="make corpus", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--graphs", type=Path, help="an earlier folder, whose graphs are reused")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name, variants in CORPUS.items():
        earlier = arguments.graphs and arguments.graphs / f"{name}.mlir"
        graph = earlier.read_text() if earlier else graph_of(name)
        (arguments.folder / f"{name}.mlir").write_text(graph)
        for variant in variants:
            suffix = "py" if variant.startswith("sm_") else "ll"
            (arguments.folder / f"{name}.{variant}.{suffix}").write_text(code_of(graph, variant))


if __name__ == "__main__":
    main()
