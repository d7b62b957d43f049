"""Runs LLVM in other processes. In this one, llvmlite lets only one thread use it at a time."""

import os
import pickle
import subprocess
import sys
import threading
from contextlib import suppress

from transroad.codegen.native import jit
from transroad.support.target import CpuTarget
from transroad.support.utils import jobs

WORTH_A_PROCESS = 150_000
"""A batch's first characters of IR are compiled here, in the time that a process takes to start."""


def object_code(source: str, target: CpuTarget) -> bytes:
    if (batch := jobs.CURRENT.get()) is not None:
        batch.shared[_Worker] = written = batch.shared.get(_Worker, 0) + len(source)
        if written > WORTH_A_PROCESS:
            with suppress(OSError, EOFError, pickle.PickleError):  # then it is done here
                if (key := (_Worker, threading.get_ident())) not in batch.shared:
                    batch.shared[key] = _Worker()
                    batch.stack.callback(batch.shared[key].close)
                code: bytes = batch.shared[key].compile(source, target)
                return code
    return jit.object_code(source, target)


class _Worker:
    def __init__(self) -> None:
        if not sys.executable or getattr(sys, "frozen", False):
            raise OSError("there is no interpreter to start")
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        )

    def compile(self, source: str, target: CpuTarget) -> bytes:
        assert self._process.stdin and self._process.stdout
        pickle.dump((source, target), self._process.stdin)
        self._process.stdin.flush()
        return bytes(pickle.load(self._process.stdout))

    def close(self) -> None:
        with suppress(OSError), self._process:
            self._process.kill()


def _serve() -> None:
    with suppress(EOFError):
        while True:
            pickle.dump(jit.object_code(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
            sys.stdout.flush()


if __name__ == "__main__":
    _serve()
