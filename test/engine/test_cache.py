"""The disk cache."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import transroad
from helpers.engines import main
from helpers.graphs import Graph
from transroad.codegen.native.jit import host_target
from transroad.engine.cache import DiskCache
from transroad.engine.native import NativeEngine
from transroad.support.dtypes import DType


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TRANSROAD_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def scaling(factor=2.0):
    graph = Graph()
    return graph.finish(graph.variable("w", DType.float32, (4,)).read() * factor)


def run(module, **options):
    with transroad.Session(**options) as session:
        graph = session.add_graph(module)
        session.variables["w"].write(w := torch.rand(4) + 1)
        return graph(), w


COUNT_COMPILATIONS = """
import torch, transroad
from helpers.branching_graphs import branching_graph
from transroad.codegen.native import jit
from transroad.codegen.triton import compiler, emitter, variants
from transroad.dialects import kernel
from transroad.engine import cache
from transroad.support.target import SM90
from transroad.transforms.fusion.fuse import Fuse
from transroad.transforms.scheduling.gpu import SelectGpuSchedules

calls = []
for owner, name in (jit, "_optimized"), (compiler, "compile_variant"), (Fuse, "apply"):
    setattr(owner, name, lambda *a, f=getattr(owner, name), n=name: calls.append(n) or f(*a))
graph = transroad.Session().add_graph(branching_graph(1, steps=4))
results = graph(*torch.ones(4, 3, 8))
*_, function = kernel.kernels(graph.explain().modules[0].clone()).values()
function.schedules = SelectGpuSchedules().select(function)
plan = emitter.TritonKernel(function, SM90)
binary = compiler.remembered(plan, variants.GENERAL, cache.DiskCache.from_environment().remember)
print(sorted(set(calls)))
print(graph.explain(), results, binary, len(binary.cubin))
"""


def test_a_second_process_compiles_nothing(folder):
    def process(seed):
        settings = {"PYTHONHASHSEED": seed, "PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, "-c", COUNT_COMPILATIONS]
        return subprocess.check_output(command, env=os.environ | settings, text=True).split("\n", 1)

    (cold, built), (warm, loaded) = process("1"), process("2")
    assert (cold, warm) == ("['_optimized', 'apply', 'compile_variant']", "[]")
    assert loaded == built


def test_keys_follow_the_ir_options_and_target_but_not_weights(folder):
    def is_new(work):
        before = set(folder.glob("*"))
        work()
        return set(folder.glob("*")) != before

    def build_for(target):
        graph = Graph()
        return main(graph.finish(-graph.tensor(4)), NativeEngine(target))

    assert is_new(lambda: run(scaling()))
    assert not is_new(lambda: run(scaling()))
    assert is_new(lambda: run(scaling(), streams=2))
    assert is_new(lambda: run(scaling(3.0)))
    assert is_new(lambda: build_for(host_target()))
    assert is_new(lambda: build_for(replace(host_target(), cache_bytes=1 << 15)))


def test_kernels_that_differ_in_the_sign_of_zero_differ(folder):
    assert [run(scaling(zero))[0][0].signbit().all() for zero in (0.0, -0.0)] == [False, True]


@pytest.mark.parametrize(
    "damage", [lambda x: b"", lambda x: x[:-1], lambda x: x[:-9] + bytes([x[-9] ^ 1]) + x[-8:]]
)
def test_a_damaged_entry_is_made_again(folder, damage):
    run(scaling())
    entries = {path: path.read_bytes() for path in folder.iterdir()}
    for path, entry in entries.items():
        path.write_bytes(damage(entry))
    (y,), w = run(scaling())
    assert_close(y, 2 * w)
    assert {path: path.read_bytes() for path in folder.iterdir()} == entries


def test_a_folder_that_cannot_be_written_only_costs_time(folder):
    folder.write_text("a file is in the way")
    (y,), w = run(scaling())
    assert_close(y, 2 * w)


def test_the_size_is_bounded_and_what_is_used_stays(tmp_path):
    cache = DiskCache(tmp_path, 10_000)
    (tmp_path / "notes.txt").touch()
    cache.remember("favourite", lambda: b"kept")
    for number, size in enumerate([*[900] * 30, 20_000]):
        for path in tmp_path.iterdir():  # the clock may not have moved
            os.utime(path, (earlier := path.stat().st_mtime - 10, earlier))
        assert cache.remember("favourite", bytes) == b"kept"
        cache.remember(str(number), lambda size=size: bytes(size))
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 10_000
    assert cache.remember("29", bytes) == bytes(900)
    assert (tmp_path / "notes.txt").exists()


def test_many_users_share_a_folder_while_it_is_trimmed(tmp_path):
    def use(number):
        payload = bytes([number % 9]) * 1000
        return DiskCache(tmp_path, 5000).remember(str(number % 9), lambda: payload) == payload

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(use, range(300)))


def test_the_limit_comes_from_the_environment(folder, monkeypatch):
    monkeypatch.setenv("TRANSROAD_CACHE_MB", "0")
    run(scaling())
    assert not folder.exists()
    monkeypatch.setenv("TRANSROAD_CACHE_MB", "lots")
    with pytest.raises(transroad.Error, match="TRANSROAD_CACHE_MB is 'lots'"):
        transroad.Session()
