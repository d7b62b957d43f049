"""A CUDA driver that records launches and runs nothing.

After `stub = StubDriver.install()`, NVIDIA's own bindings send every call to it.
"""

import ctypes
import gc
import re
import struct
import subprocess
import tempfile
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import pytest
import torch
import triton

from transroad.codegen.triton import driver

INVALID_VALUE, OUT_OF_MEMORY, NOT_FOUND = 1, 2, 500
HOOKS = {
    "on_load": CFUNCTYPE(c_size_t, c_void_p),
    "on_function": CFUNCTYPE(c_int, c_size_t, c_char_p),
    "on_shared_limit": CFUNCTYPE(c_int, c_size_t, c_int),
    "on_launch": CFUNCTYPE(c_int, c_size_t, POINTER(c_uint), c_size_t, POINTER(c_void_p)),
    "on_graph": CFUNCTYPE(c_size_t),
    "on_node": CFUNCTYPE(c_size_t, c_size_t, POINTER(c_size_t), c_size_t),
    "on_early_edge": CFUNCTYPE(c_int, c_size_t, c_size_t),
    "on_kernel": CFUNCTYPE(c_int, c_size_t, c_size_t, POINTER(c_uint), POINTER(c_void_p)),
    "on_instantiate": CFUNCTYPE(c_int, c_size_t),
    "on_graph_launch": CFUNCTYPE(c_int, c_size_t, c_size_t),
    "on_destroy": CFUNCTYPE(c_int, c_size_t),
}


@dataclass
class Function:
    cubin: bytes
    name: str = ""
    shared_limit: int = 48 << 10

    @property
    def parameter_sizes(self):
        """In bytes, from the binary's EIATTR_KPARAM_INFO records, where the driver finds them."""
        records = re.findall(rb"\x04\x17\x0c\x00\x00{4}(.{8})", self.cubin, re.DOTALL)
        fields = {struct.unpack("<HHI", record) for record in records}
        return [flags >> 18 for _ordinal, _offset, flags in sorted(fields)]


@dataclass
class Launch:
    function: Function
    grid: tuple
    block: tuple
    shared_bytes: int
    arguments: list
    """The addresses, the sizes, and Triton's two null pointers to scratch memory."""
    stream: int = 0
    is_in_a_graph: bool = False


@dataclass(eq=False)
class Node:
    follows: list
    launch: Launch | None = None
    starts_early: bool = False


@dataclass(eq=False)
class Graph:
    nodes: list = field(default_factory=list)
    is_destroyed: bool = False


class StubDriver:
    """A process loads a driver only once, so there is one stub, which each test finds emptied."""

    def __init__(self):
        headers = Path(triton.__file__).parent / "backends/nvidia/include"
        with tempfile.TemporaryDirectory() as folder:
            path, source = f"{folder}/libcuda.so.1", Path(__file__).with_suffix(".c")
            options = "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"
            subprocess.run(["cc", *options, "-I", headers, source, "-o", path], check=True)
            library = ctypes.CDLL(path)
        self._objects = [None]
        """A handle is a position in this."""
        self._hooks = {name: type(getattr(self, f"_{name}")) for name, type in HOOKS.items()}
        for name, hook in self._hooks.items():
            c_void_p.in_dll(library, name).value = ctypes.cast(hook, c_void_p).value

    @classmethod
    def install(cls):
        if torch.cuda.is_available():
            pytest.skip("the real driver is loaded")
        stub = _the_stub()
        driver.load.cache_clear()
        stub.functions, stub.launches, stub.graphs, stub.settings = [], [], [], 0
        stub.error = stub.graph_error = 0  # what launches and instantiations return
        return stub

    def live_graphs(self):
        gc.collect()
        return [graph for graph in self.graphs if not graph.is_destroyed]

    def _handle(self, new, *lists):
        for each in (self._objects, *lists):
            each.append(new)
        return len(self._objects) - 1

    def _on_load(self, image):
        (sections,) = struct.unpack_from("<Q", ctypes.string_at(image, 64), 40)
        return self._handle(Function(ctypes.string_at(image, sections)), self.functions)

    def _on_function(self, handle, name):
        function = self._objects[handle]
        function.name = name.decode()
        return 0 if b".text.%s\0" % name in function.cubin else NOT_FOUND

    def _on_shared_limit(self, handle, limit):
        self._objects[handle].shared_limit = limit
        return 0

    def _launch(self, handle, dimensions, parameters):
        function = self._objects[handle]
        grid, block, shared_bytes = tuple(dimensions[:3]), tuple(dimensions[3:6]), dimensions[6]
        if 0 in (*grid, *block) or shared_bytes > function.shared_limit:
            return None
        arguments = [
            int.from_bytes(ctypes.string_at(parameters[position], size), "little")
            for position, size in enumerate(function.parameter_sizes)
        ]
        return Launch(function, grid, block, shared_bytes, arguments)

    def _on_launch(self, handle, dimensions, stream, parameters):
        if self.error or not (launch := self._launch(handle, dimensions, parameters)):
            return self.error or INVALID_VALUE
        self.launches.append(replace(launch, stream=stream))
        return 0

    def _on_graph(self):
        return self._handle(Graph(), self.graphs)

    def _on_node(self, graph, follows, count):
        node = Node([self._objects[handle] for handle in follows[:count]])
        return self._handle(node, self._objects[graph].nodes)

    def _on_early_edge(self, first, second):
        first, second = self._objects[first], self._objects[second]
        second.follows.append(first)
        second.starts_early = True
        return 0 if first.launch and second.launch else INVALID_VALUE

    def _on_kernel(self, node, handle, dimensions, parameters):
        self._objects[node].launch = launch = self._launch(handle, dimensions, parameters)
        self.settings += 1
        return 0 if launch else INVALID_VALUE

    def _on_instantiate(self, graph):
        return self.graph_error

    def _on_graph_launch(self, graph, stream):
        launches = [node.launch for node in self._objects[graph].nodes if node.launch]
        if not self.error:
            self.launches += [replace(x, stream=stream, is_in_a_graph=True) for x in launches]
        return self.error

    def _on_destroy(self, graph):
        self._objects[graph].is_destroyed = True
        return 0


_the_stub = cache(StubDriver)
