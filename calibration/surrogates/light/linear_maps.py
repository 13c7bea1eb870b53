"""Constant linear maps of images, with explicit adjoints. On a CPU they are several times as fast as autograd's."""

import itertools
from collections.abc import Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor


class _LinearMap(Protocol):
    def multiply(self, values: Tensor, is_transposed: bool) -> Tensor: ...


class _Multiplication(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, linear_map: _LinearMap, is_transposed: bool) -> Tensor:
        context.linear_map, context.is_transposed = linear_map, is_transposed
        return linear_map.multiply(values, is_transposed)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Multiplication.apply(gradient, context.linear_map, not context.is_transposed), None, None


class SparseWarp:
    """`grid_sample` on a constant 1 x H x W x 2 grid, as a sparse matrix. It is fastest on channels-last images."""

    def __init__(self, grid: Tensor, source_shape: Sequence[int]) -> None:
        self._target_shape, (height, width) = grid.shape[1:3], source_shape
        x, y = ((grid.view(-1, 2) + 1) * grid.new_tensor([width, height]) / 2 - 0.5).T[..., None]
        corner_y, corner_x = torch.tensor(list(itertools.product((0, 1), repeat=2)), device=grid.device).T
        columns, rows = x.floor() + corner_x, y.floor() + corner_y
        is_inside = (columns >= 0) & (columns < width) & (rows >= 0) & (rows < height)
        weights = ((1 - (columns - x).abs()) * (1 - (rows - y).abs()))[is_inside]
        sources, targets = (rows.int() * width + columns.int())[is_inside], is_inside.nonzero()[:, 0].int()
        self._matrix = _compress_rows(targets, sources, weights, len(x))
        self._transposed_matrix = _compress_rows(sources, targets, weights, height * width)

    def __call__(self, images: Tensor) -> Tensor:
        pixels = images.permute(2, 3, 0, 1).flatten(2).flatten(0, 1)
        warped = _Multiplication.apply(pixels, self, False)
        return warped.view(*self._target_shape, *images.shape[:2]).permute(2, 3, 0, 1)

    def multiply(self, values: Tensor, is_transposed: bool) -> Tensor:
        columns, row_starts, weights = self._transposed_matrix if is_transposed else self._matrix
        pixels = values.detach().contiguous()
        return F.embedding_bag(columns, pixels, row_starts, mode="sum", per_sample_weights=weights.to(pixels.dtype))


class NeighbourSum:
    """Sums the images' shifts by `offsets` (y, x), each with its own H x W weights. The border is zero-padded."""

    def __init__(self, weights: Tensor, offsets: Sequence[tuple[int, int]]) -> None:
        self._weights, self._offsets = weights, offsets

    def __call__(self, images: Tensor) -> Tensor:
        return _Multiplication.apply(images, self, False)

    def multiply(self, values: Tensor, is_transposed: bool) -> Tensor:
        total = torch.zeros_like(values)
        for weight, (y, x) in zip(self._weights, self._offsets, strict=True):
            neighbours, pixels = _get_overlap(y, x), _get_overlap(-y, -x)
            source, target = (pixels, neighbours) if is_transposed else (neighbours, pixels)
            total[target].addcmul_(values[source], weight[pixels])
        return total


def _compress_rows(rows: Tensor, columns: Tensor, values: Tensor, row_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Convert a matrix's entries to CSR: the columns, the start of each row, and the values."""
    sorted_rows, order = rows.sort(stable=True)
    row_indices = torch.arange(row_count, dtype=rows.dtype, device=rows.device)
    return columns[order], torch.searchsorted(sorted_rows, row_indices, out_int32=True), values[order]


def _get_overlap(y: int, x: int) -> tuple[Any, ...]:
    """Return the index of the pixels that lie at the offset (y, x) from another pixel of the image."""
    return (..., *(slice(shift, None) if shift >= 0 else slice(shift) for shift in (y, x)))
