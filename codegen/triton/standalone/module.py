"""The source of a whole module, and a launcher for each of its kernels."""

from collections.abc import Hashable, Mapping, Sequence

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp

from transroad.codegen.triton import prelude
from transroad.codegen.triton.emitter import Emitted, TritonKernel
from transroad.codegen.triton.standalone import support
from transroad.codegen.triton.standalone.functions import EntryWriter, definition, inner_function
from transroad.codegen.triton.standalone.tasks import LOCALS, ModuleNames
from transroad.codegen.triton.standalone.tensors import Spelling, described
from transroad.codegen.triton.variants import NARROW_LIMIT, Variant
from transroad.codegen.triton.writer import Namespace
from transroad.dialects import kernel, task
from transroad.dialects.attributes import spec_of
from transroad.dialects.fingerprint import fingerprint
from transroad.dialects.kernel.gpu_schedules import strided_operands
from transroad.dialects.stages import entry_points
from transroad.dialects.text import show
from transroad.support.index import Expr, is_at_least
from transroad.support.target import GpuTarget

_HEAD = '''\
"""Triton kernels for sm_{capability}, and functions that launch them.

A function takes its inputs and `variables`, a dict of tensors as they are declared, and gives a
tuple. Without a GPU, set TRITON_INTERPRET=1 before Triton is imported.
"""

import torch
'''


def standalone_source(module: ModuleOp, fillers: Mapping[str, ModuleOp], target: GpuTarget) -> str:
    """All are lowered to tasks. `fillers` refresh derived variables, and encode quantized ones."""
    writer, entries = _ModuleWriter(target), entry_points(module)
    public = {op.sym_name.data: writer.fresh(op.sym_name.data) for op in entries}
    names, filling = writer.declare(module, public), {}
    known: dict[str, str] = {}
    for variable, filler in fillers.items():
        if (text := show(filler)) not in known:
            known[text] = writer.fresh("fill")
            writer.declare(filler, {"main": known[text]})
        filling[variable] = known[text]
    functions = [
        inner_function(op, own)
        for own in writer.modules
        for op in own.module.ops
        if isinstance(op, func.FuncOp) and op.body.blocks and op not in entries
    ]
    functions += [EntryWriter(op, names, filling).source() for op in entries]
    kernels = "\n\n".join(writer.kernels)
    parts = [
        _HEAD.format(capability=target.capability) + prelude.module(kernels),
        *functions,
        *support.host_functions("\n".join([kernels, *functions])),
        support.interpreter_patches(prelude.module(kernels)),
    ]
    return "\n\n\n".join(part.strip("\n") for part in parts if part) + "\n"


class _ModuleWriter:
    def __init__(self, target: GpuTarget):
        self._target = target
        self._reserved = [*prelude.GLOBALS, *support.GLOBALS]
        self._namespace = Namespace([*self._reserved, *LOCALS])
        self._launchers: dict[Hashable, str] = {}
        self.kernels: list[str] = []
        """Each is followed by its launcher."""
        self.modules: list[ModuleNames] = []

    def fresh(self, hint: str) -> str:
        self._reserved.append(name := self._namespace.fresh(hint))
        return name

    def declare(self, module: ModuleOp, functions: Mapping[str, str]) -> ModuleNames:
        """Writes its kernels, and names those of its functions that have no name yet."""
        launches = [op for op in module.walk() if isinstance(op, task.LaunchOp)]
        firsts = {op.callee.root_reference.data: op for op in reversed(launches)}
        launchers = {x: self._kernel(op, firsts.get(x)) for x, op in kernel.kernels(module).items()}
        own = (op.sym_name.data for op in module.ops if isinstance(op, func.FuncOp))
        named = {name: functions.get(name) or self.fresh(name) for name in own}
        self.modules.append(names := ModuleNames(module, self._reserved, launchers, named))
        return names

    def _kernel(self, function: kernel.FuncOp, launch: task.LaunchOp | None) -> str:
        if (key := fingerprint(function)) not in self._launchers:
            triton_kernel = TritonKernel(function, self._target)
            is_fast = triton_kernel.variants.choose(function.size_hints).is_fast
            emitted = triton_kernel.emit(Variant(is_fast), self._namespace)
            self._launchers[key] = name = self.fresh(f"launch_{emitted.name}")
            lines = [
                *_comments(function, emitted, launch),
                *_launch(triton_kernel, emitted, is_fast),
            ]
            parameters = [x.name for x in emitted.parameters]
            self.kernels += [emitted.definition, definition(name, parameters, lines) + "\n"]
        return self._launchers[key]


def _comments(function: kernel.FuncOp, emitted: Emitted, launch: task.LaunchOp | None) -> list[str]:
    """What each pointer is in the kernel's first launch."""
    names = [x.name for x in emitted.parameters]
    if launch is None:
        return [f"# {name}: {x.type}" for name, x in zip(names, function.buffers, strict=False)]
    texts = [described(spec_of(x)) for x in launch.operands]
    texts += ["int32[1], which a check that fails sets to its number"] * (launch.status is not None)
    texts += map(str, launch.sizes.data if launch.sizes else ())
    return [f"# {name}: {text}" for name, text in zip(names, texts, strict=True)]


def _launch(triton_kernel: TritonKernel, emitted: Emitted, is_fast: bool) -> list[str]:
    spelling, lines = Spelling({name: name for name in triton_kernel.func.size_hints}), []
    if is_fast and (bounds := _greatest(triton_kernel)):
        message = "too large for 32-bit indices: print it again with larger typical sizes"
        test = " and ".join(f"{spelling.size(x)} <= {NARROW_LIMIT}" for x in bounds)
        lines.append(f"_require({test}, {message!r})")
    if is_fast and triton_kernel.has_descriptors:
        pointers = dict.fromkeys(emitted.parameters[at].name for at in _matrices(triton_kernel))
        lines.append(f"_prepare_descriptors({', '.join(pointers)})")
    # Integers have no sign in a kernel.
    arguments = [x.name + ".view(torch.int8)" * (x.type == "*i8") for x in emitted.parameters]
    arguments += [f"{name}={value}" for name, value in triton_kernel.options.items()]
    grid = spelling.sizes([triton_kernel.grid.programs])
    if most := triton_kernel.grid.persistent:
        grid = f"(min({spelling.size(triton_kernel.grid.programs)}, {most}),)"
    return [*lines, f"{emitted.name}[{grid}]({', '.join(arguments)})"]


def _matrices(triton_kernel: TritonKernel) -> list[int]:
    """The positions of the buffers that descriptors describe."""
    func = triton_kernel.func
    return [func.buffers.index(x.buffer) for x in strided_operands(func.accesses()) or ()]


def _greatest(triton_kernel: TritonKernel) -> Sequence[Expr]:
    """The symbolic bounds on its indices that no other exceeds."""
    bounds = sorted((x for x in triton_kernel.variants.magnitudes if isinstance(x, Expr)), key=str)
    return [x for x in bounds if not any(y != x and is_at_least(y, x) for y in bounds)]
