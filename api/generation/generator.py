"""A graph that generates as a model of transformers does."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from transroad.engine.loader import Loader
from transroad.frontends.source import Trace
from transroad.frontends.torch.generation.source import GeneratorSource
from transroad.generation.cache import KVCache
from transroad.generation.decoding import Decoding
from transroad.generation.inputs import check_tokens, on_device
from transroad.generation.loop import greedy
from transroad.graph import Graph
from transroad.runtime.variables.variable import StoredVariable
from transroad.support.errors import Error, InputError, unknown

NO_ADAPTER = "__base__"
"""peft's name for the model by itself."""


@dataclass(frozen=True)
class Adapters:
    switchable: Sequence[str]
    """In the order of their bits. If there are none, the traces have those that were `first`."""
    first: Sequence[str]
    active: Callable[[], Sequence[str]]


class Generator(Graph):
    """Generates on the Session's variables. Any number of threads may do so at once."""

    def __init__(
        self,
        name: str,
        source: GeneratorSource,
        variables: Mapping[str, StoredVariable],
        loader: Loader,
        model: Callable[[], Any],
        adapters: Adapters,
        max_length: int | None,
        defaults: Mapping[str, Any] | None = None,
    ):
        """`model` gives one of transformers', whose weights are not used.

        With the `defaults` of a plain decoder, a greedy search does without it.
        """
        super().__init__(name, source, variables, loader)
        self.max_length = max_length
        """The most tokens of a sequence that it holds, if there is a limit."""
        self._make_model = model
        self._defaults = defaults
        self.adapters = adapters
        """The names of peft's adapters that it knows."""
        self._idle: list[KVCache] = []

    @cached_property
    def model(self) -> Any:
        """A copy of transformers' model that has no weights."""
        return self._make_model()

    @cached_property
    def _front_class(self) -> type[Any]:
        model = self.model  # first, since it says so if transformers is missing
        from transroad.generation.front import front_class

        return front_class(model)

    @property
    def generation_config(self) -> Any:
        """The defaults of `generate`. It is the very object that the model had."""
        return self.model.generation_config

    def generate(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        adapter_names: Sequence[str] | None = None,
        **settings: Any,
    ) -> Any:
        """Takes and returns what transformers' `generate` does, but for its cache.

        `adapter_names` has one of peft's adapters for each prompt, or one for all.
        """
        source: Any = self._open()
        place, given = (
            self._loader.store.place,
            {"inputs": input_ids, "attention_mask": attention_mask},
        )
        settings = on_device(settings | {x: y for x, y in given.items() if y is not None}, place)
        is_unread = self._defaults is not None and "model" not in vars(self)
        if "inputs" in settings and (is_unread or self.model.main_input_name == "input_ids"):
            check_tokens("input_ids", settings["inputs"], settings.get("attention_mask"))
        bits = self._adapter_bits(adapter_names)
        source.follow()
        with self._cache(source) as cache:
            decoding = Decoding(source.find, self._run_stage, cache, bits, self.max_length)
            # To import transformers takes longer than all else that a loaded generator does first.
            ids = (
                greedy(decoding, {**(self._defaults or {}), **settings}, place)
                if is_unread
                else None
            )
            return self._in_transformers(decoding, settings) if ids is None else ids

    def _in_transformers(self, decoding: Decoding, settings: Mapping[str, Any]) -> Any:
        front = object.__new__(self._front_class)
        vars(front).update(vars(self.model), place=self._loader.store.place, decoding=decoding)
        return front.generate(**settings)

    def _run_stage(self, trace: Trace, tensors: Sequence[Tensor]) -> Any:
        return self._run(trace, tensors, ((), {}))

    @contextmanager
    def _cache(self, source: GeneratorSource) -> Iterator[KVCache]:
        """The one that was used last, unless another call has it."""
        self._loader.store.collect()
        variables = self._variables.values()
        context = source.context(), sum(x.version for x in variables)
        try:
            cache = self._idle.pop()
        except IndexError:
            cache = KVCache()
        if cache.context != context or any(x.is_volatile for x in variables):
            cache.rows, cache.context = None, context
        try:
            yield cache
        finally:
            if self._source is not None:
                self._idle.append(cache)

    def _adapter_bits(self, names: Sequence[str] | None) -> Tensor:
        if isinstance(names, str) or not (names is None or len(names)):
            raise InputError(f"adapter_names is {names!r}", hint="give a list of names")
        adapters = self.adapters
        choices = [adapters.active()] if names is None else [{x} - {NO_ADAPTER} for x in names]
        bits = [self._bits(choice) for choice in choices]
        return torch.tensor(bits, device=self._loader.store.place)

    def _bits(self, choice: Any) -> int:
        known, first = self.adapters.switchable, self.adapters.first
        if not known and {*choice} != {*first}:
            raise Error(
                f"the generator has the adapters {[*first]}, and cannot switch to {[*choice]}",
                hint="only unmerged LoRA on linear layers can; add another generator for these",
            )
        if known and (missing := {*choice} - {*known}):
            error = unknown("adapter", min(missing), known)
            raise Error(error.message, hint=f"{error.hint}; load adapters before add_generator")
        return sum(1 << known.index(name) for name in choice) if known else 0

    def __repr__(self) -> str:
        return f"<Generator {self.name!r}>"

    def _retire(self) -> None:
        super()._retire()
        self._idle.clear()
