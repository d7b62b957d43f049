"""Each test shows a fault of plain llvmlite. When one fails, remove the patch that it names."""

import platform
import signal
import subprocess
import sys

import llvmlite.binding as llvm
import pytest
from llvmlite import ir

from transroad.codegen.native.llvmlite_patches import dispose

LOADS_A_CALL = """
import resource, sys
from transroad.codegen.native import jit, llvmlite_patches

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
if sys.argv[1] == "plain":
    llvmlite_patches.with_room_for_calls = lambda source: source
source = '''
declare i64 @lround(double) nobuiltin
define i64 @entry() nounwind {
  %rounded = call i64 @lround(double 41.8)
  ret i64 %rounded
}'''
target = jit.host_target()
jit.LoadedCode(jit.object_code(source, target), target)
"""


def test_dispose(monkeypatch):
    disposed = []
    monkeypatch.setitem(llvm.ffi.lib._fntab, "LLVMPY_DisposeNewModulePassManger", disposed.append)
    llvm.create_new_module_pass_manager().close()
    assert not disposed

    dispose(llvm.create_new_module_pass_manager())
    assert len(disposed) == 1


def test_fill_escape_table():
    with pytest.raises(KeyError):
        ir.values._escape_string("b", {ord("a"): "a"})


@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="the table is ELF's, on x86"
)
@pytest.mark.parametrize(("kind", "status"), [("plain", -signal.SIGABRT), ("patched", 0)])
def test_with_room_for_calls(kind, status):
    done = subprocess.run([sys.executable, "-c", LOADS_A_CALL, kind], capture_output=True)
    assert done.returncode == status, done.stderr
