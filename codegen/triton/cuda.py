"""Launches compiled kernels on a GPU."""

import struct
import threading
from collections.abc import Iterable, Mapping, Sequence
from ctypes import addressof, c_uint64, c_void_p
from typing import Any

from cuda.bindings import driver as cu

from transroad.codegen.triton import driver
from transroad.codegen.triton.compiler import Binary, remembered
from transroad.codegen.triton.emitter import TritonKernel
from transroad.codegen.triton.variants import GENERAL, Variant, is_aligned
from transroad.dialects import kernel
from transroad.support.target import GpuTarget
from transroad.support.utils.memo import Memo, forget

SCRATCH_PARAMETERS = 2
"""Triton appends two pointers to scratch memory: for tensor descriptors, and for its profiler."""


class CudaKernel:
    """A kernel whose variants are each compiled when first needed."""

    def __init__(self, func: kernel.FuncOp, target: GpuTarget, memo: Memo = forget):
        self._triton_kernel, self._memo = TritonKernel(func, target), memo
        self._binaries: dict[tuple[TritonKernel, Variant], Binary] = {}

    def precompile(self) -> None:
        """The variant for the typical sizes."""
        self.binary(
            self._triton_kernel,
            self._triton_kernel.variants.choose(self._triton_kernel.func.size_hints),
        )

    def binary(self, triton_kernel: TritonKernel, variant: Variant) -> Binary:
        if (triton_kernel, variant) not in self._binaries:
            self._binaries[triton_kernel, variant] = remembered(triton_kernel, variant, self._memo)
        return self._binaries[triton_kernel, variant]

    def bind(
        self, sizes: Mapping[str, int] | Iterable[int], is_deterministic: bool = False
    ) -> "CudaLaunch":
        """A launch on the device that is current now, which any thread may call."""
        triton_kernel = (
            self._triton_kernel.deterministic if is_deterministic else self._triton_kernel
        )
        return CudaLaunch(self, triton_kernel, triton_kernel.named_sizes(sizes))


class CudaLaunch:
    """A kernel for one set of sizes. A call takes a stream's handle, and the addresses."""

    def __init__(self, kernel: CudaKernel, triton_kernel: TritonKernel, sizes: Mapping[str, int]):
        self._kernel, self._triton_kernel = kernel, triton_kernel
        self.programs, self.context = triton_kernel.programs(sizes), driver.current_context()
        self.may_start_early = bool(self.programs) and triton_kernel.uses_ptx
        self._buffers, self._doing = (
            len(triton_kernel.func.buffers),
            f"launching {triton_kernel.func.sym_name.data}",
        )
        # The driver reads each parameter through a pointer, so an i32 is the low half of its slot.
        values = [*[0] * triton_kernel.address_count, *sizes.values(), *[0] * SCRATCH_PARAMETERS]
        self._slots = (c_uint64 * len(values))(*values)
        starts = range(addressof(self._slots), addressof(self._slots) + 8 * len(values), 8)
        self._pointers = (c_void_p * len(values))(*starts)
        self._addresses, self._lock = (
            struct.Struct(f"{triton_kernel.address_count}Q"),
            threading.Lock(),
        )
        self._best, self.scratch_bytes = None, 0
        if self.programs:
            self._best = self._load(variant := triton_kernel.variants.choose(sizes))
            # Only a fast variant has descriptors.
            self.scratch_bytes = self.programs * kernel.binary(triton_kernel, variant).scratch_bytes

    def __call__(self, stream: int, addresses: Sequence[int]) -> None:
        if not self.programs:
            return
        if not self.scratch_bytes:
            self._launch(stream, addresses, 0)
            return
        with driver.scratch(self.context, stream, self.scratch_bytes) as scratch:
            self._launch(stream, addresses, scratch)

    def _launch(self, stream: int, addresses: Sequence[int], scratch: int) -> None:
        with self._lock:
            function, threads, shared_bytes = self._fill(addresses, scratch)
            sides = self.programs, 1, 1, threads, 1, 1
            where = driver.stream_of(stream), addressof(self._pointers), 0
            driver.queue(
                self.context, self._doing, cu.cuLaunchKernel, function, *sides, shared_bytes, *where
            )

    def call_with_node(
        self, addresses: Sequence[int], scratch: int, function: Any, *arguments: object
    ) -> Any:
        """Calls a function of the driver whose last argument describes a graph's kernel node.

        `scratch` is the address of `scratch_bytes` that only this node uses.
        """
        node = cu.CUDA_KERNEL_NODE_PARAMS()
        with self._lock:
            node.func, node.blockDimX, node.sharedMemBytes = self._fill(addresses, scratch)
            node.gridDimX, node.kernelParams = self.programs, addressof(self._pointers)
            node.gridDimY = node.gridDimZ = node.blockDimY = node.blockDimZ = 1
            return driver.call(function, *arguments, node)

    def _fill(self, addresses: Sequence[int], scratch: int) -> tuple[Any, int, int]:
        """Sets the parameters, and gives the variant that can take them."""
        if len(addresses) != self._triton_kernel.address_count:
            raise self._triton_kernel.wrong_addresses(len(addresses))
        self._addresses.pack_into(self._slots, 0, *addresses)
        self._slots[-SCRATCH_PARAMETERS] = scratch
        if self._best and is_aligned(addresses[: self._buffers]):
            return self._best
        return self._load(GENERAL)

    def _load(self, variant: Variant) -> tuple[Any, int, int]:
        """A function, with its threads and its bytes of shared memory."""
        binary = self._kernel.binary(self._triton_kernel, variant)
        function = driver.load(self.context, binary.cubin, binary.name, binary.shared_bytes)
        return function, binary.threads, binary.shared_bytes
