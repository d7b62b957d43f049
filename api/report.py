"""What a build does on each call."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from transroad.dialects import ge, kernel, task
from transroad.dialects.ordering import stream_of
from transroad.dialects.syntax import remark_of, source_ops, where
from transroad.engine.base import CodeGenerator
from transroad.frontends.source import Fallback
from transroad.runtime.profiling import Profile
from transroad.support.index import by_axis, evaluate, substitute
from transroad.support.utils.files import write_text
from transroad.support.utils.tables import table


@dataclass(frozen=True)
class Launch:
    name: str
    kind: str
    domain: str
    where: str | None
    stream: int = 0
    ops: Sequence[str] = ()
    refusal: str | None = None
    """Why it is not a part of the kernel that it reads from."""


@dataclass(frozen=True)
class Storage:
    """How a Session holds a variable."""

    name: str
    declared: str
    road: str
    nbytes: int
    """With its codes and scales."""
    derived: Sequence[tuple[str, int]]
    """What is computed from it and kept, and the bytes of each."""
    note: str = ""
    encoding: str = ""
    """Empty unless it is quantized."""
    error: float | None = None
    """The norm of what quantizing has changed, over that of the variable."""


@dataclass(frozen=True, repr=False)
class Report:
    """What a call runs. It prints as a table."""

    launches: tuple[Launch, ...] = ()
    library_calls: tuple[Fallback, ...] = ()
    workspace_bytes: int = 0
    """The arena for temporaries, at the sizes that the graph was built with."""
    builds: int = 0
    """How often a graph has been built."""
    roads: tuple[tuple[str, str, str], ...] = ()
    """Each variable that is not stored as declared or as preferred: its name, road and why."""
    modules: tuple[ModuleOp, ...] = ()
    """The IR that runs."""
    generators: tuple[CodeGenerator | None, ...] = ()
    """One for each module."""
    storage: tuple[Storage, ...] = ()
    title: str = "graph"

    @staticmethod
    def of_build(
        generated: Sequence[tuple[ModuleOp, CodeGenerator | None]], fallbacks: Sequence[Fallback]
    ) -> Report:
        modules = tuple(module for module, _ in generated)
        return Report(
            launches=tuple(launch for module in modules for launch in launches_of(module)),
            library_calls=tuple(fallbacks),
            workspace_bytes=sum(map(_workspace_bytes, modules)),
            builds=1,
            roads=tuple(road for module in modules for road in _roads(module)),
            modules=modules,
            generators=tuple(generator for _, generator in generated),
        )

    def to_html(self, path: str | os.PathLike[str], profile: Profile | None = None) -> None:
        """Writes one page that needs no network.

        Times are those of `profile`. Without one, each kernel is timed now, on stand-in data.
        """
        from transroad.reporting import page  # only this needs jinja2, which is slow to import

        kernels: list[page.KernelRow] = []
        for module, generator in zip(self.modules, self.generators, strict=True):
            launches = [(launch.name, launch) for launch in launches_of(module)]
            kernels += page.kernel_rows(module, generator, launches, profile)
        write_text(path, page.render(self, self.modules, kernels, profile is not None))

    def __add__(self, other: Report) -> Report:
        return Report(
            self.launches + other.launches,
            self.library_calls + other.library_calls,
            self.workspace_bytes + other.workspace_bytes,
            self.builds + other.builds,
            self.roads + other.roads,
            self.modules + other.modules,
            self.generators + other.generators,
            self.storage + other.storage,
        )

    @property
    def kernels(self) -> int:
        """How many generated kernels a call launches."""
        return len(self.launches)

    @property
    def conversions(self) -> int:
        """How many kernels do nothing but change a layout."""
        return sum(launch.kind == "conversion" for launch in self.launches)

    @property
    def streams(self) -> int:
        """How many streams the kernels run on."""
        return len({launch.stream for launch in self.launches})

    @property
    def fallbacks(self) -> list[str]:
        """The operators that PyTorch runs."""
        return list(dict.fromkeys(call.operator for call in self.library_calls))

    def __repr__(self) -> str:
        counts = Counter((x.name, x.kind, x.domain) for x in self.launches)
        calls = Counter((x.operator, x.reason, x.where or "") for x in self.library_calls)
        summary = (
            f"kernels {self.kernels}, conversions {self.conversions}, "
            f"fallbacks {len(self.library_calls)}, "
            f"workspace {self.workspace_bytes:,} bytes, builds {self.builds}"
        )
        tables = (
            table(("kernel", "kind", "domain", "calls"), _counted(counts)),
            table(("fallback", "why", "where", "calls"), _counted(calls)),
            table(("variable", "road", "note"), self.roads),
            table(("variable", "encoding", "bytes", "error"), _encodings(self.storage)),
        )
        return "\n\n".join(filter(None, (summary, *tables)))


def _encodings(storage: Sequence[Storage]) -> list[Sequence[str]]:
    return [
        (x.name, x.encoding, f"{x.nbytes:,}", "" if x.error is None else f"{x.error:.2%}")
        for x in storage
        if x.encoding
    ]


def _workspace_bytes(module: ModuleOp) -> int:
    size_hints = ge.size_hints(module)
    arenas = (op for op in module.walk() if isinstance(op, task.ArenaOp))
    return sum(evaluate(op.size.data[0], size_hints) for op in arenas)


def _roads(module: ModuleOp) -> Iterator[tuple[str, str, str]]:
    for name, op in ge.declared_variables(module).items():
        if op.steps or op.rejected:
            yield name, ", ".join(map(str, op.steps)) or "as declared", _why_rejected(op)


def _why_rejected(op: ge.VariableOp) -> str:
    if not op.rejected:
        return ""
    roads = " or ".join(str(list(road.data)) for road in op.rejected)
    reason = "the road is fixed" if op.fixed else "other readers gain more by this road"
    return f"not stored as {roads}: {reason}"


def launches_of(module: ModuleOp) -> Iterator[Launch]:
    kernels = kernel.kernels(module)
    for op in module.walk():
        if isinstance(op, task.LaunchOp):
            function = kernels[name := op.callee.root_reference.data]
            sizes = by_axis(op.sizes.data if op.sizes else (), "s")
            domain = " x ".join(str(substitute(n, sizes)) for n in function.domain.values())
            kind = "conversion" if _is_conversion(function, op) else function.kind.value
            yield Launch(
                name, kind, domain or "1", where(op), stream_of(op), source_ops(op), remark_of(op)
            )


def _is_conversion(function: kernel.FuncOp, launch: task.LaunchOp) -> bool:
    """Whether it only puts the elements of a tensor in another order."""
    match list(function.body.block.ops):
        case [kernel.LoadOp(offset=old) as load, kernel.StoreOp(offset=new) as store]:
            is_whole = load.buffer.type == store.buffer.type
            return old != new and (is_whole or ge.TransdataOp.name in source_ops(launch))
    return False


def _counted(counts: Counter[tuple[str, str, str]]) -> list[Sequence[str]]:
    return [(*row, str(count)) for row, count in counts.items()]
