"""A graph that generates as a model of transformers does."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from transroad.engine.compiling import CompilingEngine
from transroad.engine.loader import Loader
from transroad.frontends.source import Trace
from transroad.frontends.torch.generation.source import GeneratorSource
from transroad.generation.cache import KVCache
from transroad.generation.decoding import Decoding
from transroad.generation.inputs import check_tokens, on_device, prompt_count
from transroad.generation.loop import greedy, is_greedy
from transroad.graph import Graph
from transroad.runtime.execution.faults import LateReader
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
        original: Callable[[], Any] = lambda: None,
    ):
        """`model` gives one of transformers', whose weights are not used.

        With the `defaults` of a plain decoder, a greedy search does without it. `original` gives
        the user's model while that lives.
        """
        super().__init__(name, source, variables, loader)
        self.max_length = max_length
        """The most tokens of a sequence that it holds, if there is a limit."""
        self._place = loader.store.place
        self._make_model = model
        self._model: Any = None
        self._original = original
        self._defaults = defaults
        self.adapters = adapters
        """The names of peft's adapters that it knows."""
        self._idle: list[KVCache] = []

    @property
    def model(self) -> Any:
        """A copy of transformers' model that has no weights."""
        if self._model is None:
            self._model = self._make_model()
        if (original := self._original()) is not None:
            self._model.generation_config = original.generation_config
        return self._model

    @cached_property
    def _front_class(self) -> type[Any]:
        model = self.model  # first, since it says so if transformers is missing
        from transroad.generation.front import front_class

        return front_class(model)

    @property
    def generation_config(self) -> Any:
        """The defaults of `generate`. They are the model's."""
        return self.model.generation_config

    @generation_config.setter
    def generation_config(self, config: Any) -> None:
        for model in filter(None, (self.model, self._original())):
            model.generation_config = config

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
        given = {"inputs": input_ids, "attention_mask": attention_mask}
        if input_ids is not None and "inputs" in settings:
            raise InputError("generate has both inputs and input_ids", hint="give one of them")
        settings |= {name: x for name, x in given.items() if x is not None}
        settings = on_device(settings, self._place)
        # To import transformers takes longer than all else that a loaded generator does first.
        defaults = self._defaults if self._model is None else None
        takes_tokens = defaults is not None or self.model.main_input_name == "input_ids"
        if takes_tokens and "inputs" in settings:
            check_tokens("input_ids", settings["inputs"], settings.get("attention_mask"))
        bits = self._adapter_bits(adapter_names, prompt_count(settings))
        source.follow()
        with self._cache(source) as cache:
            engine = self._loader.engine
            faults = None
            if isinstance(engine, CompilingEngine) and engine.device.is_asynchronous:
                faults = LateReader(engine.device)
            decoding = Decoding(source.find, self._run_stage, cache, bits, self.max_length, faults)
            if defaults is not None and is_greedy(merged := {**defaults, **settings}):
                return greedy(decoding, merged)
            return self._in_transformers(decoding, settings)

    def _in_transformers(self, decoding: Decoding, settings: Mapping[str, Any]) -> Any:
        front = object.__new__(self._front_class)
        vars(front).update(vars(self.model), place=self._place, decoding=decoding)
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

    def _adapter_bits(self, names: Sequence[str] | None, prompts: int) -> Tensor:
        if isinstance(names, str) or not (names is None or len(names) in (1, prompts)):
            hint = f"give a list with one name, or with one for each of the {prompts} prompts"
            raise InputError(f"adapter_names is {names!r}", hint=hint)
        active = self.adapters.active()
        choices = [active] if names is None else [{x} - {NO_ADAPTER} for x in names]
        bits = [self._bits(choice) for choice in choices]
        return torch.tensor(bits, device=self._place)

    def _bits(self, choice: Any) -> int:
        known, first = self.adapters.switchable, self.adapters.first
        if not known and {*choice} != {*first}:
            raise Error(
                f"the generator has the adapters {[*first]}, and cannot switch to {[*choice]}",
                hint="only unmerged LoRA on linear layers, with no modules_to_save, can",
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
