"""Tells whether kernels can take a call's tensors as they are.

Under `torch.compile` every weight is an input, so this runs on hundreds of tensors in each call.
"""

from collections.abc import Callable, Sequence
from operator import ge, mul, sub

from torch import Tensor, UntypedStorage, nn

from transroad.runtime.tensors.forms import Form
from transroad.runtime.tensors.memory import has_memory

Comparer = Callable[[Sequence[Tensor]], Callable[..., bool]]
"""Gives a fast test of whether other tensors differ from these in nothing but their memory."""

MANY_INPUTS = 8
"""Fewer are compared in Python about as fast."""


class InputCheck:
    def __init__(self, forms: Sequence[Form], comparer: Comparer | None):
        self._comparer = comparer
        self._outlines = [form.outline for form in forms]
        self.spans = [form.span_bytes for form in forms]
        self._itemsizes = [form.dtype.itemsize for form in forms]
        self._are_alike: Callable[..., bool] | None = None
        self._slow_calls = 0

    def addresses(self, inputs: Sequence[Tensor]) -> list[int] | None:
        """None unless each has its form, and the memory for it."""
        if len(inputs) != len(self._outlines):
            return None
        try:
            if self._are_alike and self._are_alike(*inputs) and (found := self._if_backed(inputs)):
                return found
            # A tensor that is lazily negated must not fit, so it gives True for its strides.
            outlines = [(x.dtype, x.shape, x.device, x.is_neg() or x.stride()) for x in inputs]
            if outlines != self._outlines or not all(map(has_memory, inputs, self.spans)):
                return None
        except (AttributeError, RuntimeError):
            return None
        self._remember(inputs)
        return [x.data_ptr() for x in inputs]

    def _if_backed(self, inputs: Sequence[Tensor]) -> list[int] | None:
        """A storage can be freed or shrunk while its tensor keeps its shape."""
        addresses = [*map(Tensor.data_ptr, inputs)]
        rooms = map(UntypedStorage.nbytes, map(Tensor.untyped_storage, inputs))
        if any(offsets := [*map(Tensor.storage_offset, inputs)]):
            rooms = map(sub, rooms, map(mul, offsets, self._itemsizes))
        return addresses if all(addresses) and all(map(ge, rooms, self.spans)) else None

    def _remember(self, inputs: Sequence[Tensor]) -> None:
        """It waits ever longer to do so, since many shapes come only once.

        A comparison also fails on what does not matter here, such as a tensor that is given twice.
        """
        self._slow_calls += 1
        is_due = self._slow_calls > 1 and self._slow_calls.bit_count() == 1
        if not self._comparer or not is_due or len(inputs) < MANY_INPUTS:
            return
        if {*map(type, inputs)} <= {Tensor, nn.Parameter}:
            self._are_alike = self._comparer(inputs)
