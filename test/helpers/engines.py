"""Builds a module on an engine, and compares it with the reference engine."""

from contextlib import contextmanager

import pytest
import torch

from transroad.dialects import ge
from transroad.dialects.attributes import RefType, spec_of
from transroad.dialects.stages import assigned_variables
from transroad.engine.codec import KernelCodec
from transroad.engine.conversion import KernelConverter
from transroad.engine.loader import Loader
from transroad.engine.options import Options
from transroad.engine.reference import ReferenceEngine
from transroad.engine.registry import find_engine
from transroad.frontends.source import Trace, only_function
from transroad.runtime.tensors.dense import DenseTensor
from transroad.runtime.tensors.forms import TORCH_DTYPES, tiled, untiled
from transroad.runtime.variables.store import Store
from transroad.runtime.variables.variable import StoredVariable, Write
from transroad.support.index import evaluate
from transroad.support.road import stored_form
from transroad.transforms.running import run_passes

needs_gpu = pytest.mark.gpu

ENGINES = [
    pytest.param(("native", "cpu"), id="native"),
    pytest.param(("triton", "cpu"), id="triton"),
    pytest.param(("triton", "cuda"), id="cuda", marks=needs_gpu),
]
"""Each engine that generates kernels, with a place where it runs."""


def _opened(engine, place, **options):
    engine = find_engine(engine)() if isinstance(engine, str) else engine
    engine.initialize(torch.empty(0, device=place).device, Options(**options))
    return engine


def build(module, engine="native", place="cpu", variables=None):
    """The `Build` of a copy of `module`. `engine` is a name or an `Engine`.

    It has no store, so the passes must have no reason to move or derive `variables`.
    """
    engine, module = _opened(engine, place), module.clone()
    engine.optimize_graph(module)
    return engine.build_graph(module, variables or {}, {})


def main(module, *arguments, **options):
    """The function `@main` of what `build` gives."""
    return build(module, *arguments, **options).functions["main"]


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def normal(spec, shape):
    return torch.randn(shape)


def small_integers(spec, shape):
    """Their sums and products are exact, in whatever order they are made."""
    return torch.randint(-3 * spec.dtype.is_signed, 2 if spec.dtype.bits == 1 else 4, shape)


class AfterPasses(ReferenceEngine):
    """The oracle, on what some passes leave."""

    def __init__(self, passes):
        self.passes = passes

    def optimize_graph(self, module):
        run_passes(module, self.passes)


class Comparison:
    """The one function of `module` on `engine` and a store, beside the reference engine.

    `allocate` is given each tensor that the engine will see, and returns it or a copy. With
    `compiled`, the engine gets that instead: the module after some passes.
    """

    def __init__(
        self, module, engine="native", place="cpu", allocate=None, compiled=None, **options
    ):
        self.allocate = allocate or (lambda tensor: tensor)
        self.place = place
        function = only_function(module)
        name = function.sym_name.data
        self.arguments = [argument.type for argument in function.body.block.args]
        self.results = [spec_of(type) for type in function.function_type.outputs]
        self.declared = {name: op.type for name, op in ge.declared_variables(module).items()}
        self.theirs = {x: _stored(type, small_integers, {}) for x, type in self.declared.items()}
        self.reference = build(module, "reference", variables=self.theirs).functions[name]
        self.ours = {
            x: StoredVariable(
                x, name, tuple(tensor.shape), DenseTensor.from_torch(self._placed(tensor)), True
            )
            for x, tensor in self.theirs.items()
        }
        engine = _opened(engine, place, **options)
        self.store = Store(engine.place, KernelConverter(engine), KernelCodec(engine))
        module = compiled or module
        traced = Trace(
            module, lambda built, _: lambda call: built[name](*call), assigned_variables(module)
        )
        self.loaded = Loader(engine, self.store).load(traced, self.ours)

    def check(self, fill=normal, tolerance=1e-5, **sizes):
        """Calls both on new tensors, and compares results, mutated inputs and variables.

        `fill(spec, shape)` makes each tensor. `tolerance` is relative to a tensor's largest value.
        """
        for name, type in self.declared.items():
            value = self.theirs[name].copy_(_stored(type, fill, sizes))
            self.store.write([Write(self.ours[name], self._placed(value))])
        theirs = [_stored(type, fill, sizes) for type in self.arguments]
        ours = [self._placed(tensor) for tensor in theirs]
        found, expected = self.loaded.run((ours, sizes)), self.reference(theirs, sizes)
        for spec, a, b in zip(self.results, found, expected, strict=True):
            a = a.cpu()
            if spec.is_tiled:
                shape = [evaluate(size, sizes) for size in spec.shape]
                a, b = (untiled(x, spec.tiling, shape) for x in (a, b))
            _assert_close(a, b, tolerance)
        ours += self.store.read(self.ours.values())
        for a, b in zip(ours, [*theirs, *self.theirs.values()], strict=True):
            _assert_close(a.cpu(), b, tolerance)
        for variable in self.ours.values():
            if (spec := stored_form(variable.declared, variable.road)).is_padded:
                assert not variable.tensor.cpu()[_padding(spec, spec.shape)].any()

    def _placed(self, tensor):
        memory = tensor.new_empty(0).set_(tensor.untyped_storage()).to(self.place, copy=True)
        return self.allocate(memory).as_strided(tensor.shape, tensor.stride())


def _padding(spec, shape):
    return ~tiled(torch.ones(shape, dtype=torch.bool), spec.tiling)


def _stored(type, fill, sizes):
    """What lies between the elements is poison, except that a ref's padding holds zeros."""
    spec = spec_of(type)
    dtype, poison = TORCH_DTYPES[spec.dtype], torch.nan if spec.dtype.is_float else 1
    shape = [evaluate(size, sizes) for size in spec.shape]
    tensor = fill(spec, shape).to(dtype)
    if spec.is_tiled:
        padding = 0 if isinstance(type, RefType) else poison
        return tiled(tensor, spec.tiling).masked_fill(_padding(spec, shape), padding)
    strides = [evaluate(stride, sizes) for stride in spec.strides]
    memory = torch.full([evaluate(spec.span, sizes) if tensor.numel() else 0], poison, dtype=dtype)
    first = tuple(slice(None if stride else 1) for stride in strides)
    stored = memory.as_strided(shape, strides)
    stored[first] = tensor[first]
    return stored


def _assert_close(found, expected, tolerance):
    atol = 0
    if expected.is_floating_point() and expected.numel():
        atol = tolerance * max(expected.nan_to_num(0, 0, 0).abs().max().item(), 1)
    torch.testing.assert_close(found, expected, rtol=0, atol=atol, equal_nan=True)
