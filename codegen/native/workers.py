"""Runs LLVM in other processes. In this one, llvmlite lets only one thread use it at a time."""

import os
import pickle
import subprocess
import sys
import threading
from contextlib import suppress

from transroad.codegen.native import jit
from transroad.support.target import CpuTarget
from transroad.support.utils.jobs import cores

WORTH_A_PROCESS = 150_000
"""A build's first characters of IR are compiled here, in the time that a process takes to start."""


class Workers:
    """The processes of one build: at most one for each thread that compiles."""

    def __init__(self) -> None:
        self._characters = 0
        self._workers: dict[int, _Worker] = {}

    def object_code(self, source: str, target: CpuTarget) -> bytes:
        self._characters += len(source)
        if self._characters > WORTH_A_PROCESS and cores() > 1:
            with suppress(OSError, EOFError, pickle.PickleError):  # then it is done here
                if (thread := threading.get_ident()) not in self._workers:
                    self._workers[thread] = _Worker()
                return self._workers[thread].compile(source, target)
        return jit.object_code(source, target)

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()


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
