"""Makes a step data-parallel: gradients are summed over the ranks, many in one exchange."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import inf

from xdsl import builder as xdsl_builder
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.dialects.ge.builder import Builder
from transroad.support.index import evaluate
from transroad.transforms.analysis.effects import blocks, users
from transroad.transforms.driver import builder_before, replace_value

Times = Mapping[Operation, int]


@dataclass(frozen=True)
class PartitionData(ModulePass):
    """Replaces `ge.replicated` by all-reduces of buckets, which fill in program order.

    A bucket is exchanged where its last value is ready, and a sum is divided at its first use.
    """

    name = "partition-data"
    bucket_bytes: int = 25 << 20
    """Larger buckets need fewer exchanges, and more memory."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        size_hints = ge.size_hints(op)
        for block in blocks(op):
            times = {x: time for time, top in enumerate(block.ops) for x in top.walk()}
            alike: dict[object, list[ge.ReplicatedOp]] = defaultdict(list)
            for mean in (x for x in block.ops if isinstance(x, ge.ReplicatedOp)):
                alike[_kind(mean)].append(mean)
            buckets = [
                x for means in alike.values() for x in self._buckets(means, size_hints, times)
            ]
            for bucket in sorted(buckets, key=lambda bucket: times[bucket[-1]]):
                _exchange(bucket, times)

    def _buckets(
        self, means: Sequence[ge.ReplicatedOp], size_hints: dict[str, int], times: Times
    ) -> Iterator[list[ge.ReplicatedOp]]:
        bucket: list[ge.ReplicatedOp] = []
        total, needed = 0, inf
        for mean in means:
            size = evaluate(spec_of(mean.result).nbytes, size_hints)
            if bucket and (total + size > self.bucket_bytes or needed <= times[mean]):
                yield bucket
                bucket, total, needed = [], 0, inf
            bucket.append(mean)
            total += size
            needed = min([needed, *map(times.__getitem__, users(mean.result))])
        yield from [bucket] if bucket else []


def _kind(op: ge.ReplicatedOp) -> object:
    """Equal for the ops that can share a bucket."""
    return spec_of(op.result).dtype, op.group, op.ranks, op.declared


def _exchange(bucket: Sequence[ge.ReplicatedOp], times: Times) -> None:
    last, build = bucket[-1], builder_before(bucket[-1])
    parts = [build.wrap(mean.source).transdata(None).ssa for mean in bucket]
    types = [part.type for part in parts]
    sums = build.insert(ge.AllReduceOp.of(parts, types, group=last.group, declared=last.declared))
    for mean, total in zip(bucket, sums.results, strict=True):
        if user := min(users(mean.result), key=times.__getitem__, default=None):
            assert mean.parent is not None
            point = InsertPoint.before(mean.parent.find_ancestor_op_in_block(user) or user)
            average = Builder.like(mean, xdsl_builder.Builder(point)).wrap(total)
            replace_value(mean.result, average / mean.ranks.value.data)
    for mean in bucket:
        Rewriter.erase_op(mean)
