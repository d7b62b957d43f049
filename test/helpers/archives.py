"""A saved file as plain tensors, to change it as another writer might."""

from transroad.runtime.tensors.lazy import LazyTensor
from transroad.saving import archive


def read(path):
    with archive.opened(path) as (manifest, tensors):
        return manifest, {key: x.whole() for key, x in tensors.items()}


def write(path, manifest, tensors):
    archive.write(path, manifest, {key: LazyTensor.of(x) for key, x in tensors.items()})
