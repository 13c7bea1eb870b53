"""Differentiable lookup tables. Each segment is a line, so the backward pass is one multiplication by its slope."""

import torch
import torch.nn.functional as F
from torch import Tensor

LEVEL_COUNT = 256
_BELOW_ONE = 1 - 1e-6  # Puts the value 1 in the last segment, where it has a gradient.


def interpolate_table(table: Tensor, values: Tensor, knot_exponent: int = 1) -> Tensor:
    """Interpolate a table whose knots are linspace(0, 1) ** `knot_exponent`. It is constant beyond its ends.

    A table with 3 rows has one for each channel in dimension 1 of `values`.
    """
    size = table.shape[-1]
    knots = torch.linspace(0, 1, size, device=table.device) ** knot_exponent
    slopes = F.pad(table.diff() / knots.diff(), [1, 1])
    intercepts = torch.cat([table[..., :1], table - slopes[..., 1:] * knots], dim=-1)
    position = values.detach()
    if knot_exponent != 1:
        position = position.abs().pow_(1 / knot_exponent).copysign_(position)
    index = (position * (_BELOW_ONE * (size - 1))).add_(1).clamp_(0, size).nan_to_num_().int()
    if table.ndim == 2:
        rows = torch.arange(3, device=index.device, dtype=index.dtype).view(3, *[1] * (values.ndim - 2))
        index += (size + 1) * rows
    return torch.addcmul(gather_entries(intercepts, index), gather_entries(slopes, index), values)


def gather_entries(table: Tensor, index: Tensor) -> Tensor:
    """Like `table[index]`, whose gradient is summed by threads in a non-deterministic order."""
    return table.flatten().index_select(0, index.flatten()).view(index.shape)
