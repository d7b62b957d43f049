"""Runs chains of layers depth first, on strips of rows that stay in the cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import prod

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr, SymbolRefAttr, UnitAttr
from xdsl.ir import Block, Operation
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from transroad.dialects import ge, kernel, task
from transroad.dialects.attributes import RefType, SizesAttr, spec_of, tensor_type
from transroad.dialects.fingerprint import fingerprint
from transroad.dialects.syntax import SymbolNames
from transroad.support.index import evaluate
from transroad.support.layout import TensorSpec
from transroad.transforms.analysis.effects import users
from transroad.transforms.tasks.blocks import flat_blocks
from transroad.transforms.tasks.strips import Rows

MOST_STRIPS = 256
MOST_REPEATED = 0.06
"""The share of a chain's work that may be done twice, where the strips' windows overlap."""


@dataclass(frozen=True)
class StripPlan:
    """For each launch of a chain: how many rows a strip has, and where each starts."""

    rows: Rows
    count: int
    starts: Sequence[int]

    @property
    def length(self) -> int:
        assert self.rows.stride
        return self.count * self.rows.stride

    @property
    def offsets(self) -> list[int]:
        return [start * self.length // self.count for start in self.starts]

    @property
    def nbytes(self) -> int:
        return self.length * spec_of(self.rows.result).dtype.itemsize


@dataclass(frozen=True)
class TileChains(ModulePass):
    """Takes launches that pass large temporaries from one to the next through one strip at a time.

    Each temporary then has room for just a strip. Rows that two strips need are computed for both.
    Sizes must be known, and weights small, since each strip reads them again.
    """

    name = "tile-chains"
    cache_bytes: int = 2 << 20
    """The level-2 caches of all cores together. A strip may take half."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        kernels, writer = kernel.kernels(op), _StripWriter(op)
        for block in flat_blocks(op, self.name):
            for chain in list(self._chains(block, kernels)):
                for plans in self._planned(chain):
                    writer.replace(plans)
        launches = (x for x in op.walk() if isinstance(x, task.LaunchOp | kernel.CallOp))
        for name in writer.replaced - {x.callee.root_reference.data for x in launches}:
            Rewriter.erase_op(kernels[name])

    def _chains(self, block: Block, kernels: dict[str, kernel.FuncOp]) -> Iterator[list[Rows]]:
        chains: dict[Operation, list[Rows]] = {}
        for op in (x for x in block.ops if isinstance(x, task.LaunchOp)):
            if rows := Rows.of(op, kernels[op.callee.root_reference.data]):
                writers = (x for read in op.reads for x in users(read) if x in chains)
                last = next((x for x in writers if self._is_link(chains[x][-1], rows)), None)
                chains[op] = [*(chains.pop(last) if last else ()), rows]
        yield from chains.values()

    def _is_link(self, producer: Rows, consumer: Rows) -> bool:
        result, launches = producer.result, {producer.launch, consumer.launch}
        is_own = task.is_fresh(result) and {*users(result)} == launches
        is_passed = result in consumer.launch.reads and result is not consumer.result
        return (
            is_own and is_passed and _nbytes(producer) > self.cache_bytes and bool(producer.stride)
        )

    def _planned(self, chain: Sequence[Rows]) -> Iterator[list[StripPlan]]:
        """A chain that has no good plan is cut at its smallest temporary."""
        if len(chain) < 2:
            return
        if _may_wait_for_the_last(chain) and (plans := self._plan(chain)):
            yield plans
            return
        cut = 1 + min(range(len(chain) - 1), key=lambda at: _nbytes(chain[at]))
        yield from self._planned(chain[:cut])
        yield from self._planned(chain[cut:])

    def _plan(self, chain: Sequence[Rows]) -> list[StripPlan] | None:
        """The one with the fewest strips that fit."""
        if sum(x.shared_bytes() for x in chain) > self.cache_bytes // 8:
            return None
        fewest = max(map(_nbytes, chain[:-1])) * 2 // self.cache_bytes
        counts = (n for n in range(fewest, min(3 * fewest, MOST_STRIPS)) if not chain[-1].count % n)
        work = [prod(x.extents.values()) for x in chain]
        for plans in (_strips(chain, count) for count in counts):
            fits = all(x.nbytes <= self.cache_bytes // 2 for x in plans[:-1])
            shares = (x.count * len(x.starts) / x.rows.count for x in plans)
            done = sum(a * b for a, b in zip(work, shares, strict=True))
            if fits and done <= (1 + MOST_REPEATED) * sum(work):
                return plans
        return None


def _nbytes(rows: Rows) -> int:
    return evaluate(spec_of(rows.result).nbytes, {})


def _may_wait_for_the_last(chain: Sequence[Rows]) -> bool:
    """Whether all can run in the last one's place, and find their inputs as they were."""
    links = {x.result for x in chain[:-1]}
    inputs = {ge.storage_of(read) for x in chain for read in x.launch.reads if read not in links}
    op: Operation | None = chain[0].launch
    while op is not None and op is not chain[-1].launch.next_op:
        if isinstance(op, task.TaskOp):
            is_launch = isinstance(op, task.LaunchOp)
            if not is_launch or not inputs.isdisjoint(map(ge.storage_of, op.writes)):
                return False
        op = op.next_op
    return True


def _strips(chain: Sequence[Rows], strips: int) -> list[StripPlan]:
    """From the last launch back. A launch's strips are equally long, so they share a kernel."""
    count = chain[-1].count // strips
    plans = [StripPlan(chain[-1], count, range(0, chain[-1].count, count))]
    for consumer, producer in pairwise(reversed(chain)):
        needs = [consumer.needs(producer, start, count) for start in plans[-1].starts]
        count = max(high - low + 1 for low, high in needs)
        plans.append(
            StripPlan(producer, count, [min(x.low, producer.count - count) for x in needs])
        )
    return plans[::-1]


class _StripWriter:
    def __init__(self, module: ModuleOp):
        self._names, self._known = SymbolNames(module), dict[object, str]()
        self.replaced: set[str] = set()
        """The kernels that may no longer be launched."""

    def replace(self, plans: Sequence[StripPlan]) -> None:
        lengths = {x.rows.result: x.length for x in plans[:-1]}
        bases = [[0] * len(plans[0].starts), *(x.offsets for x in plans[:-1])]
        sizes = [[*zip(x.starts, own, strict=True)] for x, own in zip(plans, bases, strict=True)]
        callees = [
            self._declare(x.rows, x.rows.strip(x.count, lengths, own[0]))
            for x, own in zip(plans, sizes, strict=True)
        ]
        for strip in zip(*sizes, strict=True):
            for plan, callee, own in zip(plans, callees, strip, strict=True):
                launch = plan.rows.launch.clone()
                launch.callee, launch.sizes = callee, SizesAttr(own)
                launch.partial = UnitAttr() if plan is plans[-1] else None
                Rewriter.insert_op(launch, InsertPoint.before(plans[-1].rows.launch))
        for plan in plans:
            Rewriter.erase_op(plan.rows.launch)
        for temporary, length in lengths.items():
            type = RefType(tensor_type(TensorSpec(spec_of(temporary).dtype, (length,))))
            Rewriter.replace_value_with_new_type(temporary, type)

    def _declare(self, rows: Rows, function: kernel.FuncOp) -> SymbolRefAttr:
        self.replaced.add(name := rows.callee.sym_name.data)
        if (key := fingerprint(function)) not in self._known:
            self._known[key] = self._names.claim(f"{name}_strip")
            function.sym_name = StringAttr(self._known[key])
            Rewriter.insert_op(function, InsertPoint.after(rows.callee))
        return SymbolRefAttr(self._known[key])
