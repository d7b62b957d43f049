"""The passes, in the order that takes a graph from `ge` to tasks."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.passes import ModulePass

from transroad.dialects import task
from transroad.dialects.stages import TARGET, has_tasks
from transroad.support.target import TARGETS, CpuTarget, Target, named_target
from transroad.transforms.algorithms.block_experts import BlockExperts
from transroad.transforms.algorithms.call_vendor import CallVendor
from transroad.transforms.algorithms.expand_convolutions import ExpandConvolutions
from transroad.transforms.algorithms.expand_sorts import ExpandSorts
from transroad.transforms.algorithms.fold_padding import FoldPadding
from transroad.transforms.algorithms.narrow_precision import NarrowPrecision
from transroad.transforms.algorithms.split_attention import SplitAttention
from transroad.transforms.algorithms.split_sums import SplitSums
from transroad.transforms.algorithms.winograd import Winograd
from transroad.transforms.calls import InlineCalls
from transroad.transforms.fusion.fuse import Fuse
from transroad.transforms.layouts.align_operands import AlignOperands
from transroad.transforms.layouts.assign_layouts import AssignLayouts
from transroad.transforms.layouts.follow_updates import FollowUpdates
from transroad.transforms.layouts.fuse_transdata import FuseTransdata
from transroad.transforms.layouts.orient_matmuls import OrientMatmuls
from transroad.transforms.quantization.assign_encodings import AssignEncodings
from transroad.transforms.quantization.expand_encodings import ExpandEncodings
from transroad.transforms.running import run_passes
from transroad.transforms.scheduling.cpu import SelectCpuSchedules
from transroad.transforms.scheduling.gpu import SelectGpuSchedules
from transroad.transforms.simplification.canonicalize import Canonicalize
from transroad.transforms.simplification.decompose import Decompose
from transroad.transforms.simplification.recover import Recover
from transroad.transforms.tasks.assign_streams import AssignStreams
from transroad.transforms.tasks.expand_copies import ExpandCopies
from transroad.transforms.tasks.form_segments import FormSegments
from transroad.transforms.tasks.hoist_launches import HoistLaunches
from transroad.transforms.tasks.lower_to_tasks import LowerToTasks
from transroad.transforms.tasks.outline_regions import OutlineRegions
from transroad.transforms.tasks.plan_memory import PlanMemory
from transroad.transforms.tasks.resolve_aliases import ResolveAliases
from transroad.transforms.tasks.reuse_inputs import ReuseInputs
from transroad.transforms.tasks.tile_chains import TileChains
from transroad.transforms.training.expand_updates import ExpandUpdates
from transroad.transforms.training.overlap_exchanges import OverlapExchanges
from transroad.transforms.training.partition_data import PartitionData
from transroad.transforms.variables.derive_variables import DeriveVariables
from transroad.transforms.variables.expand_rows import ExpandRows
from transroad.transforms.variables.fence_writes import FenceWrites
from transroad.transforms.variables.fuse_variables import FuseVariables
from transroad.transforms.variables.merge_tied import MergeTiedVariables


def encoding_passes() -> list[ModulePass]:
    """Decide what each of a graph's variables is, whichever engine builds it."""
    return [MergeTiedVariables(), AssignEncodings()]


def session_passes() -> list[ModulePass]:
    """Follow those in a Session."""
    return [ExpandEncodings(), FenceWrites()]


def expansion_passes(winograd: Winograd | None = None, for_gpu: bool = False) -> list[ModulePass]:
    """Rewrite the ops that no kernel computes as they are."""
    return [
        ExpandRows(),
        ExpandSorts(),
        BlockExperts(),
        FoldPadding(),
        *filter(None, [winograd]),
        ExpandConvolutions(in_place=False, narrow_group=0) if for_gpu else ExpandConvolutions(),
    ]


def graph_passes(
    target: Target, derives: bool = True, narrows: bool = False, winograd: bool = False
) -> list[ModulePass]:
    """From `ge` to better `ge`."""
    winograd = winograd and not narrows and not target.has_tensor_cores
    swapped_rows = None if narrows else target.swapped_rows
    has_many = target.pieces > CpuTarget.FEWEST_PIECES
    return [
        *expansion_passes(
            Winograd(target.lanes, derives) if winograd else None, target.has_tensor_cores
        ),
        Canonicalize(),
        Recover(),
        SplitAttention(target.pieces, target.shortest_part),
        AssignLayouts(target.panel_width, target.lanes, target.has_bf16_dots, swapped_rows),
        FuseTransdata(),
        FuseVariables(),
        OrientMatmuls(),
        SplitSums(target.pieces, target.shortest_part, target.panel_width if has_many else None),
        FuseTransdata(),
        NarrowPrecision(target.has_bf16_dots, only_marked=not narrows),
        *([FollowUpdates(), AlignOperands(target.load_bytes)] if target.load_bytes else []),
        *([DeriveVariables()] if derives else []),
    ]


def lowering_passes(target: Target, streams: int | None = None) -> list[ModulePass]:
    """From `ge` to scheduled kernels, and a plan of tasks."""
    return [
        OutlineRegions(),
        Fuse(),
        InlineCalls(),
        LowerToTasks(),
        ResolveAliases(),
        ExpandCopies(),
        *(cache_passes(target) if isinstance(target, CpuTarget) else []),
        scheduler_for(target),
        OverlapExchanges(),
        AssignStreams(streams or target.streams),
        PlanMemory(),
        FormSegments(target.overlap),
    ]


def cache_passes(target: CpuTarget) -> list[ModulePass]:
    """Keep temporaries in a CPU's caches."""
    return [HoistLaunches(), TileChains(target.cores * target.cache_bytes), ReuseInputs()]


def remaining_passes(
    module: ModuleOp, target: Target, streams: int | None = None
) -> list[ModulePass]:
    """Those that take `module` to a plan of tasks. Tasks that it has already stay as they are."""
    if not has_tasks(module):
        return lowering_passes(target, streams)
    if any(isinstance(op, task.SegmentOp) for op in module.walk()):
        return [scheduler_for(target)]
    return [ExpandCopies(), scheduler_for(target), FormSegments(target.overlap)]


def scheduler_for(target: Target) -> SelectCpuSchedules | SelectGpuSchedules:
    if isinstance(target, CpuTarget):
        return SelectCpuSchedules.for_target(target)
    return SelectGpuSchedules.for_target(target)


@dataclass(frozen=True)
class AttachTarget(ModulePass):
    """Notes in the module which target it is compiled for, so that `-t` prints code for that."""

    name = "attach-target"
    target: str = "sm_90"
    """As `compile`'s."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        named_target(self.target, TARGETS)
        op.attributes[TARGET] = StringAttr(self.target)


@dataclass(frozen=True)
class Compile(ModulePass):
    """The whole pipeline, with the options that suit a target.

    It leaves out `expand-updates` and `fence-writes`, which a training step and a Session ask for,
    and `call-vendor`. It gives `narrow-precision` only the variables that are marked.
    It runs `fuse-transdata` again after `split-sums`.
    """

    name = "compile"
    target: str = "sm_90"
    """One of `sm_90`, `sm_80`, `avx2`, `avx512`, `avx512_bf16`, `amx`, `neon`, `neon_dotprod`."""
    winograd: bool = False
    """Whether to run the pass `winograd`, if the target is a CPU."""

    def passes(self) -> list[ModulePass]:
        target = named_target(self.target, TARGETS)
        return [
            AttachTarget(self.target),
            Decompose(),
            *encoding_passes(),
            ExpandEncodings(),
            PartitionData(),
            *graph_passes(target, winograd=self.winograd),
            *lowering_passes(target),
        ]

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        run_passes(op, self.passes())


PASSES = (
    AttachTarget,
    Decompose,
    ExpandUpdates,
    MergeTiedVariables,
    AssignEncodings,
    ExpandEncodings,
    FenceWrites,
    PartitionData,
    ExpandRows,
    ExpandSorts,
    BlockExperts,
    FoldPadding,
    Winograd,
    ExpandConvolutions,
    Canonicalize,
    Recover,
    SplitAttention,
    AssignLayouts,
    FuseTransdata,
    FuseVariables,
    OrientMatmuls,
    SplitSums,
    NarrowPrecision,
    FollowUpdates,
    AlignOperands,
    DeriveVariables,
    CallVendor,
    OutlineRegions,
    Fuse,
    InlineCalls,
    LowerToTasks,
    ResolveAliases,
    ExpandCopies,
    HoistLaunches,
    TileChains,
    ReuseInputs,
    SelectCpuSchedules,
    SelectGpuSchedules,
    OverlapExchanges,
    AssignStreams,
    PlanMemory,
    FormSegments,
    Compile,
)
