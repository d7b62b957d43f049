"""Reads a module's weights from safetensors files, a few rows at a time."""

import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import safetensors
import torch
from torch import Tensor, nn

from transroad.frontends.source import Declaration
from transroad.frontends.torch.internals import buffers_of, version_of
from transroad.frontends.torch.tracing.snapshot import snapshot
from transroad.runtime.tensors.lazy import LazyTensor
from transroad.runtime.variables.variable import describe
from transroad.saving import tensor_files
from transroad.support.errors import Error, StateError
from transroad.support.utils.files import PathLike, path_of

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"


@contextmanager
def with_weights(
    source: object, declarations: Sequence[Declaration], weights: PathLike | None
) -> Iterator[Sequence[Declaration]]:
    """Gives the declarations their elements from `weights`, which stay open meanwhile."""
    if weights is None:
        yield declarations
        return
    if not isinstance(source, nn.Module):
        raise Error("only an nn.Module takes weights", hint="use session.load_state_dict")
    path = path_of(weights)
    with ExitStack() as files:
        try:
            yield _streamed(source, declarations, open_shards(path, files), path)
        except safetensors.SafetensorError as error:
            raise _unreadable(path, error) from None


def open_shards(path: Path, files: ExitStack) -> dict[str, LazyTensor]:
    tensors: dict[str, LazyTensor] = {}
    shard = path
    try:
        for shard in _shards(path):
            _, own = tensor_files.read(files.enter_context(shard.open("rb")))
            if repeated := own.keys() & tensors.keys():
                hint = "name one file, or a folder with the shards of one checkpoint"
                raise Error(f"several files in {path} have {min(repeated)!r}", hint=hint)
            tensors |= own
    except (OSError, safetensors.SafetensorError) as error:
        raise _unreadable(shard, error) from None
    return tensors


def _unreadable(path: Path, error: Exception) -> Error:
    hint = "give a .safetensors file or a folder of them, as save_pretrained writes; for a model "
    hint += "on the Hub, use huggingface_hub.snapshot_download"
    return Error(f"cannot read {path}: {getattr(error, 'strerror', None) or error}", hint=hint)


def _shards(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if (path / SINGLE).exists():
        return [path / SINGLE]
    if (path / INDEX).exists():
        try:
            names = json.loads((path / INDEX).read_bytes())["weight_map"].values()
            return sorted({path / name for name in names})
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise _unreadable(path / INDEX, ValueError(f"it is no index ({error})")) from None
    if shards := sorted(path.glob("*.safetensors")):
        return shards
    raise _unreadable(path, ValueError("it has no .safetensors file"))


def _streamed(
    module: nn.Module,
    declarations: Sequence[Declaration],
    tensors: Mapping[str, LazyTensor],
    path: Path,
) -> list[Declaration]:
    streams: dict[int, LazyTensor] = {}
    """By the id of the module's tensor, since a file has one name of those that are tied."""
    unused, prefix = {*tensors}, getattr(module, "base_model_prefix", None)
    for x in declarations:
        key = next((key for key in _keys_for(x.name, prefix) if key in tensors), None)
        if key is not None:
            unused.discard(key)
            if not x.is_transient:
                first_stream = streams.setdefault(id(x.value), _checked(x, tensors[key], path))
                if not _are_equal(first_stream, tensors[key]):
                    message = (
                        f"the model ties {x.name!r} to a tensor that differs from it in {path}"
                    )
                    raise StateError(message, hint="untie them, as by tie_word_embeddings=False")
    for x in declarations:
        if id(x.value) not in streams and x.value is not None and x.value.is_meta:
            if (first := _first_value(module, x.name) if x.is_transient else None) is None:
                hint = "check that the files are this model's, or give that tensor a value"
                raise StateError(f"{path} has no tensor for {x.name!r}", hint=hint)
            streams[id(x.value)] = replace(LazyTensor.of(first), origin="its first value")
    if unused == tensors.keys():
        raise StateError(f"{path} has none of the model's tensors", hint="check the path")
    if unused:
        message = f"the model has no use for {len(unused)} tensors of {path}, as {min(unused)!r}"
        warnings.warn(message, RuntimeWarning, stacklevel=5)
    return [replace(x, stream=streams.get(id(x.value))) for x in declarations]


def _are_equal(a: LazyTensor, b: LazyTensor) -> bool:
    return a is b or (a.dtype is b.dtype and all(map(torch.equal, a.pieces(), b.pieces())))


def _keys_for(name: str, prefix: str | None) -> list[str]:
    """A file may be of the model without peft's wrappers, or with or without its head."""
    plain = name.removeprefix("base_model.model.").replace(".base_layer.", ".")
    others = [plain.removeprefix(f"{prefix}."), f"{prefix}.{plain}"] if prefix else []
    return [name, plain, *others]


def _checked(x: Declaration, tensor: LazyTensor, path: Path) -> LazyTensor:
    converts = tensor.dtype is x.dtype or (
        x.dtype.is_floating_point and tensor.dtype.is_floating_point
    )
    if tensor.shape != x.shape or not converts or tensor.dtype.itemsize == 1 < x.dtype.itemsize:
        found, wanted = describe(tensor.dtype, tensor.shape), describe(x.dtype, x.shape)
        hint = "make the model from the config that belongs to these files"
        raise StateError(f"{x.name!r} is {wanted} in the model, and {found} in {path}", hint=hint)
    return tensor


def _first_value(module: nn.Module, name: str) -> Tensor | None:
    """Of a buffer that no file has, such as rotary frequencies, as transformers would make it."""
    *path, last = name.split(".")
    chain = [module.get_submodule(".".join(path[:end])) for end in range(len(path) + 1)]
    model = next((x for x in reversed(chain) if hasattr(type(x), "_init_weights")), None)
    if model is None:
        return None
    owner, _ = snapshot(chain[-1], torch.device("meta"))  # so that the user's weights are safe
    present = {key: x for key, x in buffers_of(owner).items() if x is not None}
    blank = {key: torch.zeros(x.shape, dtype=x.dtype) for key, x in present.items()}
    buffers_of(owner).update(blank)
    version = version_of(blank[last])
    type(model)._init_weights(model, owner)  # type: ignore[attr-defined]
    first: Tensor = buffers_of(owner)[last]
    return first if first is not blank[last] or version_of(first) != version else None
