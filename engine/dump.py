"""Saves the inputs and outputs of chosen ops, at chosen steps."""

import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from itertools import count
from pathlib import Path
from threading import local
from urllib.parse import quote

import torch
from torch import Tensor
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Operation

from transroad.dialects import ge
from transroad.dialects.syntax import where
from transroad.support.errors import Error, unknown
from transroad.transforms.analysis.effects import functions, is_computed
from transroad.transforms.driver import builder_after

MODES = ("input", "output", "all")


@dataclass(frozen=True)
class Dump:
    """The option `dump`. It writes `folder/graph/step3/matmul_1.pt`, which `torch.load` reads."""

    folder: str | os.PathLike[str]
    ops: Sequence[str] = ("*",)
    """Patterns such as `matmul`, `gelu_*` or `*model.py:12*`, for an op's kind, name or line."""
    steps: str | Collection[int] | None = None
    """Which calls of a graph, counted from 0, as numbers or as in `0|5|10-20`. None is all."""
    mode: str = "all"
    """Whether to save each op's "input", its "output", or "all"."""

    def __post_init__(self) -> None:
        if not isinstance(self.folder, str | os.PathLike):
            raise Error(f"dump needs the path of a folder, not {self.folder!r}")
        if self.mode not in MODES:
            raise unknown("dump mode", self.mode, MODES)
        if not _holds_only(self.ops, str):
            raise Error(f"dump takes a list of patterns, not {self.ops!r}", hint='as in ["matmul"]')
        if not (isinstance(self.steps, str | None) or _holds_only(self.steps, int)):
            raise Error(f"cannot read the steps {self.steps!r}", hint='write [0, 5] or "0|5|10-20"')
        self.includes(0)

    def includes(self, step: int) -> bool:
        if not isinstance(self.steps, str):
            return self.steps is None or step in self.steps
        matches = [re.fullmatch(r"(\d+)(?:-(\d+))?", x.strip()) for x in self.steps.split("|")]
        spans = [range(int(x[1]), int(x[2] or x[1]) + 1) if x else range(0) for x in matches]
        if not all(spans):
            raise Error(f"cannot read the steps {self.steps!r}", hint='write them as "0|5|10-20"')
        return any(step in span for span in spans)


def _holds_only(items: object, kind: type) -> bool:
    if isinstance(items, range):  # it may be very long
        return kind is int
    is_collection = isinstance(items, Collection) and not isinstance(items, str)
    return is_collection and all(isinstance(item, kind) for item in items)  # type: ignore[attr-defined]


class Dumper:
    """Dumps one graph, and counts its calls across builds."""

    def __init__(self, settings: Dump, graph: str):
        self._settings, self._steps, self._thread = settings, count(), local()
        self._folder = Path(settings.folder) / quote(graph, safe="").replace(".", "%2E")

    def begin_step(self) -> None:
        self._thread.step = next(self._steps)

    def instrument(self, module: ModuleOp) -> dict[str, Callable[..., list[Tensor]]]:
        """Puts a host op after each chosen op, and gives the functions for them."""
        host, seen = {}, Counter[str]()
        for op in [op for function in functions(module) for op in function.body.block.ops]:
            if not (is_computed(op) or isinstance(op, ge.LibraryOp | ge.ReadOp)) or not op.results:
                continue
            kind = op.name.removeprefix("ge.")
            stem = op.results[0].name_hint or kind
            name = f"{stem}_{seen[stem]}"
            seen[stem] += 1
            labels = kind, op.name, stem, name, where(op) or ""
            if any(
                fnmatchcase(x, pattern) for pattern in self._settings.ops or "*" for x in labels
            ):
                host[f"dump {name}"] = self._watch(op, name)
        return host

    def _watch(self, op: Operation, name: str) -> Callable[..., list[Tensor]]:
        mode, build = self._settings.mode, builder_after(op)
        inputs = () if mode == "output" or isinstance(op, ge.ReadOp) else op.operands
        values = (*inputs, *(() if mode == "input" else op.results))
        plain = [build.wrap(value).transdata(None).ssa for value in values]
        build.insert(ge.HostOp.of(plain, function=StringAttr(f"dump {name}")))
        return partial(self._save, name, {"op": op.name, "where": where(op)}, len(inputs))

    def _save(
        self,
        name: str,
        facts: Mapping[str, object],
        inputs: int,
        tensors: Sequence[Tensor],
        sizes: Mapping[str, int],
    ) -> list[Tensor]:
        if self._settings.includes(step := self._thread.step):
            path = self._folder / f"step{step}" / f"{name}.pt"
            copies = [tensor.to("cpu", copy=True) for tensor in tensors]
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    torch.save(
                        {**facts, "inputs": copies[:inputs], "outputs": copies[inputs:]}, file
                    )
            except OSError as error:
                raise Error(
                    f"cannot dump to {path}: {error.strerror}", hint="choose another folder"
                ) from None
        return []
