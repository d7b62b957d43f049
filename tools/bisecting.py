"""`transroad-opt --bisect`: finds the first pass after which a program's results change.

The reference engine runs the IR after each pass, so that no later pass can hide or cause a fault.
"""

from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

from torch import Tensor
from xdsl.dialects.builtin import ModuleOp

from transroad.dialects import ge
from transroad.support.errors import Error
from transroad.tools.checking import Outcome, compared, outcome_of
from transroad.tools.opening import open_file
from transroad.tools.tensor_files import inputs_for
from transroad.tools.watching import PassResult
from transroad.tools.weight_files import fill_the_rest, give_weights, read_weights, tell
from transroad.transforms.registry import show_pass


def keeps_results(
    module: ModuleOp, results: Iterable[PassResult], options: Namespace, model: Path | None
) -> bool:
    """Taking one of `results` runs that pass on `module`. Prints what it finds."""
    program, count = _Subject(module, options, options.weights or model), 0
    for count, result in enumerate(results, 1):
        if result.has_changed and (faults := program.faults("reference")):
            print(f"the results first change after pass {count}, {show_pass(result.applied)}")
            print(*(f"  {fault}" for fault in faults), sep="\n")
            places = {x.pattern: x for x in reversed(result.rewrites)}
            for name, times in Counter(x.pattern for x in result.rewrites).items():
                print(f"  fired {times}x, first: {places[name]}")
            return False
    if not count:
        raise Error("there is no pass to bisect", hint="name some, as with -p compile")
    if faults := program.faults("native"):
        print("no pass changes the results, but the native engine does, from the last pass's IR")
        print(*(f"  {fault}" for fault in faults), sep="\n")
        return False
    print(f"the results stay the same through all {count} passes, and on the native engine")
    return True


class _Subject:
    """A module that passes change, with the weights, inputs and outcome that it had at first."""

    def __init__(self, module: ModuleOp, options: Namespace, weights: Path | None):
        self._module, self._options, self._path = module, options, weights
        self._weights = read_weights(weights) if weights else {}
        self._is_narrow = any(x.precision for x in ge.declared_variables(module).values())
        self._inputs: Mapping[str, Tensor] | None = None
        self._first = self._outcome("reference")
        for _, line in compared(self._first, self._first):
            tell(line if "all NaN" in line else None)

    def faults(self, engine: str) -> list[str]:
        try:
            verdicts = compared(self._outcome(engine), self._first, self._is_narrow)
            return [line for is_right, line in verdicts if not is_right]
        except Error as error:
            return [f"it no longer runs: {error}"]

    def _outcome(self, engine: str) -> Outcome:
        model = open_file(self._module, None, "cpu", engine=engine)
        if self._path and self._weights:
            give_weights(model, self._weights, self._path)
        note = fill_the_rest(model, seeds=True)
        if self._inputs is None:
            tell(note)
            self._inputs = inputs_for(self._options, model.expected)
        return outcome_of(model, self._inputs)
