"""The ge ("graph engine") dialect: what a graph means.

A tensor's type has its logical shape, and its layout only as an encoding, so every op is right in
every layout. Values never change; refs do, and `ge.read` and `ge.assign` are in program order.
Which values get memory, and what runs when, is left undecided.
"""

from xdsl.ir import Dialect

from transroad.dialects.attributes import LayoutAttr, RefType, RoadAttr, SizesAttr
from transroad.dialects.ge import (
    calls,
    contractions,
    control,
    convolution,
    data,
    elementwise,
    movement,
    quantization,
    refs,
    sorting,
    state,
    training,
)
from transroad.dialects.ge.calls import *  # noqa: F403
from transroad.dialects.ge.composite import CompositeOp as CompositeOp
from transroad.dialects.ge.contractions import *  # noqa: F403
from transroad.dialects.ge.control import *  # noqa: F403
from transroad.dialects.ge.convolution import *  # noqa: F403
from transroad.dialects.ge.data import *  # noqa: F403
from transroad.dialects.ge.elementwise import *  # noqa: F403
from transroad.dialects.ge.movement import *  # noqa: F403
from transroad.dialects.ge.quantization import *  # noqa: F403
from transroad.dialects.ge.refs import *  # noqa: F403
from transroad.dialects.ge.sorting import *  # noqa: F403
from transroad.dialects.ge.state import *  # noqa: F403
from transroad.dialects.ge.training import *  # noqa: F403
from transroad.dialects.syntax import ops_of

GE = Dialect(
    "ge",
    ops_of(
        elementwise,
        movement,
        contractions,
        convolution,
        sorting,
        quantization,
        control,
        calls,
        refs,
        data,
        state,
        training,
    ),
    [data.ElementsAttr, quantization.EncodingAttr, LayoutAttr, RefType, RoadAttr, SizesAttr],
)
