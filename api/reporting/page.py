"""The page of a report. It is complete as it is written; its script only sorts and filters."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from importlib.resources import files

from transroad.dialects import ge, kernel
from transroad.dialects.text import show
from transroad.report import Launch, Report, launches_of
from transroad.reporting.arena import arena
from transroad.reporting.markup import Markup, in_bytes, joined, number, table, tag
from transroad.runtime.profiling import Profile
from transroad.transforms.analysis.effects import functions

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'"


def page(report: Report, profile: Profile | None) -> str:
    sections = {
        "Arena": _arenas(report),
        "Kernels": _kernels(report, profile),
        "Fallbacks": _fallbacks(report),
        "Refused fusions": _refusals(report),
        "Variables": _variables(report),
    }
    anchors = {name: name.split()[-1].lower() for name in sections}
    links = (tag("a", name, href=f"#{anchor}") for name, anchor in anchors.items())
    search = Markup('<input type="search" placeholder="Filter the tables" aria-label="Filter">')
    style, script = (Markup((files(__package__) / f"page.{x}").read_text()) for x in ("css", "js"))
    head = tag(
        "head",
        Markup(
            f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        ),
        Markup('<meta name="viewport" content="width=device-width, initial-scale=1">'),
        tag("title", f"{report.title} - transroad"),
        tag("style", style),
    )
    body = tag(
        "body",
        tag("header", tag("h1", report.title), tag("nav", *links), search),
        _summary(report),
        *(tag("section", tag("h2", name), x, id=anchors[name]) for name, x in sections.items()),
        tag("script", script),
    )
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def _summary(report: Report) -> Markup:
    figures = {
        "kernel launches": report.kernels,
        "conversions": report.conversions,
        "fallbacks": len(report.library_calls),
        "arena": in_bytes(report.workspace_bytes),
        "variables": in_bytes(sum(x.nbytes for x in report.storage)),
        "builds": report.builds,
    }
    return tag("dl", *(tag("div", tag("dt", name), tag("dd", x)) for name, x in figures.items()))


def _arenas(report: Report) -> Markup:
    pictures = (
        arena(x, ge.size_hints(module)) for module in report.modules for x in functions(module)
    )
    return joined(pictures) or tag("p", "It needs no temporaries.", class_="note")


def _kernels(report: Report, profile: Profile | None) -> Markup:
    rows = [*_kernel_rows(report, profile)]
    total = sum(seconds for seconds, *_ in rows)

    def time(seconds: float) -> Markup:
        bar = tag("span", class_="bar", style=f"width:{100 * seconds / (total or 1):.1f}%")
        return number(seconds, f"{seconds * 1e3:.3f}", bar)

    cells = (
        (
            name,
            x.kind,
            x.domain,
            number(count),
            time(seconds),
            " ".join(op.removeprefix("ge.") for op in x.ops),
        )
        for seconds, name, x, count in sorted(rows, key=lambda row: -row[0])
    )
    method = "by the profile" if profile else "each timed by itself, on stand-in data"
    note = f"{total * 1e3:.3f} ms in all, {method}. A name opens its code." if rows else None
    header = "kernel", "kind", "domain", "launches", "ms", "source ops"
    return joined([tag("p", note, class_="note"), table(header, cells, "None was generated.")])


def _kernel_rows(
    report: Report, profile: Profile | None
) -> Iterator[tuple[float, Markup, Launch, int]]:
    """For each kernel: its time in a call, its name and code, one launch, and their number."""
    for module, generator in zip(report.modules, report.generators, strict=True):
        timed = profile.rows if profile else generator.benchmark(module) if generator else []
        times, launches = defaultdict(list), defaultdict(list)
        for row in timed:
            times[row.name].append(row.duration)
        for launch in launches_of(module):
            launches[launch.name].append(launch)
        for name, function in kernel.kernels(module).items():
            if count := len(launches[name]):
                texts = {
                    "Kernel dialect": show(function),
                    "Generated code": generator.code_of(function) if generator else "",
                }
                parts = (
                    x for title, text in texts.items() for x in (tag("h3", title), tag("pre", text))
                )
                details = tag(
                    "details",
                    tag("summary", name),
                    tag("p", launches[name][0].where, class_="note"),
                    *parts,
                )
                yield _mean(times[name]) * count, details, launches[name][0], count


def _mean(values: Sequence[float]) -> float:
    return sum(values) / max(len(values), 1)


def _fallbacks(report: Report) -> Markup:
    calls = Counter((x.operator, x.reason, x.where) for x in report.library_calls)
    rows = ((*call, number(count)) for call, count in calls.items())
    return table(("operator", "why", "where", "calls"), rows, "PyTorch runs nothing.")


def _refusals(report: Report) -> Markup:
    refused = Counter((x.name, x.refusal) for x in report.launches if x.refusal)
    rows = ((*pair, number(count)) for pair, count in refused.items())
    return table(("kernel", "why it did not join the one before", "times"), rows, "None.")


def _variables(report: Report) -> Markup:
    rows = (
        (
            x.name,
            x.declared,
            joined([x.road or "as declared", tag("p", x.note, class_="note") if x.note else None]),
            number(x.nbytes),
            ", ".join(f"{form} ({in_bytes(size)})" for form, size in x.derived),
        )
        for x in report.storage
    )
    header = "variable", "declared", "road", "bytes", "derived copies"
    return table(header, rows, "None. Under torch.compile, weights are inputs.")
