"""Machine code loads wherever the address space has room, and never ends the process."""

import ctypes
import mmap
import subprocess
import sys

import pytest

import transroad
from transroad.codegen.native import jit

READS_A_CONSTANT = """
@table = private constant [2 x i64] [i64 7, i64 42]
define i64 @entry(i64 %i) {
  %at = getelementptr i64, ptr @table, i64 %i
  %entry = load i64, ptr %at
  ret i64 %entry
}
"""
CALLS_THE_C_LIBRARY = """
declare i64 @lround(double) nobuiltin
define i64 @entry(i64 %i) nounwind {
  %rounded = call i64 @lround(double 41.8)
  ret i64 %rounded
}
"""
HUGE = 3 << 30
PROT_NONE = 0

libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_size_t
libc.mmap.argtypes = [*[ctypes.c_size_t] * 2, *[ctypes.c_int] * 3, ctypes.c_long]
libc.munmap.argtypes = [ctypes.c_size_t] * 2


def reserve(size):
    """Addresses without memory."""
    return libc.mmap(0, size, PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)


def leave_a_hole_above_a_huge_mapping(pages):
    """Linux maps at the highest free address, so what the hole cannot take lands far below it."""
    start, size = reserve(HUGE), 1 << 31
    while size >= mmap.PAGESIZE:
        if (address := reserve(size)) < start:
            libc.munmap(address, size)
            size //= 2
    libc.munmap(start + HUGE - pages * mmap.PAGESIZE, pages * mmap.PAGESIZE)


def load_beside_holes(source):
    target = jit.host_target()
    code, libraries = jit.object_code(source, target), []
    for pages in range(1, 7):
        leave_a_hole_above_a_huge_mapping(pages)
        libraries.append(jit.LoadedCode(code, target))
        print(ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(libraries[-1].address("entry"))(1))


@pytest.mark.skipif(sys.platform != "linux", reason="it counts on where Linux puts a mapping")
@pytest.mark.parametrize("source", [READS_A_CONSTANT, CALLS_THE_C_LIBRARY], ids=["table", "call"])
def test_code_and_its_data_stay_together_beside_a_huge_mapping(source):
    command = [sys.executable, __file__, source]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout.split()) == (0, ["42"] * 6), done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="only ELF files are looked at")
def test_a_function_that_the_process_lacks_is_an_error():
    target = jit.host_target()
    code = jit.object_code(CALLS_THE_C_LIBRARY.replace("lround", "nowhere"), target)
    with pytest.raises(transroad.Error, match="calls nowhere"):
        jit.LoadedCode(code, target)


if __name__ == "__main__":
    load_beside_holes(sys.argv[1])
