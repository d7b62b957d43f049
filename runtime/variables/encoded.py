"""Reads and writes of quantized variables, as reads and writes of their codes and scales."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from transroad.runtime.tensors.selected_rows import copy_rows_into
from transroad.runtime.variables.variable import Encoded, StoredVariable, Write, bits_of
from transroad.support.encoding import Encoding
from transroad.support.errors import StateError
from transroad.support.layout import TensorSpec
from transroad.support.selected_rows import SelectedRows


class EncodedValue(NamedTuple):
    codes: Tensor
    scales: Tensor
    error: Tensor | None = None


class Codec(Protocol):
    """Each function is compiled once. It takes some rows too, if the encoding keeps them."""

    def encoder(
        self, declared: TensorSpec, encoding: Encoding, measures: bool
    ) -> Callable[[Tensor], EncodedValue]: ...

    def decoder(
        self, declared: TensorSpec, encoding: Encoding
    ) -> Callable[[Sequence[Tensor]], Tensor]: ...


Reader = Callable[[StoredVariable, range | None], Tensor]
"""Gives a copy of a variable, or of some rows, in its declared form."""


def encoder(
    codec: Codec, variable: StoredVariable, encoded: Encoded
) -> Callable[[Tensor], EncodedValue]:
    """Without a master, the error can be measured only now."""
    return codec.encoder(variable.declared, encoded.encoding, measures=not encoded.has_master)


def decoded(codec: Codec, read: Reader, variable: StoredVariable, rows: range | None) -> Tensor:
    assert variable.encoded is not None
    encoding, parts = variable.encoded.encoding, variable.encoded.parts
    decode = codec.decoder(variable.declared, encoding)
    if rows is None or encoding.keeps_rows:
        return decode([read(part, rows) for part in parts])
    return decode([read(part, None) for part in parts])[rows.start : rows.stop].clone()


def part_writes(
    codec: Codec, read: Reader, write: Write, encoded: Encoded, must_be_finite: bool
) -> tuple[list[Write], Tensor | None]:
    """What `write`, whose value is as declared, does to the parts. Also its error, if measured."""
    variable, value, rows = write.variable, write.value, write.rows
    if not encoded.encoding.keeps_rows and (rows is not None or isinstance(value, SelectedRows)):
        value, rows = _whole(read, write), None  # each group spans several rows
    plain = value.value if isinstance(value, SelectedRows) else value
    codes, scales, error = encoder(codec, variable, encoded)(plain)
    if must_be_finite and not scales.isfinite().all():
        raise StateError(
            f"the variable {variable.name!r} cannot be quantized, since it has NaN or infinity",
            hint="mend those weights, or open a Session whose precision maps its name to None",
        )
    values: list[Tensor | SelectedRows[Tensor]] = [codes, scales]
    if isinstance(value, SelectedRows):
        values = [SelectedRows(value.rows, x, value.height) for x in (codes, scales)]
    return [Write(part, x, rows) for part, x in zip(encoded.parts, values, strict=True)], error


def encodes_as_stored(codec: Codec, read: Reader, variable: StoredVariable, value: Tensor) -> bool:
    assert variable.encoded is not None
    codes, scales, _ = encoder(codec, variable, variable.encoded)(value)
    pairs = zip(variable.parts, (codes, scales), strict=True)
    return all(torch.equal(bits_of(read(part, None)), bits_of(x)) for part, x in pairs)


def _whole(read: Reader, write: Write) -> Tensor:
    """The variable as it will be after a write of some rows."""
    whole = read(write.variable, None)
    if isinstance(write.value, SelectedRows):
        copy_rows_into(whole, write.value)
    else:
        assert write.rows is not None
        whole[write.rows.start : write.rows.stop] = write.value
    return whole
