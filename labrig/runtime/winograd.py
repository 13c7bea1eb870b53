"""3x3 convolutions by Winograd's F(4x4, 3x3) (Lavin and Gray 2016), which needs a quarter of the multiplications.

Images are N x H x W x C here, and transformed tiles are 36 x (tile count) x C, so that every step is a matrix product.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from labrig.runtime.folding import LayerCall, count_multiplications_per_value, is_plain_convolution

OUTPUT_TILE_SIZE, INPUT_TILE_SIZE = 4, 6
# The transforms for the interpolation points 0, 1, -1, 1/2, -2 and infinity, which round less than ±2 do.
INPUT_TRANSFORM = torch.tensor(
    [
        [1, -1.5, -2, 1.5, 1, 0],
        [0, -1, 0.5, 2.5, 1, 0],
        [0, 1, -2.5, 0.5, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 0.5, -1, -0.5, 1, 0],
        [0, 1, -1.5, -2, 1.5, 1],
    ]
)
WEIGHT_TRANSFORM = torch.tensor(
    [
        [1, 0, 0],
        [1 / 3, 1 / 3, 1 / 3],
        [-1 / 3, 1 / 3, -1 / 3],
        [-16 / 15, -8 / 15, -4 / 15],
        [1 / 15, -2 / 15, 4 / 15],
        [0, 0, 1],
    ]
)
OUTPUT_TRANSFORM = torch.tensor(
    [[1, 1, 1, 1, 1, 0], [0, 1, -1, 0.5, -2, 0], [0, 1, 1, 0.25, 4, 0], [0, 1, -1, 0.125, -8, 1]]
)
BIAS_INDEX = INPUT_TILE_SIZE + 1  # The element for the point (1, 1), which every output includes with a weight of 1.
# Neighbouring input tiles overlap, but within each of these four parts they do not.
DISJOINT_PARTS = tuple(product([slice(OUTPUT_TILE_SIZE), slice(OUTPUT_TILE_SIZE, None)], repeat=2))

MAX_BLOCK_TILE_COUNT = 512
MIN_TILE_COUNT = 40  # With fewer, the time goes to reading the transformed weights, which are four times as large.
# With fewer, the transforms cost what the products save. A layer from 64 to 128 channels has 384.
MIN_MULTIPLICATIONS_PER_VALUE = 360


class WinogradConvolution(nn.Module):
    """Shares the parameters of `convolution`. A weight that needs no gradient is transformed only once."""

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.weight, self.bias, self.padding = convolution.weight, convolution.bias, convolution.padding
        self._transformed_version = -1

    def forward(self, inputs: Tensor) -> Tensor:
        is_supported = inputs.is_cpu and inputs.dtype == torch.float32
        if not is_supported or inputs[:, 0].numel() < MIN_TILE_COUNT * OUTPUT_TILE_SIZE**2:
            return F.conv2d(inputs, self.weight, self.bias, padding=self.padding)
        return _WinogradFunction.apply(inputs, self._get_transformed_weight(), self.bias, self.padding)

    def _get_transformed_weight(self) -> Tensor:
        if self.weight.requires_grad:
            return _transform_weight(self.weight)
        if self._transformed_version != self.weight._version:  # In-place changes, such as loading, increment it.
            with torch.inference_mode(False):
                self._transformed_weight = _transform_weight(self.weight)
            self._transformed_version = self.weight._version
        return self._transformed_weight


def use_winograd(network: nn.Module, _: Sequence[LayerCall] = ()) -> None:
    """Replace each convolution that gains from it, in place. The network must run in float32 on a CPU."""
    for name, module in list(network.named_modules()):
        if is_plain_convolution(module) and gains_from_winograd(module):
            network.set_submodule(name, WinogradConvolution(module))


def gains_from_winograd(convolution: nn.Conv2d) -> bool:
    is_supported = convolution.kernel_size == (3, 3) and convolution.stride == (1, 1)
    return is_supported and count_multiplications_per_value(convolution) >= MIN_MULTIPLICATIONS_PER_VALUE


class _WinogradFunction(torch.autograd.Function):
    """The backward pass transposes each step of the forward pass, so both use the same transformed weights."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, padding: tuple[int, int]) -> Tensor:
        top, left = padding
        height, width = inputs.shape[2] + 2 * top - 2, inputs.shape[3] + 2 * left - 2
        extra_rows, extra_columns = -height % OUTPUT_TILE_SIZE, -width % OUTPUT_TILE_SIZE
        padded = F.pad(inputs.permute(0, 2, 3, 1), (0, 0, left, left + extra_columns, top, top + extra_rows))
        output_shape = len(inputs), weight.shape[2], height + extra_rows, width + extra_columns
        output = torch.empty(output_shape, dtype=inputs.dtype, memory_format=torch.channels_last)
        saved_blocks = []
        for input_tiles, output_tiles in _iterate_blocks(padded, output.permute(0, 2, 3, 1)):
            block = _transform_tiles(INPUT_TRANSFORM, input_tiles)
            products = torch.bmm(block, weight)
            if bias is not None:
                products[BIAS_INDEX] += bias
            output_tiles.copy_(_transform_tiles(OUTPUT_TRANSFORM, products).view(output_tiles.shape))
            if context.needs_input_grad[1]:
                saved_blocks.append(block)
        context.save_for_backward(weight, *saved_blocks)
        context.padded_shape = padded.shape
        context.input_region = slice(top, top + inputs.shape[2]), slice(left, left + inputs.shape[3])
        # Autograd forbids in-place changes to a view that a custom function returns.
        return output[..., :height, :width].clone() if extra_rows or extra_columns else output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None, None]:
        weight, *saved_blocks = context.saved_tensors
        extra_rows, extra_columns = (-size % OUTPUT_TILE_SIZE for size in gradient.shape[2:])
        gradient = gradient.permute(0, 2, 3, 1)
        if extra_rows or extra_columns:
            gradient = F.pad(gradient, (0, 0, 0, extra_columns, 0, extra_rows))
        padded_gradient = gradient.new_zeros(context.padded_shape)
        weight_gradient = torch.zeros_like(weight) if saved_blocks else None
        for index, (input_tiles, output_tiles) in enumerate(_iterate_blocks(padded_gradient, gradient)):
            products = _transform_tiles(OUTPUT_TRANSFORM.T, output_tiles)
            if weight_gradient is not None:
                weight_gradient.baddbmm_(saved_blocks[index].mT, products)
            tiles = _transform_tiles(INPUT_TRANSFORM.T, torch.bmm(products, weight.mT)).view(input_tiles.shape)
            for part in DISJOINT_PARTS:
                input_tiles[part].add_(tiles[part])
        bias_gradient = gradient.sum(dim=(0, 1, 2)) if context.needs_input_grad[2] else None
        return padded_gradient[:, *context.input_region].permute(0, 3, 1, 2), weight_gradient, bias_gradient, None


def _iterate_blocks(padded_inputs: Tensor, outputs: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield matching views of input and output tiles, as size x size x images x rows x columns x channels."""
    input_tiles, output_tiles = (
        images.unfold(1, size, OUTPUT_TILE_SIZE).unfold(2, size, OUTPUT_TILE_SIZE).permute(4, 5, 0, 1, 2, 3)
        for images, size in ((padded_inputs, INPUT_TILE_SIZE), (outputs, OUTPUT_TILE_SIZE))
    )
    image_count, row_count, column_count = input_tiles.shape[2:5]
    image_step = max(1, MAX_BLOCK_TILE_COUNT // (row_count * column_count))
    row_step = math.ceil(row_count / math.ceil(row_count * column_count / MAX_BLOCK_TILE_COUNT))
    for image, row in product(range(0, image_count, image_step), range(0, row_count, row_step)):
        block = slice(image, image + image_step), slice(row, row + row_step)
        yield input_tiles[:, :, *block], output_tiles[:, :, *block]


def _transform_weight(weight: Tensor) -> Tensor:
    return _transform_tiles(WEIGHT_TRANSFORM, weight.permute(2, 3, 1, 0))


def _transform_tiles(matrix: Tensor, tiles: Tensor) -> Tensor:
    """Return `matrix` @ tile @ `matrix`.T for each tile, as (tile elements) x (tile count) x channels."""
    output_size, input_size = matrix.shape
    rows = (matrix @ tiles.reshape(input_size, -1)).view(output_size, input_size, -1)
    return torch.bmm(matrix.expand(output_size, -1, -1), rows).view(output_size**2, -1, tiles.shape[-1])
