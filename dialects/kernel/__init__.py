"""The kernel dialect: what one fused kernel computes.

A kernel has an iteration domain and a flat, scalar body in `arith` and `math`. A value depends on
the axes that its loads mention, and a reduction, contraction or attention removes some of them
again. Layouts and views are gone: what is left of them is offsets, and a packed operand's `panels`.
A schedule, which a pass adds, gives the algorithm and its tiles.

| Kind        | Axes                                                              |
|-------------|-------------------------------------------------------------------|
| pointwise   | `d0, d1, ...`                                                     |
| reduction   | `d0, ...` are kept and `r0, ...` are reduced                      |
| contraction | `d0, ...` batch, `m` rows, `n` columns, `k` summed                |
| attention   | `d0, ...` batch, `m` queries, `n` value, `k` features, `j` keys   |

An `attention_gradient` has the axes of attention. `m` and `n` are its result's, so `m` may count
the keys and `j` the queries. That of a query or a key also sums over `v`, the features of a value.

At each point of the domain, all loads happen before any store.
"""

from xdsl.ir import Dialect

from transroad.dialects.kernel import body, function
from transroad.dialects.kernel.body import *  # noqa: F403
from transroad.dialects.kernel.cpu_schedules import CpuSchedule as CpuSchedule
from transroad.dialects.kernel.function import *  # noqa: F403
from transroad.dialects.kernel.gpu_schedules import GpuSchedule as GpuSchedule
from transroad.dialects.kernel.schedule import KernelKind as KernelKind
from transroad.dialects.kernel.schedule import Schedule as Schedule
from transroad.dialects.syntax import ops_of

KERNEL = Dialect(
    "kernel", ops_of(function, body), [body.BufferType, function.KindAttr, function.SchedulesAttr]
)
