"""The CUDA driver, through NVIDIA's bindings.

Calling it directly needs no C compiler at run time, and is the same for every version of Triton.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from cuda.bindings import driver as cu

from transroad.support.errors import Error


class DriverError(Error):
    """The CUDA driver refused a call."""


def call(function: Callable[..., Any], *arguments: object, doing: str = "") -> Any:
    """The result of one of the driver's functions, if it has one."""
    status, *results = function(*arguments)
    if status:
        reason = (cu.cuGetErrorString(status)[1] or b"unknown error").decode()
        message = f"{doing or function.__name__} failed with CUDA error {int(status)}: {reason}"
        hint = "an earlier kernel may be at fault: set CUDA_LAUNCH_BLOCKING=1 to find it"
        raise DriverError(message, hint=hint)
    return results[0] if results else None


def current_context() -> int:
    """The thread's context. As in CUDA's runtime, it starts as the first device's."""
    call(cu.cuInit, 0)
    if not int(context := call(cu.cuCtxGetCurrent)):
        context = call(cu.cuDevicePrimaryCtxRetain, call(cu.cuDeviceGet, 0))
        call(cu.cuCtxSetCurrent, context)
    return int(context)


@contextmanager
def using(context: int) -> Iterator[None]:
    """Calls inside go to `context`, and do not spoil a stream capture that any thread has begun."""
    relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    call(cu.cuCtxPushCurrent, context)
    mode = call(cu.cuThreadExchangeStreamCaptureMode, relaxed)
    try:
        yield
    finally:
        call(cu.cuThreadExchangeStreamCaptureMode, mode)
        call(cu.cuCtxPopCurrent)


@cache
def load(context: int, cubin: bytes, name: str, shared_bytes: int) -> Any:
    """A caller's CUDA graph may hold the function, so it is never unloaded."""
    limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    with using(context):
        function = call(cu.cuModuleGetFunction, call(cu.cuModuleLoadData, cubin), name.encode())
        call(cu.cuFuncSetAttribute, function, limit, shared_bytes)
    return function


def queue(context: int, doing: str, function: Callable[..., Any], *arguments: object) -> None:
    """Calls a function that queues work. It costs no switch of context unless it needs one."""
    if function(*arguments)[0]:  # most often, a thread that has not used this device yet
        with using(context):
            call(function, *arguments, doing=doing)


@contextmanager
def scratch(context: int, stream: int, size: int) -> Iterator[int]:
    """Memory for what is queued on `stream` meanwhile. A caller's capture records it as its own."""
    with using(context):
        address = call(cu.cuMemAllocAsync, size, stream_of(stream))
        try:
            yield int(address)
        finally:
            call(cu.cuMemFreeAsync, address, stream_of(stream))


def stream_of(handle: int) -> int:
    """To PyTorch, 0 is the legacy default stream. The bindings can be set to mean another."""
    return handle or int(cu.CU_STREAM_LEGACY)
