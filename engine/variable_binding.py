"""Decides which variable each of a new graph's declarations means."""

import zlib
from collections import defaultdict
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from transroad.engine.precision import PrecisionPolicy
from transroad.frontends.source import Declaration
from transroad.runtime.tensors.lazy import LazyTensor
from transroad.runtime.tensors.memory import with_memory
from transroad.runtime.variables.store import Store
from transroad.runtime.variables.variable import Role, StoredVariable, Write, bits_of, describe
from transroad.support.errors import Error
from transroad.support.utils.jobs import parallel_map


class Origins:
    """The tensors that variables were copied from. It keeps none of them alive."""

    def __init__(self) -> None:
        self._owners = WeakIdKeyDictionary()

    def find(self, tensor: Tensor) -> tuple[StoredVariable, Hashable] | None:
        """Also gives the checksum that the tensor had."""
        found = (self._owners.get(owner, {}).get(key) for owner, key in _identities(tensor))
        return next(filter(None, found), None)

    def add(self, tensor: Tensor, variable: StoredVariable, checksum: Hashable) -> None:
        for owner, key in _identities(tensor):
            self._owners.setdefault(owner, {})[key] = variable, checksum


def _checksum(tensor: Tensor) -> int:
    """PyTorch's own count of writes misses those through `.data`, NumPy and fused optimizers."""
    plain = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return zlib.crc32(bits_of(plain).numpy(force=True).data)


def _identities(tensor: Tensor) -> list[tuple[object, Hashable]]:
    """Another object that sees the same memory in the same way is the same tensor."""
    form = tensor.dtype, tuple(tensor.shape)
    view = *form, tensor.storage_offset(), tensor.stride()
    return [(tensor, form), (tensor.untyped_storage(), view)]


def _role_of(declaration: Declaration) -> Role:
    if declaration.is_optimizers:
        return Role.OPTIMIZER
    return Role.TRANSIENT if declaration.is_transient else Role.STATE


class VariableBinder:
    """Checks and copies at once. The store sees nothing of it before `commit`."""

    def __init__(
        self,
        store: Store,
        origins: Origins,
        graph: str,
        declarations: Sequence[Declaration],
        prefix: str,
        share: bool,
    ):
        store.check_not_capturing("add a graph")
        self._store, self._origins, self._graph = store, origins, graph
        self._declarations, self.prefix, self._share = declarations, prefix, share
        self._own_origins = Origins()
        store.collect(is_for_a_read=True)
        self._first_writes: list[Write] = []
        self._first_values: dict[StoredVariable, Tensor] = {}
        self._streams: list[tuple[LazyTensor, Tensor]] = []
        # Taken names first, so that a tensor tied to one means that variable under all its names.
        ordered = sorted(declarations, key=lambda x: prefix + x.name not in store.variables)
        self.variables = {x.name: self._admit(x) for x in ordered}
        """By the graph's own names for them."""
        parallel_map(lambda pair: LazyTensor.copy_to(*pair), self._streams)

    def choose_precisions(self, policy: PrecisionPolicy) -> None:
        """Of the new variables. A buffer that is not persistent is no weight."""
        names = defaultdict(list)
        for declaration in self._declarations:
            if _role_of(declaration) is Role.STATE:
                names[self.variables[declaration.name]].append(self.prefix + declaration.name)
        for variable, own in names.items():
            precision = policy.of(own, variable.is_buffer)
            if variable.name not in self._store.variables:
                variable.precision = precision

    def commit(self) -> None:
        """The caller keeps roads from changing."""
        self._store.prepare_writes(self._first_writes)
        with self._store.lock.exclusive:
            self._store.collect(is_for_a_read=True)
            first_writes = [x for x in self._first_writes if not x.variable.has_value]
            self._store.commit(first_writes, must_be_finite=True)
            for variable, first in self._first_values.items():
                variable.first_value = first
            for declaration in self._declarations:
                name, variable = self.prefix + declaration.name, self.variables[declaration.name]
                self._store.variables[name] = variable
                self._store.roles.setdefault(name, _role_of(declaration))
                if (value := declaration.value) is not None and (
                    own := self._own_origins.find(value)
                ):
                    self._origins.add(value, *own)

    def _admit(self, declaration: Declaration) -> StoredVariable:
        name, value = self.prefix + declaration.name, declaration.value
        named, known = self._store.variables.get(name), None
        if value is not None:
            tied, checksum = self._own_origins.find(value) or (None, None)
            if tied is None:
                known, checksum = self._taken_before(name, value, declaration.stream)
            known = tied or known
            if tied and named and tied is not named:
                raise Error(
                    f"graph {self._graph!r} ties {name!r} to {tied.name!r}, "
                    f"but graph {named.graph!r} has it as a variable of its own",
                    hint='keep them apart with prefix="...", or add the tied model first',
                )
        if named is not None:
            self._check_sharing(name, declaration, named, is_same_tensor=known is named)
        variable = named or known or self._create(name, declaration)
        if value is not None:
            self._own_origins.add(value, variable, checksum)
            if not variable.has_value:
                self._first_writes.append(Write(variable, _elements(name, declaration, variable)))
            is_new = not named and (declaration.stream or not value.is_meta)
            if declaration.is_transient and is_new and variable.first_value is None:
                first = _elements(name, declaration, variable)
                if bits_of(first).any():
                    self._first_values[variable] = first.clone()
        return variable

    def _taken_before(
        self, name: str, value: Tensor, stream: LazyTensor | None
    ) -> tuple[StoredVariable | None, Hashable]:
        """Its variable, if it is as it was taken or as the variable is now, and its checksum."""
        variable, taken = self._origins.find(value) or (None, None)
        if stream is not None:
            return variable if taken == stream.origin else None, stream.origin
        if value.is_meta and variable is not None:
            return variable, taken
        if value.is_meta or value.layout != torch.strided or value.is_quantized:
            hint = "give it a dense tensor on a device, or name its files with weights="
            raise Error(f"{name!r} has no plain data", hint=hint)
        checksum = _checksum(with_memory(value, repr(name)))
        if variable is None or taken == checksum:
            return variable, checksum
        (stored,) = self._store.read([variable])
        own = variable.accept(name, value, value.shape)
        return variable if torch.equal(bits_of(stored), bits_of(own)) else None, checksum

    def _check_sharing(
        self, name: str, declaration: Declaration, taken: StoredVariable, is_same_tensor: bool
    ) -> None:
        wanted = describe(declaration.dtype, declaration.shape)
        if wanted != taken.signature:
            raise Error(
                f"graph {self._graph!r} declares the variable {name!r} as {wanted}, "
                f"but graph {taken.graph!r} declared it as {taken.signature}",
                hint='keep them apart with prefix="..."',
            )
        if (
            declaration.value is not None
            and taken.has_value
            and not (is_same_tensor or self._share)
        ):
            raise Error(
                f"graph {self._graph!r} brings another tensor, or one that has changed, "
                f"for the variable {name!r} of graph {taken.graph!r}",
                hint='keep them apart with prefix="...", store it with load_state_dict first, '
                "or outside a step use the stored value with share=True",
            )

    def _create(self, name: str, declaration: Declaration) -> StoredVariable:
        value, shape = declaration.value, declaration.shape if declaration.has_master else (0,)
        storage = self._store.declared_storage(declaration.dtype, shape)
        with torch.inference_mode(False), torch.no_grad():
            if declaration.stream is not None and storage.tensor.is_cpu:
                self._streams.append((declaration.stream, storage.tensor))  # read side by side
            elif declaration.stream is not None:
                declaration.stream.copy_to(storage.tensor)
            elif value is not None:
                storage.tensor.copy_(value)
            else:
                storage.tensor.zero_()
        variable = StoredVariable(name, self._graph, declaration.shape, storage, value is not None)
        variable.is_buffer = declaration.is_buffer
        return variable


def _elements(name: str, declaration: Declaration, variable: StoredVariable) -> Tensor:
    value = declaration.value if declaration.stream is None else declaration.stream.whole()
    return variable.accept(name, value, declaration.shape)
