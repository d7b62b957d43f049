"""Compiles kernels ahead of time. It needs no GPU and no driver."""

import json
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction

from transroad.codegen.triton.emitter import TritonKernel
from transroad.codegen.triton.loader import LANGUAGE_LOCK, load
from transroad.codegen.triton.variants import Variant
from transroad.dialects import kernel
from transroad.dialects.kernel.gpu_schedules import WARP_THREADS
from transroad.support.errors import InternalError
from transroad.support.target import ALIGNMENT, GpuTarget
from transroad.support.utils.lazy import cached_property
from transroad.support.utils.memo import Memo

STACK_ALIGNMENT = 8


@dataclass(frozen=True)
class Binary:
    name: str
    threads: int
    shared_bytes: int
    scratch_bytes: int
    """The global memory that each program needs for itself, to hold tensor descriptors."""
    ttgir: str = field(repr=False)
    """The GPU IR after Triton's last pass above LLVM."""
    ptx: str = field(repr=False)
    cubin: bytes = field(repr=False)

    @property
    def registers(self) -> int:
        """How many each thread uses."""
        return self._usage["REG"]

    @property
    def spill_bytes(self) -> int:
        """Each thread's stack, less the arrays that the code declares, as `sin` and `cos` do."""
        arrays = map(int, re.findall(r"\.local\b.*\.b8\s+\w+\[(\d+)\]", self.ptx))
        declared = sum(size + -size % STACK_ALIGNMENT for size in arrays)
        return max(self._usage["STACK"] - declared, 0)

    @cached_property
    def _usage(self) -> dict[str, int]:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.cubin)
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
            report = subprocess.check_output(command, text=True)
        return {key: int(count) for key, count in re.findall(r"\b(REG|STACK):(\d+)", report)}


def compile_kernel(
    func: kernel.FuncOp, target: GpuTarget, variant: Variant | None = None
) -> Binary:
    """By default, the variant for the kernel's typical sizes."""
    return compile_variant(TritonKernel(func, target), variant)


def remembered(triton_kernel: TritonKernel, variant: Variant, memo: Memo) -> Binary:
    def compile() -> bytes:
        binary = compile_variant(triton_kernel, variant)
        sizes = binary.threads, binary.shared_bytes, binary.scratch_bytes
        facts = [binary.name, *sizes, binary.ttgir, binary.ptx]
        return json.dumps(facts).encode() + b"\n" + binary.cubin

    emitted = triton_kernel.emit(variant, uses_ptx=triton_kernel.uses_ptx)
    key = f"{triton_kernel.target} {triton_kernel.options} {emitted.parameters} {emitted.source}"
    facts, cubin = memo(key, compile).split(b"\n", 1)
    name, threads, shared_bytes, scratch_bytes, ttgir, ptx = json.loads(facts)
    return Binary(name, threads, shared_bytes, scratch_bytes, ttgir, ptx, cubin)


@contextmanager
def _writable_cache() -> Iterator[None]:
    """Triton cannot compile without a folder for its own cache."""
    with LANGUAGE_LOCK:
        folder = Path(triton.knobs.cache.dir)
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            # The setting is the whole process's, so such compilations take turns.
            with tempfile.TemporaryDirectory() as temporary, triton.knobs.cache.scope():
                triton.knobs.cache.dir = temporary
                yield
            return
    yield


class _LockedSource(ASTSource):  # type: ignore[misc]
    """Only the front end uses `triton.language`. MLIR, LLVM and ptxas can run in many threads."""

    def hash(self) -> Any:
        with LANGUAGE_LOCK:
            return super().hash()

    def make_ir(self, *arguments: Any, **options: Any) -> Any:
        with LANGUAGE_LOCK:
            return super().make_ir(*arguments, **options)


def compile_variant(triton_kernel: TritonKernel, variant: Variant | None) -> Binary:
    # Only Triton knows which of a prologue's loads it will buffer, so the depth is found by trial.
    for stages in range(triton_kernel.grid.stages, 0, -1):
        try:
            binary = _compile(triton_kernel, variant, stages)
        except InternalError:  # Triton's passes that pipeline a loop fail on some valid kernels
            binary = _compile(triton_kernel, variant, stages=1)
        if binary.shared_bytes <= triton_kernel.target.shared_bytes:
            return binary
    limit = triton_kernel.target.shared_bytes
    needs = f"needs {binary.shared_bytes} bytes of shared memory, of {limit}"
    raise triton_kernel.error(needs, "choose a target with more, or fuse less into its operands")


def _compile(triton_kernel: TritonKernel, variant: Variant | None, stages: int) -> Binary:
    emitted = triton_kernel.emit(variant, None, stages, triton_kernel.uses_ptx)
    signature = {parameter.name: parameter.type for parameter in emitted.parameters}
    hints = {
        (position,): [["tt.divisibility", ALIGNMENT]]
        for position, parameter in enumerate(emitted.parameters)
        if parameter.is_aligned
    }
    options = triton_kernel.options | {"num_stages": stages}
    target = GPUTarget("cuda", triton_kernel.target.capability, WARP_THREADS)
    with _writable_cache():
        function: JITFunction = load(emitted)[emitted.name]
        try:
            compiled = triton.compile(
                _LockedSource(function, signature, {}, hints), target, options
            )
        except (triton.TritonError, RuntimeError) as error:
            raise InternalError(f"Triton rejected this kernel:\n{emitted.source}") from error
    facts = compiled.metadata
    sizes = facts.num_warps * WARP_THREADS, facts.shared, facts.global_scratch_size
    code = compiled.asm
    return Binary(facts.name, *sizes, code["ttgir"], code["ptx"], code["cubin"])
