"""How the tensors that a trace meets are related to the variables, and a snapshot to its module."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from transroad.frontends.torch.internals import TENSOR_TABLES, has_storage, is_traced
from transroad.frontends.torch.python.slots import walk
from transroad.frontends.torch.wrappers import inner_tensors
from transroad.support.errors import Error
from transroad.support.utils.overlap import overlaps


@dataclass(frozen=True)
class View:
    """Of the variable `name`. Without strides, it is all of it."""

    name: str
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] | None = None
    offset: int = 0

    def of(self, whole: Tensor) -> Tensor:
        if self.strides is None:
            return whole
        order = sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])  # type: ignore[index]
        dense = torch.empty([self.shape[axis] for axis in order], device="meta")
        back = [order.index(axis) for axis in range(len(order))]
        if dense.permute(back).stride() != self.strides:
            return whole.as_strided(self.shape, self.strides, self.offset)
        return whole.flatten().narrow(0, self.offset, dense.numel()).view(dense.shape).permute(back)


class Originals:
    """Maps what a trace meets back to the user's objects, without keeping those alive."""

    def __init__(
        self,
        module: nn.Module,
        variables: Mapping[str, Tensor],
        copies: Iterable[tuple[Any, Any]] = (),
    ):
        """`copies` pairs each part of the module with its copy in the snapshot, if any."""
        self.names = set(variables)
        self._variables = WeakIdKeyDictionary()
        self._labels = WeakIdKeyDictionary()
        for name, tensor in variables.items():
            if is_plain(tensor):
                entry = name, _storage_view(tensor), tensor.is_contiguous()
                self._variables.setdefault(tensor.untyped_storage(), []).append(entry)
        self._views: dict[int, tuple[Tensor, View]] = {}
        self._copies: dict[int, tuple[object, Callable[[], Any]]] = {}
        self._containers: dict[int, tuple[object, object]] = {}
        others = {x: y for x, y in _attributes(module).items() if not self.view_of(y)}
        for name, tensor in others.items():
            self._labels.setdefault(tensor, name)
        for original, copy in copies:
            self._add_copy(original, copy)
        held = [(name, x) for name, x in (others | dict(variables)).items() if is_plain(x)]
        self._overlaps: dict[str | None, dict[str, bool]] = defaultdict(dict)
        """For each tensor, those that share elements with it, and whether both are one variable."""
        for pair in overlaps([x for _, x in held], range(len(held))):
            (first, a), (second, b) = (held[position] for position in pair)
            if a is not b:
                is_one = {first, second} <= self.names and _is_same_view(a, b)
                self._overlaps[first][second] = self._overlaps[second][first] = is_one

    def _add_copy(self, original: Any, copy: Any) -> None:
        if isinstance(original, Tensor):
            if view := self.view_of(original):
                self._views[id(copy)] = copy, view
            elif original in self._labels:
                self._labels[copy] = self._labels[original]
        elif isinstance(original, list | dict) and copy is not original:
            if not any(self._is_weight(x) for _, x in walk(original)):
                self._containers[id(copy)] = copy, original
        elif copy is not original and hasattr(copy, "__dict__"):
            can_be_weak = type(original).__weakrefoffset__
            self._copies[id(copy)] = (
                copy,
                weakref.ref(original) if can_be_weak else lambda: original,
            )

    def _is_weight(self, part: object) -> bool:
        """Whether it is a variable or may lead to one, as a layer or a hook does."""
        if isinstance(part, Tensor):
            return any(map(self.view_of, inner_tensors(part)))
        return callable(part)

    def container_of(self, copy: object) -> Any:
        """The user's list or dict that the snapshot has copied, unless that has weights in it."""
        return self._containers.get(id(copy), (None, None))[1]

    def is_copy(self, part: object) -> bool:
        return id(part) in self._copies

    def original_of(self, part: object) -> Callable[[], Any]:
        return self._copies[id(part)][1]

    def name_of(self, tensor: object) -> str | None:
        """The attribute that is this tensor, or of which the snapshot has this copy."""
        return self._labels.get(tensor) if isinstance(tensor, Tensor) else None

    def view_of(self, tensor: object) -> View | None:
        """The part of a variable that it is, if it or its original lies in that one's memory."""
        if id(tensor) in self._views:
            return self._views[id(tensor)][1]
        if not is_plain(tensor) or not tensor.numel():
            return None
        dtype, shape, strides, start = own = _storage_view(tensor)
        last = start + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
        entries = self._variables.get(tensor.untyped_storage(), ())
        for name, whole, is_contiguous in sorted(entries, key=lambda entry: entry[1] != own):
            if whole == own:
                return View(name)
            is_inside = whole.offset <= start and last < whole.offset + whole.shape.numel()
            if is_contiguous and whole.dtype == dtype and is_inside:
                return View(name, tuple(shape), strides, start - whole.offset)
        return None

    def refuse(self, constant: object) -> None:
        """Refuses a constant that overlaps a variable, since it would miss the Session's writes."""
        if not is_plain(constant):
            return
        for name, whole, _ in self._variables.get(constant.untyped_storage(), ()):
            empty = constant.new_empty(0, dtype=whole.dtype)
            variable = empty.set_(
                constant.untyped_storage(), whole.offset, whole.shape, whole.strides
            )
            if next(overlaps([variable, constant], [0]), None):
                raise Error(
                    f"the model reaches {name!r} in a way that a trace cannot follow, "
                    "so it would miss every write to that variable",
                    hint="use it as an attribute of self, in forward or another method",
                )

    def refuse_write(self, name: str | None, used: Collection[str | None], is_update: bool) -> None:
        """Refuses a write to a tensor that overlaps a `used` one, which a trace would not see.

        An optimizer may update a tied variable, since its update comes after all reads.
        """
        for other, is_one in self._overlaps.get(name, {}).items():
            if other in used and not (is_one and is_update):
                raise Error(
                    f"the graph changes {name!r} and uses {other!r}, which shares memory with it",
                    hint="keep one tensor, and take the view of it in forward",
                )


def _attributes(module: nn.Module) -> dict[str, Tensor]:
    """The tensors in its attributes and their containers, but for parameters and buffers."""
    found = {}
    for owner_name, owner in module.named_modules():
        for name, value in vars(owner).items():
            if name in TENSOR_TABLES:
                continue
            for path, part in walk(value):
                if isinstance(part, Tensor):
                    keys = "".join(f"[{key!r}]" for key in path)
                    found[f"{owner_name}.{name}{keys}".removeprefix(".")] = part
    return found


def is_plain(x: object) -> TypeGuard[Tensor]:
    """Whether it is a real, dense tensor."""
    if not isinstance(x, Tensor) or is_traced(x) or x.layout is not torch.strided:
        return False
    return not (x.is_nested or x.is_meta or x.is_quantized) and has_storage(x)


class _StorageView(NamedTuple):
    """How a tensor lies in its storage."""

    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int


def _storage_view(x: Tensor) -> _StorageView:
    return _StorageView(x.dtype, x.shape, x.stride(), int(x.storage_offset()))


def _is_same_view(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage() is b.untyped_storage() and _storage_view(a) == _storage_view(b)
