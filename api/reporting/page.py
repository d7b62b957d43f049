"""The page of a report. Its script sorts, filters, and unpacks the IR of a pass when asked."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from statistics import fmean

from jinja2 import Environment, PackageLoader, StrictUndefined
from xdsl.dialects.builtin import ModuleOp

from transroad.dialects import ge, kernel
from transroad.dialects.text import show
from transroad.engine.base import CodeGenerator
from transroad.reporting.arena import picture_of
from transroad.reporting.passes import pass_rows
from transroad.runtime.profiling import Profile, Row
from transroad.transforms.analysis.effects import functions


@dataclass(frozen=True)
class KernelRow:
    launch: object
    """The first of its launches, as the report has it."""
    launches: int
    seconds: float
    """Of all of them."""
    ir: str
    code: str


def kernel_rows(
    module: ModuleOp,
    generator: CodeGenerator | None,
    launches: Iterable[tuple[str, object]],
    profile: Profile | None,
) -> Iterator[KernelRow]:
    """`launches` come with their kernels' names. Without a profile, each kernel is timed now."""
    launches_by_name = defaultdict(list)
    for name, launch in launches:
        launches_by_name[name].append(launch)
    durations = defaultdict(list)
    for row in _timings(module, generator, profile):
        durations[row.name].append(row.duration)
    for name, function in kernel.kernels(module).items():
        if own := launches_by_name[name]:
            seconds = fmean(durations[name] or [0]) * len(own)
            code = generator.code_of(function) if generator else ""
            yield KernelRow(own[0], len(own), seconds, show(function), code)


def _timings(
    module: ModuleOp, generator: CodeGenerator | None, profile: Profile | None
) -> Sequence[Row]:
    if profile is not None:
        return profile.rows
    return generator.benchmark(module) if generator else []


def render(
    report: object, modules: Sequence[ModuleOp], kernels: Sequence[KernelRow], is_profiled: bool
) -> str:
    """The template, page.html, reads the fields of `report`."""
    environment = Environment(
        loader=PackageLoader("transroad.reporting", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(in_bytes=_in_bytes, counted=_counted)
    pictures = [
        picture_of(function, ge.size_hints(module))
        for module in modules
        for function in functions(module)
    ]
    return environment.get_template("page.html").render(
        report=report,
        arenas=[picture for picture in pictures if picture.nbytes],
        kernels=sorted(kernels, key=lambda row: -row.seconds),
        passes=[row for module in modules for row in pass_rows(module)],
        is_profiled=is_profiled,
    )


def _counted(items: Iterable[object], *fields: str) -> list[tuple[object, int]]:
    """Each distinct tuple of these fields, and how often it occurs."""
    return list(Counter(map(attrgetter(*fields), items)).items())


def _in_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} GiB"
