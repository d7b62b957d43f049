"""A build that is ready to be called, and keeps the store in step with its calls."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from transroad.engine.base import Build
from transroad.runtime.variables.store import Store
from transroad.runtime.variables.variable import Derived, StoredVariable
from transroad.support.errors import InputError
from transroad.support.utils.slow_path import SlowPath


class StaleBuild(Exception):
    """A variable has left the road that this build was made for."""


class LoadedGraph:
    """A build, with the variables that it works on."""

    def __init__(
        self,
        store: Store,
        build: Build,
        call: Callable[[Sequence[Tensor]], Any],
        uses: Mapping[StoredVariable, bool],
        written: Sequence[StoredVariable],
        derived: Mapping[Derived, bool],
    ):
        """`derived` says of each derived variable whether the build itself keeps it up to date."""
        self._store, self._call = store, call
        self.modules, self.generated = build.modules, build.generated
        self.uses = uses
        """Each variable, and whether this build gains by its road."""
        self._written, self._derived = written, derived
        self._epoch, self.is_stale = -1, False
        self._slow_path = SlowPath()

    @property
    def derived(self) -> list[Derived]:
        return [*self._derived]

    def run(self, inputs: Sequence[Tensor]) -> Any:
        store = self._store
        self._slow_path.calls += 1
        if store.order.is_capturing():
            with store.lock.exclusive:
                return self._capture(inputs)
        store.collect()
        if not self._written:
            with store.lock.shared:
                if not self._derived or self._epoch == store.epoch:
                    store.order.before_read()
                    return self._call(inputs)
        with store.lock.exclusive:
            store.order.before_write()
            for derived in self._derived:
                if derived.refresh():
                    self._slow_path.taken(
                        "a graph computes its derived variables again",
                        "the variables that they come from are written between calls",
                        "write them less often, or open the Session with variable_fusion=False",
                    )
            self._epoch = -1 if any(x.is_volatile for x in self._derived) else store.epoch
            return self._write(inputs) if self._written else self._call(inputs)

    def _capture(self, inputs: Sequence[Tensor]) -> Any:
        """A call inside the caller's CUDA graph, whose replays the store never hears of."""
        store = self._store
        for variable in self.uses:
            variable.is_captured = True
        store.captured[self] = self.derived
        store.refresh_captured()
        results = self._call(inputs)
        if self._written:
            for variable in self._written:
                for each in (variable, *variable.parts):
                    each.is_volatile = True
            store.mark_written(self._written)
            store.refresh_captured()
        return results

    def _write(self, inputs: Sequence[Tensor]) -> Any:
        try:
            results = self._call(inputs)
        except InputError:
            raise
        except BaseException:
            self._store.mark_written(self._written)
            self._store.after_write()
            raise
        self._store.mark_written(self._written)
        for derived, is_kept_fresh in self._derived.items():
            if is_kept_fresh:
                derived.mark_fresh()
        self._store.after_write()
        return results

    def expire(self) -> None:
        """Lets go of all memory, but not of its roads. The caller holds the store's lock."""
        self._call, self.is_stale = _refuse, True
        self._written, self._derived = (), {}

    def retire(self) -> None:
        """Lets go of its roads too."""
        self.expire()
        self.uses = {}
        self._store.captured.pop(self, None)


def _refuse(inputs: Sequence[Tensor]) -> Any:
    raise StaleBuild
