"""All that the front ends use of PyTorch's private API, so that a new release breaks one file.

PyTorch's compiler takes longer to import than PyTorch itself, and a saved Session needs none of it.
So each function imports its own part of that.

The patches are at the end. Each has a test in test_patches.py that fails once it is needless.
"""

import logging
import pkgutil
import sys
import traceback
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import starmap
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._guards import CompileContext, TracingContext, detect_fake_mode, tracing
from torch._ops import OpOverload
from torch._prims_common import suggest_memory_format
from torch._subclasses import FakeTensorMode
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.autograd import forward_ad
from torch.fx import Graph, GraphModule, Node
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes, is_traceable_wrapper_subclass

if TYPE_CHECKING:
    from torch._dynamo.convert_frame import compile_lock as TRACING_LOCK
    from torch._dynamo.exc import BackendCompilerFailed, RestartAnalysis
    from torch.utils._sympy import functions as sympy_functions
    from torch.utils._sympy.printers import PythonPrinter

__all__ = [
    "TRACING_LOCK",
    "BackendCompilerFailed",
    "FakeTensorMode",
    "OpOverload",
    "PythonPrinter",
    "RestartAnalysis",
    "pytree",
    "suggest_memory_format",
    "sympy_functions",
    "unset_fake_temporarily",
]

_ON_FIRST_USE = {
    # A trace sets flags of the whole process. As Dynamo's lock, this keeps out its traces too.
    "TRACING_LOCK": "torch._dynamo.convert_frame:compile_lock",
    "BackendCompilerFailed": "torch._dynamo.exc:BackendCompilerFailed",
    "RestartAnalysis": "torch._dynamo.exc:RestartAnalysis",
    "sympy_functions": "torch.utils._sympy.functions",
    "PythonPrinter": "torch.utils._sympy.printers:PythonPrinter",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _ON_FIRST_USE:
            raise AttributeError(name)
        return pkgutil.resolve_name(_ON_FIRST_USE[name])


without_subclasses = torch._C.DisableTorchFunctionSubclass

Decompositions = dict[Any, Callable[..., Any]]

PARAMETERS = "_parameters"
BUFFERS = "_buffers"
SUBMODULES = "_modules"
"""The attributes in which a module keeps these, each in a dict."""
TENSOR_TABLES = (PARAMETERS, BUFFERS)
FORWARD_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")
GRADIENT_HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")
"""A tensor's."""
GLOBAL_HOOK_PREFIXES = ("_global_forward_", "_global_backward_")
"""Of the globals that hold the hooks of all modules. The tracer sets registration hooks itself."""
DYNAMO_COMPILER = "torch._dynamo.convert_frame"
"""The module that is on the stack while Dynamo compiles a frame."""
SET_GRAD_ENABLED = "_set_grad_enabled"
"""The name of the function that a torch function mode sees for `torch.no_grad`."""


def uncompiled(module: nn.Module) -> nn.Module:
    """What `torch.compile` has wrapped, or else `module` itself."""
    return getattr(module, "_orig_mod", module)


def current_checkpoint() -> object | None:
    """Stands for the innermost `torch.utils.checkpoint` that is running its function."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks[0] if hooks and hooks[0].__module__ == "torch.utils.checkpoint" else None


def parameters_of(module: nn.Module) -> dict[str, Any]:
    """The module's own table, without those of its submodules. An entry may be None."""
    return module._parameters


def buffers_of(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def is_transient_buffer(module: nn.Module, name: str) -> bool:
    return name in module._non_persistent_buffers_set


def forward_pre_hooks(module: nn.Module) -> list[Any]:
    return list(module._forward_pre_hooks.values())


def recomputed_attributes(module: nn.Module) -> list[str | None]:
    """What recurrent layers and hooks such as `weight_norm` work out again before each use."""
    names: list[str | None] = ["_flat_weights", "_flat_weight_refs"]
    for hook in forward_pre_hooks(module):
        if any(kind.__module__.startswith("torch.nn.utils.") for kind in type(hook).__mro__):
            names.append(getattr(hook, "name", getattr(hook, "_tensor_name", None)))
    return names


def core_decompositions() -> Decompositions:
    return dict(core_aten_decompositions().items())


def decompositions_of(operators: Iterable[Any]) -> Decompositions:
    """For each overload of `operators` that has one."""
    return dict(get_decompositions(list(operators)))


def to_aten(
    gm: GraphModule,
    inputs: Sequence[Any],
    compile: Callable[[GraphModule, Sequence[Any], bool], Callable[..., Any]],
    decompositions: Mapping[Any, Callable[..., Any]],
    prepare: Callable[[Graph, Sequence[Node]], None] = lambda joint, weights: None,
) -> Callable[..., Any]:
    """AOTAutograd. The last argument of `compile` is whether the graph is a backward pass.

    `prepare` sees the graph of both passes, before it is cut in two, and those of its inputs that
    are parameters or buffers.
    """

    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch._aot_autograd.utils import _is_primal
    from torch._functorch.aot_autograd import make_boxed_func  # type: ignore[attr-defined]
    from torch._functorch.partitioners import default_partition

    def partition(joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
        primals = [*filter(_is_primal, joint.graph.nodes)]
        static = kwargs.get("static_lifetime_input_indices") or ()
        prepare(joint.graph, [x for at, x in enumerate(primals) if at in static])
        return default_partition(joint, *args, **kwargs)

    def compiler(graph: GraphModule, fakes: Sequence[Any], is_backward: bool) -> Any:
        return make_boxed_func(compile(graph, fakes, is_backward))

    backend = aot_autograd(
        fw_compiler=partial(compiler, is_backward=False),
        bw_compiler=partial(compiler, is_backward=True),
        partition_fn=partition,
        decompositions=dict(decompositions),
        keep_inference_input_mutations=True,
    )
    return backend(gm, inputs)


def input_position(placeholder: Node) -> int | None:
    """Which input of Dynamo's graph this input of a forward graph is, if it is just one of them."""
    from torch._functorch._aot_autograd.descriptors import PlainAOTInput

    origin = placeholder.meta.get("desc")
    return origin.idx if isinstance(origin, PlainAOTInput) else None


def saved_outputs(forward: Graph) -> list[int]:
    """The positions of the results that only the backward pass sees."""
    from torch._functorch._aot_autograd.descriptors import SavedForBackwardsAOTOutput

    purposes = forward.output_node().meta.get("desc", ())
    return [at for at, x in enumerate(purposes) if isinstance(x, SavedForBackwardsAOTOutput)]


def written_inputs() -> list[bool]:
    """For each input of the forward graph that is being compiled, whether a call writes to it."""
    metadata: Any = TracingContext.get().fw_metadata
    return [x.mutates_data for x in metadata.input_info]


def returns_written_inputs() -> bool:
    """Whether the forward graph that is being compiled leaves a write to its caller."""
    metadata: Any = TracingContext.get().fw_metadata
    return bool(metadata.num_mutated_inp_runtime_indices)


def returns_views() -> bool:
    """Whether the forward graph that is being compiled does."""
    metadata: Any = TracingContext.get().fw_metadata
    return bool(metadata.num_outputs_aliased)


def compile_id() -> str:
    """Dynamo's number for the graph that is being compiled, as in `0/1`."""
    return str(CompileContext.current_compile_id())


def forget_kernels(operator: OpOverload) -> None:
    """Those that Python's dispatcher has looked up."""
    operator._dispatch_cache.clear()


def schema(operator: OpOverload) -> torch.FunctionSchema:
    return operator._schema


def fakes_of(tensors: Sequence[torch.Tensor], dynamic: Container[tuple[int, int]]) -> list[Any]:
    """Of one mode, with a symbol for each `dynamic` position and axis."""
    from torch._dynamo.source import LocalSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)

    def fake(position: int, tensor: torch.Tensor) -> Any:
        kinds = [
            DimDynamic.DYNAMIC if (position, axis) in dynamic else DimDynamic.STATIC
            for axis in range(tensor.ndim)
        ]
        if DimDynamic.DYNAMIC not in kinds:
            with mode:
                return torch.empty_strided(
                    tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
                )
        context: Any = StatelessSymbolicContext(dynamic_sizes=kinds)
        return mode.from_tensor(
            tensor, source=LocalSource(f"x{position}"), symbolic_context=context
        )

    return [*starmap(fake, enumerate(tensors))]


def new_symbols(hints: Mapping[str, int]) -> tuple[Any, dict[str, Any]]:
    """A fake mode, and in it a symbol for each size but 0 and 1."""
    dynamic = {(0, axis) for axis, hint in enumerate(hints.values()) if hint > 1}
    (fake,) = fakes_of([torch.empty([*hints.values()], device="meta")], dynamic)
    return fake.fake_mode, dict(zip(hints, fake.shape, strict=True))


@contextmanager
def as_a_trace() -> Iterator[None]:
    """Tells the model that it is being traced."""
    from torch._export.utils import _compiling_state_context

    with _compiling_state_context():
        yield


@contextmanager
def untraced() -> Iterator[None]:
    """For work on real tensors that may be asked for in the midst of anything, as by the GC."""
    keys = torch._C.DispatchKey
    key_set = torch._C.DispatchKeySet
    included = key_set(keys.BackendSelect).add(keys.ADInplaceOrView)
    excluded = key_set(keys.AutocastCPU).add(keys.AutocastCUDA)
    with (
        torch._C._ForceDispatchKeyGuard(included, excluded),  # those that a thread starts with
        _unrecorded(),
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


@contextmanager
def _unrecorded() -> Iterator[None]:
    """Hides the work from `torch.jit.trace` and from Dynamo."""
    recording = torch._C._get_tracing_state()
    state = _dynamo_state()
    analysis = state.get("current_tx")
    try:
        torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
        state["current_tx"] = None
        yield
    finally:
        torch._C._set_tracing_state(recording)  # type: ignore[attr-defined]
        state.pop("current_tx", None)
        state.update({"current_tx": analysis} if analysis else {})


def is_dynamo_reading() -> bool:
    """Whether Dynamo is analysing a frame in this thread, which it can be told to do again."""
    return _dynamo_state().get("current_tx") is not None


def _dynamo_state() -> dict[str, Any]:
    """This thread's. There is none before Dynamo is imported."""
    tls = getattr(sys.modules.get("torch._dynamo.symbolic_convert"), "tls", None)
    return {} if tls is None else vars(tls)


def is_fake(value: object) -> bool:
    return isinstance(value, FakeTensor)


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether Python handles its operators, as it does those of fake and functional tensors."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def may_have_tangents() -> bool:
    """Whether forward-mode differentiation is on."""
    return bool(forward_ad._current_level >= 0)


def wrapper_like(kind: type[torch.Tensor], like: torch.Tensor) -> torch.Tensor:
    """A tensor with no memory, whose operators go to `kind.__torch_dispatch__`."""
    with torch.inference_mode(torch.Tensor.is_inference(like)):
        wrapper = torch.Tensor._make_wrapper_subclass(
            kind, like.shape, dtype=like.dtype, device=like.device
        )
    torch._C._set_throw_on_mutable_data_ptr(wrapper)  # or DLPack would export a null pointer
    return wrapper


def swap_contents(a: torch.Tensor, b: torch.Tensor) -> None:
    """Each keeps its identity, class and attributes."""
    torch._C._swap_tensor_impl(a, b)


def is_held_outside_python(tensor: torch.Tensor) -> bool:
    """As by a scripted module, or by the graph of a backward pass that is still to come."""
    return bool(torch.Tensor._use_count(tensor) > 1)  # type: ignore[attr-defined]


def users_of(storage: torch.UntypedStorage) -> int:
    """How many tensors lie in it."""
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1


@contextmanager
def without_dnn_libraries() -> Iterator[None]:
    """oneDNN and cuDNN. The `flags` of `torch.backends` would reset their other settings too."""
    onednn = torch._C._get_mkldnn_enabled()
    cudnn = torch._C._get_cudnn_enabled()
    try:
        torch._C._set_mkldnn_enabled(False)
        torch._C._set_cudnn_enabled(False)
        yield
    finally:
        torch._C._set_mkldnn_enabled(onednn)
        torch._C._set_cudnn_enabled(cudnn)


def has_hooks(owner: torch.Tensor | torch.optim.Optimizer) -> bool:
    """On a tensor's gradient, or on an optimizer's step."""
    tables = *GRADIENT_HOOK_TABLES, "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"
    return any(getattr(owner, table, None) for table in tables)


def has_storage(tensor: torch.Tensor) -> bool:
    """A sparse tensor has none, and neither has one inside `vmap` or `grad`."""
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
    return torch._C._has_storage(tensor) and not is_wrapped(tensor)


def comparer_of(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Tells in one call whether as many others, all distinct, are like these. It keeps no tensor.

    It compares the class, the dispatch keys, the dtype, the device, the shape and the strides.
    """
    guards = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def pack_int4_for_cpu(codes: torch.Tensor) -> torch.Tensor:
    return torch._convert_weight_to_int4pack_for_cpu(codes, 1)


def mark_stepped(optimizer: torch.optim.Optimizer) -> None:
    """A scheduler warns if it steps before it has seen this."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def item_of(tensor: torch.Tensor) -> Any:
    """Of a real tensor, while a graph is traced."""
    with unset_fake_temporarily():
        return tensor.item()


def guards_of(environment: Any) -> list[Any]:
    """SymPy's truth values that tracing has relied on, beside the ranges of the symbols."""
    deferred = (x for group in environment.deferred_runtime_asserts.values() for x in group)
    return [environment.replace(x.expr) for x in (*environment.guards, *deferred)]


def hints_of(environment: Any) -> dict[Any, Any]:
    """The value that each symbol had in the traced call."""
    return dict(
        getattr(environment, "backed_var_to_val", None) or getattr(environment, "var_to_val", {})
    )


def expression_of(number: Any) -> Any:
    """The SymPy expression of a `SymInt`, `SymFloat` or `SymBool`."""
    return number.node.expr


def hint_of(number: Any) -> Any:
    """Its value in the traced call, or None if that depends on data. This adds no guard."""
    return number.node.hint


def shape_env_of(number: Any) -> Any:
    return number.node.shape_env


def fake_mode_of(fake: Any) -> FakeTensorMode:
    mode: FakeTensorMode = fake.fake_mode
    return mode


def guards_as_function(fakes: Sequence[torch.Tensor]) -> Callable[[Sequence[torch.Tensor]], bool]:
    """Tells whether other tensors meet the guards that tracing has put on these ones' symbols."""
    symbolic = [size for fake in fakes for size in fake.shape if not isinstance(size, int)]
    if not symbolic:
        return lambda tensors: True
    environment = shape_env_of(symbolic[0])
    code = environment.produce_guards_expression(fakes, ignore_static=True)
    return lambda tensors: not code or bool(environment.evaluate_guards_expression(code, tensors))


# Errors that PyTorch gives no type of their own.


def is_constraint_violation(message: str) -> bool:
    """Whether `torch.export` has found that a declared `Dim` does not fit the model or the call."""
    return "Constraints violated" in message


def is_guard_failure(message: str) -> bool:
    """Whether an exported program has refused its inputs."""
    return message.startswith("Guard failed")


def is_from_comparing_overlaps(error: RuntimeError) -> bool:
    """Tracing fails where it compares a 0-d input with a written one of specialised size."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_code.co_name == "compute_overlapping_inputs"


# Patches.


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    stock = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, stock)


@contextmanager
def unlimited_recompiles() -> Iterator[None]:
    """Dynamo counts each new backend as a recompilation, and soon stops compiling."""
    limits = dict.fromkeys(("recompile_limit", "accumulated_recompile_limit"), sys.maxsize)
    with torch._dynamo.config.patch(limits):
        yield


@contextmanager
def resizing_by(nearest: Callable[..., Any], linear: Callable[..., Any]) -> Iterator[None]:
    """Autograd decomposes these operators before a table of decompositions could have a say."""
    module = torch._decomp.decompositions
    with (
        _replaced(module, "_upsample_nearest", nearest),
        _replaced(module, "_upsample_linear", linear),
    ):
        yield


@contextmanager
def tracing_alone(fakes: Sequence[Any]) -> Iterator[None]:
    """Lets `to_aten` work outside Dynamo, on a graph that takes no more inputs than `fakes`."""
    from torch._functorch._aot_autograd import graph_compile

    with (
        tracing(TracingContext(detect_fake_mode(fakes))),
        without_effect_tokens(),
        _replaced(graph_compile, "tensorify_python_scalars", _tensorify_if_possible),
    ):
        yield


@contextmanager
def tracing_into_wrappers() -> Iterator[None]:
    """`torch.export` fails on an operator whose operand is a wrapper that the model has made."""
    from torch.fx.experimental import proxy_tensor

    stock = proxy_tensor.proxy_call

    def call(mode: Any, operator: Any, pre_dispatch: bool, args: Any, kwargs: Any) -> Any:
        leaves = pytree.tree_leaves((args, kwargs)) if pre_dispatch else ()
        kinds: list[Any] = [type(x) for x in leaves if is_traceable_wrapper_subclass(x)]
        if not kinds:
            return stock(mode, operator, pre_dispatch, args, kwargs)
        if operator.name() == "export::access_subclass_inner_tensor":  # in an exported program
            return getattr(*args)
        with mode, without_subclasses():
            if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                return result
            return kinds[0].__torch_dispatch__(operator, (*kinds,), args, kwargs)

    with _replaced(proxy_tensor, "proxy_call", call):
        yield


@contextmanager
def without_effect_tokens() -> Iterator[None]:
    """An operator with an effect would add an input and an output to the graph, for its token."""
    from torch._functorch import config

    with config.patch(unlift_effect_tokens=True):
        yield


def _tensorify_if_possible(*arguments: Any) -> None:
    """It looks for a node for each symbol, which only Dynamo's graphs are sure to have."""
    from torch.fx.passes._tensorify_python_scalars import tensorify_python_scalars

    with suppress(KeyError):
        tensorify_python_scalars(*arguments)


@contextmanager
def failing_quietly() -> Iterator[None]:
    """Fake tensors log a traceback for each error that they raise."""

    def is_kept(record: logging.LogRecord) -> bool:
        return not record.exc_info

    logger = logging.getLogger(FakeTensorMode.__module__)
    logger.addFilter(is_kept)
    try:
        yield
    finally:
        logger.removeFilter(is_kept)
