"""`interpolate` and `grid_sample`, as PyTorch's kernels compute them.

Its decompositions differ from those where a scale factor leaves a size as it is or doubles it, and
they give NaN where the kernels do not.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from transroad.frontends.torch.internals import suggest_memory_format
from transroad.frontends.torch.nodes import aten

Scales = Sequence[float | None]

_ZERO_PADDING = 0


def resize_nearest(x: Tensor, sizes: Sequence[int], scales: Scales, exact: bool = False) -> Tensor:
    picks = []
    for axis, (old, new, scale) in enumerate(zip(x.shape[2:], sizes, scales, strict=True)):
        if _is_fraction(scale) and not exact and new in (old, 2 * old) and _is_vectorized(x, sizes):
            scale = None
        is_double = x.dtype is torch.float64 and not _is_vectorized(x, sizes)
        places = torch.arange(new, device=x.device).to(x.dtype if is_double else torch.float32)
        places = places + 0.5 if exact else places
        index = (places * _step(old, new, scale)).float().long().clamp(max=old - 1)
        picks.append(_along(index, axis, x))
    return _like(_picked(_widened(x), picks), x)


def _is_vectorized(x: Tensor, sizes: Sequence[int]) -> bool:
    """Which of its two kernels PyTorch takes. This one has shortcuts, and no float64."""
    is_channels_last = suggest_memory_format(x) != torch.contiguous_format and x.shape[1] > 3
    return is_channels_last or (len(sizes) == 2 and bool(sum(sizes) <= 128))


def resize_linear(x: Tensor, sizes: Sequence[int], align_corners: bool, scales: Scales) -> Tensor:
    wide = _widened(x)
    neighbours = [
        _neighbours(wide, axis, new, align_corners, scale)
        for axis, (new, scale) in enumerate(zip(sizes, scales, strict=True))
    ]

    def blend(picks: list[Tensor]) -> Tensor:
        if len(picks) == len(sizes):
            return _picked(wide, picks)
        low, high, share = neighbours[len(picks)]
        return blend([*picks, low]) * (1 - share) + blend([*picks, high]) * share

    return _like(blend([]) if x.is_floating_point() else blend([]).round(), x)


def _neighbours(
    x: Tensor, axis: int, new: int, align_corners: bool, scale: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    """For each result along one axis: the elements on its two sides, and the second one's share."""
    old = x.shape[2 + axis]
    places = _along(torch.arange(new, device=x.device).to(x.dtype), axis, x)
    if statically_known_true(new == old) or (_is_fraction(scale) and new == old):
        return places.long(), places.long(), torch.zeros_like(places)
    if align_corners:
        places = places * ((old - 1) / (new - 1) if new > 1 else 0)
    else:
        places = ((places + 0.5) * _step(old, new, scale) - 0.5).clamp(min=0)
    low = places.long().clamp(max=old - 1)
    return low, (low + 1).clamp(max=old - 1), (places - low).clamp(0, 1)


def sample_grid(
    decompose: Callable[..., Tensor], x: Tensor, grid: Tensor, mode: int, padding: int, *rest: bool
) -> Tensor:
    """Outside the image, `decompose` reads the first pixel with a weight of 0. That may be NaN."""
    wide, grid = _widened(x), _widened(grid)
    if padding != _ZERO_PADDING:
        return decompose(wide, grid, mode, padding, *rest).to(x.dtype)
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape[2:])
    is_first = (rows[:, None] + columns == 0).expand(x.shape[0], 1, -1, -1)
    others = decompose(wide.masked_fill(is_first, 0), grid, mode, padding, *rest)
    share = decompose(is_first.to(wide.dtype), grid, mode, padding, *rest)
    return torch.where(share == 0, others, others + share * wide[..., :1, :1]).to(x.dtype)


def _is_fraction(scale: float | None) -> bool:
    """Callers ask this before they compare sizes, since a comparison adds a guard."""
    return scale is not None and scale != int(scale)


def _step(old: int, new: int, scale: float | None) -> float:
    return 1 / scale if scale is not None and scale > 0 else old / new


def _along(vector: Tensor, axis: int, x: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (x.ndim - 3 - axis))


def _picked(x: Tensor, picks: Sequence[Tensor]) -> Tensor:
    result: Tensor = aten._unsafe_index(x, [None, None, *picks])
    return result


def _widened(x: Tensor) -> Tensor:
    """So that a gradient is summed in float32 too."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _like(result: Tensor, x: Tensor) -> Tensor:
    return result.to(x.dtype).contiguous(memory_format=suggest_memory_format(x))
