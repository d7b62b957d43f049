"""Simulates a Session's kernels on more cores than there are: items, barriers and imbalance.

The graph is built for so many, and each launch is cut for them. Its items share the time that it
takes here on one thread, and each goes to the first free thread. Memory's limit and a barrier's
cost are left out, so the share of the threads that is busy is an upper bound.
"""

import argparse
import heapq
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from xdsl.dialects.builtin import ModuleOp

import transroad
from benchmarks import contenders, training
from benchmarks.__main__ import ALL
from benchmarks.workloads import WORKLOADS
from transroad.codegen.native.emitter import algorithms
from transroad.codegen.native.jit import host_target
from transroad.dialects import ge, kernel, task
from transroad.engine.native import NativeEngine
from transroad.support.index import by_axis, evaluate

THREADS = 16, 64
CALLS = 3


class ManyCores(NativeEngine):
    def __init__(self, cores: int):
        super().__init__(replace(host_target(), cores=cores))


def stages(module: ModuleOp) -> Iterator[list[task.LaunchOp]]:
    """The launches between two barriers."""
    for segment in (op for op in module.walk() if isinstance(op, task.SegmentOp)):
        stage: list[task.LaunchOp] = []
        for op in segment.body.ops:
            if isinstance(op, task.LaunchOp):
                stage.append(op)
            elif isinstance(op, task.BarrierOp):
                yield stage
                stage = []
        yield stage


def items_of(op: task.LaunchOp, module: ModuleOp, threads: int) -> int:
    callee = kernel.kernels(module)[name_of(op)]
    given = [evaluate(size, ge.size_hints(module)) for size in (op.sizes.data if op.sizes else ())]
    extents = {axis: evaluate(n, by_axis(given, "s")) for axis, n in callee.domain.items()}
    algorithm = next(x for x in algorithms(callee, host_target()) if x.schedule.takes(extents))
    return algorithm.partition(extents, threads).items


def name_of(op: task.LaunchOp) -> str:
    return op.callee.root_reference.data


def finish_time(items: Sequence[float], threads: int) -> float:
    clocks = [0.0] * threads
    for seconds in items:
        heapq.heapreplace(clocks, clocks[0] + seconds)
    return max(clocks)


def seconds_on_one_thread(run: contenders.Run) -> dict[str, float]:
    """Of each kernel's launches, at the mean."""
    torch.set_num_threads(1)
    run()
    with transroad.profile() as profile:
        for _ in range(CALLS):
            run()
    totals, counts = Counter[str](), Counter(row.name for row in profile.rows)
    for row in profile.rows:
        totals[row.name] += row.duration
    return {name: total / counts[name] for name, total in totals.items()}


@torch.no_grad()
def simulate(name: str) -> None:
    model, inputs = ALL[name].load("cpu", random_weights=True)
    in_session = (training if ALL[name].trains else contenders).in_session
    for threads in THREADS:
        run = in_session(model, inputs, "cpu", engine=ManyCores, engine_options={"cores": threads})
        seconds, (module, *_) = seconds_on_one_thread(run), run.func.explain().modules
        all_stages = list(stages(module))
        work, idle, total = 0.0, Counter[str](), 0
        for stage in all_stages:
            counts = [(name_of(op), items_of(op, module, threads)) for op in stage]
            items = [seconds[own] / count for own, count in counts for _ in range(count)]
            longest, count = max(counts, key=lambda pair: seconds[pair[0]] / max(pair[1], 1))
            idle[f"{longest} ({count})"] += finish_time(items, threads) * threads - sum(items)
            work, total = work + sum(items), total + len(items)
        worst = ", ".join(own for own, _ in idle.most_common(3))
        busy, between = (
            work / (work + idle.total()),
            (work + idle.total()) / threads / len(all_stages),
        )
        facts = f"{threads:>8}{total:>8}{len(all_stages):>10}{between * 1e6:>12.1f}{busy:>7.0%}"
        print(f"{name:<16}{facts}  {worst}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(ALL))
    names = parser.parse_args().workloads or list(WORKLOADS)
    if unknown := [name for name in names if name not in ALL]:
        parser.error(f"no workload {unknown[0]!r}")
    print(f"{'':<16} threads   items  barriers  us between   busy  idle longest in (items)")
    for name in names:
        simulate(name)


if __name__ == "__main__":
    main()
