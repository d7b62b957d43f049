"""LLVM IR to machine code, in this process."""

import os
import struct
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import llvmlite.binding as llvm

from transroad.support.errors import Error
from transroad.support.target import CpuTarget

_SC_LEVEL2_CACHE_SIZE = 191
"""glibc's name, which Python lacks."""
_WRITABLE_BYTE = "\n@writable = global i8 0"
"""LLVM makes a table of addresses for calls such as `memset`, but reserves no room for it, and
llvmlite then aborts. For this byte it reserves a page, and the table fits in the rest."""


def host_target() -> CpuTarget:
    features, triple = llvm.get_host_cpu_features(), llvm.get_process_triple()
    lanes = 16 if features.get("avx512bw") else 8 if features.get("avx2") else 4
    registers = 32 if lanes == 16 or triple.startswith(("aarch64", "arm64")) else 16
    cache_bytes = 0
    with suppress(OSError, ValueError):
        cache_bytes = os.sysconf(_SC_LEVEL2_CACHE_SIZE)
    cache_bytes = cache_bytes if cache_bytes > 0 else 512 << 10
    cpu, has_dots = llvm.get_host_cpu_name(), lanes == 16 and bool(features.get("avx512bf16"))
    return CpuTarget(triple, cpu, features.flatten(), lanes, registers, cache_bytes, has_dots)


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
    # llvmlite 0.50 inherits the wrong `_dispose`, and so leaks 100 KB with each pipeline.
    llvm.newpassmanagers.NewPassManager._dispose(passes)
    passes.detach()


def optimized(source: str, target: CpuTarget) -> str:
    with _optimized(source, _machine(target)) as module:
        return str(module)


def object_code(source: str, target: CpuTarget) -> bytes:
    machine = _machine(target)
    with _optimized(source + _WRITABLE_BYTE, machine) as module:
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
    tables = {x.name(): x.data() for x in file.sections() if x.name() in (b".symtab", b".strtab")}
    for start, section in struct.iter_unpack("I2xH16x", tables.get(b".symtab", b"")):
        if start and not section:
            yield tables[b".strtab"][start:].partition(b"\0")[0].decode()


def _unload(engine: llvm.ExecutionEngine, context: llvm.ContextRef) -> None:
    engine.close()
    context.close()
