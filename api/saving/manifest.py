"""The records in a saved file's manifest. docs/format.md describes each field."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import MISSING, asdict, dataclass, field, fields, is_dataclass
from types import UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints

from transroad.frontends.source import Leaf, Rules


class Malformed(Exception):
    """The manifest is not one that `Session.save` could have written."""


@dataclass(frozen=True)
class SavedEncoding:
    dtype: Literal["float32", "bfloat16", "float16"]
    shape: Sequence[int]
    format: Literal["int8", "uint4", "fp8"]
    order: Sequence[int]
    summed: int
    group: int
    codes: str
    scales: str
    error: float | None


@dataclass(frozen=True)
class SavedVariable:
    names: Mapping[str, Literal["state", "transient", "optimizer"]]
    tensor: str | None
    """None if it has no master."""
    has_value: bool
    first_value: str | None
    encoding: SavedEncoding | None = None
    is_buffer: bool = False

    @property
    def tensors(self) -> list[str]:
        parts = [self.encoding.codes, self.encoding.scales] if self.encoding else []
        return [key for key in (self.tensor, self.first_value, *parts) if key is not None]


@dataclass(frozen=True)
class SavedTrace:
    ir: str
    call: Sequence[Leaf]
    outputs: Sequence[str]
    constants: Sequence[str]
    fixed: Mapping[str, str]
    rules: Rules = field(default_factory=Rules)
    signature: str | None = None
    """IR that tells which calls it serves, so that the rest is parsed only for such a call."""

    def check(self, tensors: Collection[str]) -> None:
        _check_known("tensor", [self.ir, *self.constants, *self.fixed.values()], tensors)
        _check_known("input", self.fixed, [leaf.name for leaf in self.call])


@dataclass(frozen=True)
class SavedStep:
    kind: Literal["SGD", "Adam", "AdamW"]
    groups: Sequence[Mapping[str, Any]]
    """The optimizer's `param_groups`. Users may put anything in them."""
    model: Sequence[str]
    trained: Sequence[str]
    prefix: str
    calls: int
    waiting: Sequence[str]
    max_grad_norm: float | None
    accumulate: int
    ranks: int
    optimizer: int

    def check(self, variables: Collection[str]) -> None:
        _check_known("variable", self.model, variables)
        _check_known("parameter", [*self.trained, *self.waiting], self.model)
        for group in self.groups:
            names = _parse(Sequence[str], group.get("params"), "a group's params")
            _check_known("parameter", names, self.model)
        if not 0 <= self.calls < self.accumulate:
            raise Malformed(f"a step cannot be {self.calls} calls past its last update")


@dataclass(frozen=True)
class SavedGenerator:
    model: str
    """The name of a class of transformers."""
    config: Mapping[str, Any]
    generation_config: Mapping[str, Any]
    is_plain: bool
    max_length: int | None
    switchable: Sequence[str]
    first: Sequence[str]
    active: Sequence[str]


@dataclass(frozen=True, kw_only=True)
class SavedGraph:
    name: str
    traces: Sequence[SavedTrace]
    step: SavedStep | None = None
    generator: SavedGenerator | None = None
    variables: Mapping[str, str]
    """From the graph's own names to the Session's."""

    def check(self, variables: Collection[str], tensors: Collection[str]) -> None:
        _check_known("variable", self.variables.values(), variables)
        if not self.traces:
            raise Malformed(f"the graph {self.name!r} has no trace")
        for trace in self.traces:
            trace.check(tensors)
        if self.step is not None:
            self.step.check(self.variables)


@dataclass(frozen=True)
class Manifest:
    variables: Sequence[SavedVariable]
    order: Sequence[str]
    graphs: Sequence[SavedGraph]
    plugins: Mapping[str, str] = field(default_factory=dict)
    """The package for each dialect that its IR needs beside ours."""

    def to_json(self) -> dict[str, Any]:
        data = asdict(self)
        for graph in data["graphs"]:
            for key in ("step", "generator"):
                if graph[key] is None:
                    del graph[key]
        return data

    @staticmethod
    def from_json(data: object) -> "Manifest":
        """Checks the type of each field."""
        manifest: Manifest = _parse(Manifest, data, "manifest")
        return manifest

    def check(self, tensors: Collection[str]) -> None:
        """Checks that each name in it stands for something. `tensors` are the keys in the file."""
        names = [name for variable in self.variables for name in variable.names]
        if sorted(names) != sorted(set(self.order)):
            raise Malformed("its order does not list each variable's names")
        for variable in self.variables:
            if not variable.names:
                raise Malformed("a variable has no name")
            if variable.tensor is None and variable.encoding is None:
                raise Malformed("a variable has neither a tensor nor an encoding")
            _check_known("tensor", variable.tensors, tensors)
        for graph in self.graphs:
            graph.check(names, tensors)


def _check_known(what: str, names: Iterable[str], known: Iterable[str | None]) -> None:
    if missing := set(names).difference(known):
        raise Malformed(f"there is no {what} {min(missing)!r}")


def _parse(kind: Any, value: Any, where: str) -> Any:
    """A JSON value as the type `kind`. `where` is its path, for errors."""
    origin, parameters = get_origin(kind), get_args(kind)
    if kind is Any:
        return value
    if origin is UnionType:  # always `X | None`
        return None if value is None else _parse(parameters[0], value, where)
    if origin is Sequence and isinstance(value, list):
        return [_parse(parameters[0], x, f"{where}[{i}]") for i, x in enumerate(value)]
    if origin is Mapping and isinstance(value, dict):
        return {key: _parse(parameters[1], x, f"{where}[{key!r}]") for key, x in value.items()}
    if origin is Literal and value in parameters:
        return value
    if is_dataclass(kind) and isinstance(value, dict):
        return _parse_record(kind, value, where)
    if type(value) is kind or (kind is float and isinstance(value, int)):
        return value
    raise Malformed(f"{where} cannot be {value!r:.60}")


def _parse_record(kind: Any, value: dict[str, Any], where: str) -> Any:
    types = get_type_hints(kind)
    if unknown := value.keys() - types.keys():
        raise Malformed(f"{where} has the unknown key {min(unknown)!r}")
    for x in fields(kind):
        is_required = x.default is MISSING and x.default_factory is MISSING
        if is_required and x.name not in value:
            raise Malformed(f"{where} lacks the key {x.name!r}")
    return kind(**{key: _parse(types[key], x, f"{where}.{key}") for key, x in value.items()})
