"""What a function takes: finds the sizes that a call's tensors imply, and refuses wrong ones."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp

from transroad.dialects.signature import Parameter, Preconditions
from transroad.runtime.tensors.forms import TORCH_DTYPES
from transroad.runtime.tensors.memory import with_memory
from transroad.support.errors import InputError, OverlappingInputs
from transroad.support.index import evaluate
from transroad.support.utils.overlap import first_overlap, repeats_elements


class Signature(Preconditions):
    def __init__(self, function: func.FuncOp, module: ModuleOp):
        super().__init__(function, module)
        self.mutated = {position for position, x in enumerate(self.parameters) if x.is_mutated}

    def solve(self, inputs: Sequence[Tensor], given: Mapping[str, int]) -> tuple[int, ...]:
        """The value of each symbol. `check` finds out whether the inputs really fit them."""
        sizes = dict(given)
        for equation in self.equations:
            if (symbol := equation.symbol) not in sizes:
                self._check_kind(inputs, equation.position)
                tensor = inputs[equation.position]
                seen = (tensor.stride() if equation.is_stride else tensor.shape)[equation.axis]
                base, step = (evaluate(equation.size, sizes | {symbol: x}) for x in (0, 1))
                sizes[symbol] = (seen - base) // (step - base) if step != base else 0
        try:
            return tuple([sizes[name] for name in self.limits])
        except KeyError as error:
            hint = "give some input an axis of just that size"
            raise InputError(
                f"the inputs do not decide the size {error.args[0]}", hint=hint
            ) from None

    def check_sizes(self, sizes: Mapping[str, int]) -> None:
        for name, (least, most) in self.limits.items():
            if sizes[name] < least or (most is not None and sizes[name] > most):
                span = f"at least {least}" if most is None else f"from {least} to {most}"
                hint = "add the graph with a wider range for it"
                raise InputError(f"the size {name} is {sizes[name]}, but must be {span}", hint=hint)
        for guard, line in self.guards:
            if evaluate(guard, sizes) < 0:
                message = f"with the sizes {dict(sizes)}, an operator's operands do not fit"
                hint = (
                    f"{guard} must not be negative. A slice must lie inside its tensor. A size from"
                    " data cannot be 0 for a maximum, or 1 where it is squeezed or broadcast. A"
                    " task.alloc must lie inside the arena, and apart from the live ones"
                )
                raise InputError(message, where=line, hint=hint)

    def check(
        self, inputs: Sequence[Tensor], sizes: Mapping[str, int], place: torch.device
    ) -> None:
        """All but strides, which a copy can mend."""
        self._check_kind(inputs, None)
        for position, (tensor, parameter) in enumerate(zip(inputs, self.parameters, strict=True)):
            self._check_kind(inputs, position)
            dtype = TORCH_DTYPES[parameter.spec.dtype]
            shape = [evaluate(size, sizes) for size in parameter.shape]
            if (tensor.dtype, list(tensor.shape)) != (dtype, shape):
                raise self._wrong(parameter, f"{tensor.dtype}{list(tensor.shape)}", shape)
            if tensor.device != place:
                message = (
                    f"input {parameter.name!r} is on {tensor.device}, and the graph on {place}"
                )
                raise InputError(message, hint=f"move it with .to({str(place)!r})")

    def separated(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """The passes take each mutated input to be memory of its own, so copy what overlaps one."""
        pairs = zip(inputs, self.parameters, strict=True)
        inputs = [with_memory(tensor, f"input {x.name!r}") for tensor, x in pairs]
        for position in self.mutated:
            if repeats_elements(inputs[position]):
                name = self.parameters[position].name
                message = f"the graph writes to {name!r}, whose elements share memory"
                raise OverlappingInputs(message, hint="pass a clone of it")
        while pair := first_overlap(inputs, self.mutated):
            if self.mutated.issuperset(pair):
                a, b = (self.parameters[position].name for position in pair)
                message = f"the graph writes to both {a!r} and {b!r}, which share memory"
                raise OverlappingInputs(message, hint="pass a clone of one of them")
            inputs = [x.clone() if i in {*pair} - self.mutated else x for i, x in enumerate(inputs)]
        return inputs

    def _check_kind(self, inputs: Sequence[object], position: int | None) -> None:
        if len(inputs) != len(self.parameters):
            names = ", ".join(parameter.name for parameter in self.parameters)
            raise InputError(f"expected {len(self.parameters)} inputs ({names}), not {len(inputs)}")
        if position is not None:
            given, parameter = inputs[position], self.parameters[position]
            if not isinstance(given, Tensor):
                raise self._wrong(parameter, type(given).__name__)
            if given.layout != torch.strided or given.is_nested:
                raise self._wrong(parameter, "a sparse or nested tensor")
            if given.ndim != len(parameter.shape):
                raise self._wrong(parameter, f"{given.dtype}{list(given.shape)}")

    @staticmethod
    def _wrong(parameter: Parameter, found: str, shape: Sequence[int] | None = None) -> InputError:
        expected = f"{parameter.spec.dtype}{list(parameter.shape)}"
        if shape is not None and shape != list(parameter.shape):
            expected += f", which here is {shape}"
        message = f"input {parameter.name!r} must be {expected}, not {found.removeprefix('torch.')}"
        return InputError(message, hint="convert it, or add a graph that takes it")
