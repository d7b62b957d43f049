"""The few calls of the CUDA driver that load and launch a binary.

Calling it directly needs no C compiler at run time, and is the same for every version of Triton.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_uint, c_void_p

from transroad.codegen.triton.compiler import Binary
from transroad.support.errors import Error

LIBRARY = "libcuda.so.1"
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8

_LOADED: dict[tuple[str, int, bytes], c_void_p] = {}
"""A recorded graph may hold a function, so none is unloaded, and none is loaded twice."""


class LaunchConfig(ctypes.Structure):
    """`CUlaunchConfig`."""

    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


class Driver:
    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL(LIBRARY)
        except OSError as error:
            hint = "install NVIDIA's driver, or run on CPU tensors"
            raise Error(f"cannot load the CUDA driver: {error}", hint=hint) from None
        self.launch = self._library.cuLaunchKernelEx
        self._call("cuInit", 0)

    def current_context(self) -> int:
        """The thread's context. As in CUDA's runtime, it starts as the first device's."""
        context, device = c_void_p(), c_int()
        self._call("cuCtxGetCurrent", byref(context))
        if not context.value:
            self._call("cuDeviceGet", byref(device), 0)
            self._call("cuDevicePrimaryCtxRetain", byref(context), device)
            self._call("cuCtxSetCurrent", context)
        return context.value or 0

    @contextmanager
    def using(self, context: int) -> Iterator[None]:
        self._call("cuCtxPushCurrent_v2", c_void_p(context))
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def load(self, binary: Binary) -> c_void_p:
        """A function in the current context."""
        if (key := (LIBRARY, self.current_context(), binary.cubin)) not in _LOADED:
            _LOADED[key] = self._load(binary)
        return _LOADED[key]

    def _load(self, binary: Binary) -> c_void_p:
        module, function = c_void_p(), c_void_p()
        self._call("cuModuleLoadData", byref(module), binary.cubin)
        self._call("cuModuleGetFunction", byref(function), module, binary.name.encode())
        shared = _MAX_DYNAMIC_SHARED_SIZE_BYTES, binary.shared_bytes
        self._call("cuFuncSetAttribute", function, *shared)
        return function

    def check(self, status: int, action: str) -> None:
        if status:
            text = c_char_p()
            self._library.cuGetErrorString(status, byref(text))
            reason = (text.value or b"unknown error").decode()
            hint = "an earlier kernel may be at fault: set CUDA_LAUNCH_BLOCKING=1 to find it"
            raise Error(f"{action} failed with CUDA error {status}: {reason}", hint=hint)

    def _call(self, name: str, *arguments: object) -> None:
        self.check(getattr(self._library, name)(*arguments), name)
