"""Makes a step data-parallel: gradients are summed over the ranks, many in one exchange."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.support.index import evaluate
from transroad.transforms.analysis.effects import blocks
from transroad.transforms.driver import builder_before, replace_value


@dataclass(frozen=True)
class PartitionData(ModulePass):
    """Replaces each run of `ge.replicated` by all-reduces of buckets."""

    name = "partition-data"
    bucket_bytes: int = 25 << 20
    """Larger buckets need fewer exchanges, and more memory."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        size_hints = ge.size_hints(op)
        for block in blocks(op):
            for kind, run in groupby(list(block.ops), key=_kind):
                means = [x for x in run if isinstance(x, ge.ReplicatedOp)] if kind else []
                for bucket in list(self._buckets(means, size_hints)):
                    _exchange(bucket)

    def _buckets(
        self, means: Sequence[ge.ReplicatedOp], size_hints: dict[str, int]
    ) -> Iterator[list[ge.ReplicatedOp]]:
        bucket: list[ge.ReplicatedOp] = []
        total = 0
        for mean in means:
            size = evaluate(spec_of(mean.result).nbytes, size_hints)
            if bucket and (total + size > self.bucket_bytes or mean.source.owner in bucket):
                yield bucket
                bucket, total = [], 0
            bucket.append(mean)
            total += size
        yield from [bucket] if bucket else []


def _kind(op: Operation) -> object:
    """Equal for the ops that can share a bucket."""
    return isinstance(op, ge.ReplicatedOp) and (spec_of(op.result).dtype, dict(op.properties))


def _exchange(bucket: Sequence[ge.ReplicatedOp]) -> None:
    first, build = bucket[0], builder_before(bucket[0])
    parts = [build.wrap(mean.source).transdata(None).ssa for mean in bucket]
    types = [part.type for part in parts]
    sums = build.insert(ge.AllReduceOp.of(parts, types, group=first.group, declared=first.declared))
    averages = [build.wrap(total) / first.ranks.value.data for total in sums.results]
    for mean, average in zip(bucket, averages, strict=True):
        replace_value(mean.result, average)
        Rewriter.erase_op(mean)
