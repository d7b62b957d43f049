"""The inputs of `transroad-run`, read or made up."""

import os
import zipfile
import zlib
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from tokenize import TokenError

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from transroad.frontends.named import tensor_of
from transroad.frontends.source import Expected
from transroad.runtime.tensors.forms import TORCH_DTYPES
from transroad.support.errors import Error, InputError
from transroad.support.formats import outer_shape
from transroad.support.index import Size, evaluate, variables
from transroad.variables import Variable

_UNREADABLE = ValueError, EOFError, zipfile.BadZipFile, zlib.error, safetensors.SafetensorError


def _refusal(message: str, expected: Expected) -> InputError:
    return InputError(message, hint=f"the model expects {str(expected) or 'no input'}")


def inputs_for(options: Namespace, expected: Expected) -> dict[str, Tensor]:
    if options.input:
        return read_inputs(options.input, expected)
    return seeded_inputs(options.shape, expected)


def read_inputs(options: Sequence[str], expected: Expected) -> dict[str, Tensor]:
    """Each option is `NAME=FILE`, or a file that has names of its own."""
    found: dict[str, Tensor] = {}
    for option in options:
        known = [name for name in expected.specs if option.startswith(f"{name}=")]
        name = max(known, key=len, default=option.partition("=")[0])
        if not known and ("=" not in option or os.path.exists(option)):
            tensors = read_tensors(Path(option))
            if "" in tensors:
                if len(expected.specs) != 1:
                    raise _refusal(f"{option} needs a name, as in NAME={option}", expected)
                tensors = {next(iter(expected.specs)): tensors[""]}
        else:
            tensors = read_tensors(Path(path := option[len(name) + 1 :]))
            if name not in tensors and len(tensors) != 1:
                raise Error(
                    f"{path} has no {name!r}", hint=f"it has {', '.join(tensors) or 'none'}"
                )
            tensors = {name: tensors.get(name, next(iter(tensors.values())))}
        if repeated := tensors.keys() & found.keys():
            raise _refusal(f"the input {min(repeated)!r} is given twice", expected)
        found |= tensors
    for name, spec in expected.specs.items():  # NumPy's files have no bfloat16
        is_float = name in found and found[name].is_floating_point()
        if is_float and TORCH_DTYPES[spec.dtype] is torch.bfloat16:
            found[name] = found[name].bfloat16()
    return found


def read_tensors(path: Path) -> dict[str, Tensor]:
    """The one array of a `.npy` file has the empty name."""
    try:
        with path.open("rb") as file:
            if not file.read(6).startswith((b"\x93NUMPY", b"PK")):
                return safetensors.torch.load_file(path)
            file.seek(0)
            loaded = np.load(file, allow_pickle=False)
            arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        if not all(isinstance(x, np.ndarray) for x in arrays.values()):
            raise ValueError("it is an archive of other things than arrays")
        return {name: tensor_of(x, str(path)).contiguous() for name, x in arrays.items()}
    except OSError as error:
        raise Error(
            f"cannot read {path}: {error.strerror or error}", hint="check the path"
        ) from None
    except (*_UNREADABLE, MemoryError, TokenError) as error:
        hint = "give a whole .npy, .npz or safetensors file of numbers"
        raise Error(f"cannot read {path}: {error}", hint=hint) from None


def seeded_inputs(options: Sequence[str], expected: Expected) -> dict[str, Tensor]:
    """Each option is `NAME=2x128`. An input without one follows those that share its symbols."""
    shapes = {}
    sizes = dict(expected.size_hints)
    for option in options:
        name, _, text = option.rpartition("=")
        if name not in expected.specs:
            raise _refusal(f"--shape {option} names no input", expected)
        numbers = text.lower().split("x") if text else []
        if not all(map(str.isdecimal, numbers)):
            raise _refusal(f"--shape {option} is not written like {name}=2x128", expected)
        shapes[name] = [*map(int, numbers)]
        pairs = zip(expected.specs[name].shape, shapes[name], strict=False)
        for size, given in pairs:
            sizes |= _solved(size, given)
    generator = torch.Generator().manual_seed(0)
    inputs = {}
    for name, spec in expected.specs.items():
        shape = shapes.get(name, [evaluate(n, sizes) for n in outer_shape(spec)])
        inputs[name] = _seeded(shape, TORCH_DTYPES[spec.dtype], generator, "mask" in name.lower())
    return inputs


def seeded_value(variable: Variable) -> Tensor:
    """It depends only on the variable's name, so that IR from any pass gets the same."""
    generator = torch.Generator().manual_seed(zlib.crc32(variable.name.encode()))
    return _seeded(variable.shape, variable.dtype, generator, False)


def _solved(size: Size, given: int) -> dict[str, int]:
    """The symbol of a size such as `2 * n + 1`. The call finds out whether that really fits."""
    symbols = variables(size)
    if len(symbols) != 1:
        return {}
    base, after = (evaluate(size, dict.fromkeys(symbols, x)) for x in (0, 1))
    if after == base:
        return {}
    return dict.fromkeys(symbols, max((given - base) // (after - base), 0))


def _seeded(
    shape: Sequence[int], dtype: torch.dtype, generator: torch.Generator, is_mask: bool
) -> Tensor:
    """Integers are 0 or 1, which almost any table has a row for. A mask hides nothing."""
    try:
        if dtype.is_floating_point:
            return torch.randn(shape, generator=generator).to(dtype)
        return torch.randint(int(is_mask), 2, shape, generator=generator).to(dtype)
    except (RuntimeError, TypeError):
        raise Error(f"there is no memory for {list(shape)}", hint="give a smaller shape") from None
