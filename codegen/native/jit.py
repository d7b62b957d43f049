"""LLVM IR to machine code, in this process."""

import ctypes
import os
import struct
import sys
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import llvmlite.binding as llvm

from transroad.codegen.native import llvmlite_patches
from transroad.support.errors import Error
from transroad.support.target import ByteDots, CpuTarget
from transroad.support.utils.jobs import cores

_SC_LEVEL2_CACHE_SIZE = 191
"""glibc's name, which Python lacks."""
_USUAL_L2_BYTES = 512 << 10
_REQUEST_TILES = 158, 0x1023, 18
"""`arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)`, without which Linux traps AMX."""


def host_target() -> CpuTarget:
    triple = llvm.get_process_triple()
    if not triple.startswith(("x86_64", "aarch64", "arm64")) or "windows" in triple:
        hint = 'they need x86-64 or ARM64, on Linux or macOS; try WSL, or engine="reference"'
        raise Error(f"there are no native kernels for {triple}", hint=hint)
    features = llvm.get_host_cpu_features()
    if features.get("avx512bw"):
        lanes = 16
    elif features.get("avx2"):
        lanes = 8
    else:
        lanes = 4
    registers = 32 if lanes == 16 or triple.startswith(("aarch64", "arm64")) else 16
    has_dots = lanes == 16 and bool(features.get("avx512bf16"))
    cpu = llvm.get_host_cpu_name()
    dots = _byte_dots(features, lanes)
    return CpuTarget(
        triple, cpu, features.flatten(), lanes, registers, _l2_bytes(), has_dots, dots, cores()
    )


def _byte_dots(features: Mapping[str, bool], lanes: int) -> ByteDots:
    if not features.get("avx512vnni" if lanes == 16 else "avxvnni"):
        return ByteDots.sdot if features.get("dotprod") else ByteDots.madd
    has_tiles = lanes == 16 and features.get("amx-int8") and sys.platform == "linux"
    is_allowed = has_tiles and ctypes.CDLL(None).syscall(*_REQUEST_TILES) == 0
    return ByteDots.amx if is_allowed else ByteDots.vnni


def _l2_bytes() -> int:
    with suppress(OSError, ValueError):
        if (size := os.sysconf(_SC_LEVEL2_CACHE_SIZE)) > 0:
            return size
    return _USUAL_L2_BYTES


def _machine(target: CpuTarget) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, reloc="pic", codemodel="small"
    )


@contextmanager
def _optimized(source: str, machine: llvm.TargetMachine) -> Iterator[llvm.ModuleRef]:
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        _optimize(module, machine)
        yield module


def _optimize(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    """The vectors and tiles are chosen already, so LLVM only tidies up."""
    module.data_layout = str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, options)
    passes = builder.getModulePassManager()
    passes.run(module, builder)
    llvmlite_patches.dispose(passes)


def optimized(source: str, target: CpuTarget) -> str:
    with _optimized(source, _machine(target)) as module:
        return str(module)


def object_code(source: str, target: CpuTarget) -> bytes:
    machine = _machine(target)
    with _optimized(llvmlite_patches.with_room_for_calls(source), machine) as module:
        return bytes(machine.emit_object(module))


def assembly(source: str, target: CpuTarget) -> str:
    machine = _machine(target)
    with _optimized(source, machine) as module:
        return str(machine.emit_assembly(module))


class LoadedCode:
    """Object code, loaded for as long as this object lives."""

    def __init__(self, code: bytes, target: CpuTarget):
        context = llvm.create_context()
        # Code must lie within 2 GiB of its constants, or LLVM aborts. Its own memory manager maps
        # them apart, perhaps on either side of a large tensor. llvmlite's maps one block for both.
        self._engine = llvm.create_mcjit_compiler(
            llvm.parse_assembly("", context), _machine(target), use_lmm=True
        )
        # Left to the garbage collector, the context might go before the engine, which then crashes.
        weakref.finalize(self, _unload, self._engine, context).atexit = False
        file = llvm.ObjectFileRef.from_data(code)
        for name in _imports(file):
            if not llvm.address_of_symbol(name):  # LLVM would leave a call of address 0
                message = f"code for the CPU {target.cpu} calls {name}, which this process lacks"
                raise Error(message, hint='compute in float32, or use engine="reference"')
        self._engine.add_object_file(file)
        self._engine.finalize_object()

    def address(self, symbol: str) -> int:
        return int(self._engine.get_function_address(symbol))


def _imports(file: llvm.ObjectFileRef) -> Iterator[str]:
    """The undefined symbols of a 64-bit ELF file, such as float16 conversions for an old CPU."""
    wanted = b".symtab", b".strtab"
    tables = {x.name(): x.data() for x in file.sections() if x.name() in wanted}
    # Of each Elf64_Sym: where its name starts, and its section, which is 0 if it is undefined.
    for name_start, section in struct.iter_unpack("I2xH16x", tables.get(b".symtab", b"")):
        if name_start and not section:
            yield tables[b".strtab"][name_start:].partition(b"\0")[0].decode()


def _unload(engine: llvm.ExecutionEngine, context: llvm.ContextRef) -> None:
    engine.close()
    context.close()
