"""A CUDA driver that records launches and runs nothing.

`stub = StubDriver.install(monkeypatch, tmp_path)` sends every `CudaKernel` bound afterwards to it.
"""

import ctypes
import re
import struct
import subprocess
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from dataclasses import dataclass
from pathlib import Path

import triton

from transroad.codegen.triton import driver

INVALID_VALUE, NOT_FOUND = 1, 500
HOOKS = {
    "on_load": CFUNCTYPE(c_size_t, c_void_p),
    "on_function": CFUNCTYPE(c_int, c_size_t, c_char_p),
    "on_shared_limit": CFUNCTYPE(c_int, c_size_t, c_int),
    "on_launch": CFUNCTYPE(c_int, c_size_t, POINTER(c_uint), c_size_t, POINTER(c_void_p)),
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
    stream: int
    arguments: list
    """The addresses, the sizes, and Triton's two null pointers to scratch memory."""


class StubDriver:
    def __init__(self, folder):
        self.functions, self.launches = [], []
        self.error = 0
        """What launches return."""
        self.path = str(folder / "libcuda-stub.so")
        headers = Path(triton.__file__).parent / "backends/nvidia/include"
        source = Path(__file__).with_suffix(".c")
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-I", headers, source, "-o", self.path], check=True
        )
        library = ctypes.CDLL(self.path)
        self._hooks = {name: type(getattr(self, f"_{name}")) for name, type in HOOKS.items()}
        for name, hook in self._hooks.items():
            c_void_p.in_dll(library, name).value = ctypes.cast(hook, c_void_p).value

    @classmethod
    def install(cls, monkeypatch, folder):
        stub = cls(folder)
        monkeypatch.setattr(driver, "LIBRARY", stub.path)
        monkeypatch.setattr(driver, "stub", stub, raising=False)  # keeps the hooks alive
        return stub

    def _on_load(self, image):
        (sections,) = struct.unpack_from("<Q", ctypes.string_at(image, 64), 40)
        self.functions.append(Function(ctypes.string_at(image, sections)))
        return len(self.functions)

    def _on_function(self, handle, name):
        function = self.functions[handle - 1]
        function.name = name.decode()
        return 0 if b".text.%s\0" % name in function.cubin else NOT_FOUND

    def _on_shared_limit(self, handle, limit):
        self.functions[handle - 1].shared_limit = limit
        return 0

    def _on_launch(self, handle, dimensions, stream, parameters):
        function = self.functions[handle - 1]
        grid, block, shared_bytes = tuple(dimensions[:3]), tuple(dimensions[3:6]), dimensions[6]
        if self.error or 0 in grid or shared_bytes > function.shared_limit:
            return self.error or INVALID_VALUE
        arguments = [
            int.from_bytes(ctypes.string_at(parameters[position], size), "little")
            for position, size in enumerate(function.parameter_sizes)
        ]
        self.launches.append(Launch(function, grid, block, shared_bytes, stream, arguments))
        return 0
