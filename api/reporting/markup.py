"""Writes HTML in which all that is not made here stays text."""

import html
from collections.abc import Iterable, Sequence


class Markup(str):
    """HTML, as opposed to text."""


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """An attribute's name has `_` for `-`, and may end in one."""
    pairs = ((key.rstrip("_").replace("_", "-"), value) for key, value in attributes.items())
    listed = "".join(f' {key}="{html.escape(str(value))}"' for key, value in pairs)
    return Markup(f"<{name}{listed}>{joined(children)}</{name}>")


def joined(children: Iterable[object]) -> Markup:
    parts = (x if isinstance(x, Markup) else html.escape(str(x)) for x in children if x is not None)
    return Markup("".join(parts))


def number(value: float, *shown: object) -> Markup:
    """A cell that sorts by `value`."""
    return tag("td", *shown or [f"{value:,}"], class_="number", data_value=value)


def table(header: Sequence[str], rows: Iterable[Sequence[object]], empty: str) -> Markup:
    def cell(content: object) -> Markup:
        is_cell = isinstance(content, Markup) and content.startswith("<td")
        return Markup(content) if is_cell else tag("td", content)

    if not (body := [tag("tr", *map(cell, row)) for row in rows]):
        return tag("p", empty, class_="note")
    head = tag("thead", tag("tr", *(tag("th", tag("button", name)) for name in header)))
    return tag("table", head, tag("tbody", *body))


def in_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} GiB"
