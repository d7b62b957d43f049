"""Finds what other packages add through xDSL's entry point `xdsl.universe`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Generic, TypeVar

from xdsl.ir import Dialect
from xdsl.passes import ModulePass

from transroad.support.errors import Error

if TYPE_CHECKING:
    from xdsl.universe import Universe

T = TypeVar("T")
GROUP = "xdsl.universe"
_NO_PLUGINS = ("xdsl", "transroad")


@dataclass(frozen=True)
class Contribution(Generic[T]):
    package: str
    factory: Callable[[], T]

    def load(self) -> T:
        return _from_package(self.package, self.factory)


def plugin_dialects() -> dict[str, Contribution[Dialect]]:
    return _contributions(lambda universe: universe.all_dialects)


def plugin_passes() -> dict[str, Contribution[type[ModulePass]]]:
    return _contributions(lambda universe: universe.all_passes)


def require_plugins(packages: Mapping[str, str]) -> None:
    """`packages` has the one that each dialect came from."""
    known = plugin_dialects() if packages else {}
    for dialect, package in packages.items():
        if dialect not in known:
            message = f"it needs the dialect {dialect!r}, from the plugin {package!r}"
            raise Error(message, hint="install that package")


def _contributions(
    table: Callable[["Universe"], Mapping[str, Callable[[], T]]],
) -> dict[str, Contribution[T]]:
    found: dict[str, Contribution[T]] = {}
    for point in entry_points(group=GROUP):
        if point.name in _NO_PLUGINS:
            continue
        package = point.dist.name if point.dist else point.name
        for name, factory in _from_package(package, lambda: table(point.load())).items():  # noqa: B023
            if name in found:
                message = f"both {found[name].package} and {package} define {name!r}"
                raise Error(message, hint="uninstall one of them")
            found[name] = Contribution(package, factory)
    return found


def _from_package(package: str, load: Callable[[], T]) -> T:
    try:
        return load()
    except Exception as error:  # its code may raise anything
        message = f"cannot load the plugin {package}: {type(error).__name__}: {error}"
        raise Error(message, hint="mend it, or uninstall it") from error
