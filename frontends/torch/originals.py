"""The tensors of a user's module, which a Session has copied and so has parted."""

from collections import defaultdict
from collections.abc import Collection, Hashable
from typing import TypeGuard

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from transroad.frontends.torch.snapshot import declarations_of
from transroad.support.errors import Error
from transroad.support.overlap import overlaps


class Originals:
    """It keeps none of them alive."""

    def __init__(self, module: nn.Module, snapshot: nn.Module):
        tensors = {x.name: x.value for x in declarations_of(module) if x.value is not None}
        self.names = set(tensors)
        """Of the parameters and buffers."""
        self._owners, self._copies = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        for name, tensor in tensors.items():
            if tensor.layout == torch.strided:
                self._owners.setdefault(tensor.untyped_storage(), name)
        for name, copy in _attributes(snapshot).items():
            if _is_plain(copy):
                self._copies.setdefault(copy.untyped_storage(), name)
        held = [(name, x) for name, x in (_attributes(module) | tensors).items() if _is_plain(x)]
        self._overlaps: dict[str | None, dict[str, bool]] = defaultdict(dict)
        """For each tensor, those that share elements with it, and whether both are one variable."""
        for pair in overlaps([x for _, x in held], range(len(held))):
            (first, a), (second, b) = (held[position] for position in pair)
            are_variables = {first, second} <= self.names
            if a is not b or not are_variables:
                is_one = are_variables and _view(a) == _view(b)
                self._overlaps[first][second] = self._overlaps[second][first] = is_one

    def name_of(self, constant: object) -> str | None:
        """The attribute of which the snapshot has this copy."""
        return self._copies.get(constant.untyped_storage()) if _is_plain(constant) else None

    def refuse(self, constant: Tensor) -> None:
        """A trace that holds one as a constant would never see the Session's value."""
        is_dense = constant.layout == torch.strided
        if is_dense and (name := self._owners.get(constant.untyped_storage())):
            raise Error(
                f"the model reaches {name!r} through a closure or a global, "
                "so it would miss every write to that variable",
                hint="use it as an attribute of self, in forward or another method",
            )

    def refuse_write(self, name: str | None, used: Collection[str | None], is_update: bool) -> None:
        """A trace takes each tensor for separate. An optimizer's update comes after all reads."""
        for other, is_one in self._overlaps.get(name, {}).items():
            if other in used and not (is_one and is_update):
                raise Error(
                    f"the graph changes {name!r} and uses {other!r}, which shares memory with it",
                    hint="keep one tensor, and take the view of it in forward",
                )


def _attributes(module: nn.Module) -> dict[str, object]:
    """With the elements of lists, tuples and dicts, but without parameters and buffers."""
    found: dict[str, object] = {}
    for path, owner in module.named_modules():
        for name, value in vars(owner).items():
            full_name = f"{path}.{name}" if path else name
            if isinstance(value, Tensor):
                found[full_name] = value
            elif isinstance(value, list | tuple | dict) and name not in ("_parameters", "_buffers"):
                items = value.items() if isinstance(value, dict) else enumerate(value)
                found |= {f"{full_name}[{key!r}]": x for key, x in items if isinstance(x, Tensor)}
    return found


def _is_plain(x: object) -> TypeGuard[Tensor]:
    return (
        isinstance(x, Tensor)
        and type(x) in (Tensor, nn.Parameter)
        and x.layout is torch.strided
        and not x.is_nested
        and not x.is_meta
    )


def _view(x: Tensor) -> Hashable:
    return x.untyped_storage(), x.dtype, x.shape, x.stride(), x.storage_offset()
