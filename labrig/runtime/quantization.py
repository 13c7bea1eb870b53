"""Frozen layers in int8, forward and backward, on oneDNN's x86 kernels. Tensors between layers stay float32.

Each tensor's scale comes from its own range, so nothing is calibrated. Sums are integers, so they are reproducible.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from labrig.core.errors import InputError
from labrig.runtime.folding import FullSizeConvolution, LayerCall, count_multiplications_per_value, is_plain_convolution
from labrig.runtime.winograd import gains_from_winograd

MAX_WEIGHT_LEVEL = 127
INPUT_LEVEL_RANGE = 254  # One level is spare, because the zero point is rounded too.
ROUNDING_OFFSET = 1.5 * 2**23  # Adding it to a float32 leaves the nearest integer in the low bits.
MIN_SCALE = 1e-30
WEIGHT_CHUNK_SIZE = 2**20

# Below these limits, converting the tensors costs more than int8 saves.
MIN_MULTIPLICATION_COUNT = 10_000_000
MIN_MULTIPLICATIONS_PER_VALUE = 33
MIN_LINEAR_WEIGHT_COUNT = 4_000_000
MIN_INPUT_CHANNEL_COUNT = 16  # Rounding an image's own channels would erase a faint perturbation.
# Without VNNI, int8 is only twice as fast as float32, and Winograd is faster from these sizes on.
WINOGRAD_CHANNEL_COUNT, WINOGRAD_IMAGE_SIZE = 256, 28


def use_int8(network: nn.Module, calls: Sequence[LayerCall]) -> None:
    """Replace each layer that gains from it, in place."""
    for call in calls:
        layer = network.get_submodule(call.name)
        if isinstance(layer, FullSizeConvolution) and layer.linear.weight.numel() >= MIN_LINEAR_WEIGHT_COUNT:
            network.set_submodule(f"{call.name}.linear", Int8Linear(layer.linear))
        elif (
            type(layer) is nn.Linear and len(call.input_shape) == 2 and layer.weight.numel() >= MIN_LINEAR_WEIGHT_COUNT
        ):
            network.set_submodule(call.name, Int8Linear(layer))
        elif is_plain_convolution(layer) and _gains_from_int8(layer, call.output_shape):
            network.set_submodule(call.name, Int8Convolution(layer))


def _gains_from_int8(convolution: nn.Conv2d, output_shape: torch.Size) -> bool:
    if not _has_vnni() and _prefers_winograd(convolution, output_shape):
        return False
    return (
        min(convolution.kernel_size) >= max(convolution.stride)
        and convolution.weight.numel() * math.prod(output_shape[2:]) >= MIN_MULTIPLICATION_COUNT
        and count_multiplications_per_value(convolution) >= MIN_MULTIPLICATIONS_PER_VALUE
    )


def _prefers_winograd(convolution: nn.Conv2d, output_shape: torch.Size) -> bool:
    is_large = convolution.in_channels >= WINOGRAD_CHANNEL_COUNT and min(output_shape[2:]) >= WINOGRAD_IMAGE_SIZE
    return is_large and gains_from_winograd(convolution)


def _has_vnni() -> bool:
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx_vnni") or capabilities.get("avx512_vnni"))


class Int8Kernel:
    """One convolution with packed int8 weights."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None, stride: Sequence[int] = (1, 1)) -> None:
        chunks = weight.split(max(1, WEIGHT_CHUNK_SIZE // weight[0].numel()))
        levels, self._scales, self._weight_sums = map(torch.cat, zip(*map(_quantize_weight, chunks), strict=True))
        self._bias = torch.zeros_like(self._scales) if bias is None else bias
        self._zero_points = torch.zeros_like(self._scales, dtype=torch.long)
        self._geometry = stride, (0, 0), (1, 1), 1  # Then the padding, the dilation and the group count.
        self._weight = torch.ops.onednn.qconv_prepack(levels, self._scales, 1.0, 0, *self._geometry)

    def convolve(self, inputs: Tensor, padding: Sequence[int] = ()) -> Tensor:
        """`padding` is in the order of `F.pad`."""
        pixels = inputs.permute(0, 2, 3, 1)
        low, high = map(float, torch.aminmax(pixels))
        scale = max((max(high, 0) - min(low, 0)) / INPUT_LEVEL_RANGE, MIN_SCALE)
        zero_point = round(-low / scale) if -math.inf < low < 0 else 0
        shifted = torch.add(torch.tensor(ROUNDING_OFFSET + zero_point), pixels, alpha=1 / scale)
        levels = shifted.view(torch.int32).to(torch.uint8)
        if any(padding):
            levels = F.pad(levels, (0, 0, *padding), value=zero_point)
        # oneDNN's own zero points are up to twice as slow as a correction to the bias.
        bias = torch.sub(self._bias, self._weight_sums, alpha=scale * zero_point)
        operands = levels.permute(0, 3, 1, 2), scale, 0, self._weight, self._scales, self._zero_points, bias
        return torch.ops.onednn.qconv_pointwise.default(
            *operands, *self._geometry, 1.0, 0, torch.float32, "none", [], ""
        )


class Int8Convolution(nn.Module):
    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.weight, self.bias, self._stride = convolution.weight, convolution.bias, convolution.stride
        self._padding = [int(size) for size in convolution.padding]

    def forward(self, inputs: Tensor) -> Tensor:
        return _Int8Function.apply(inputs, self)

    def compute_output(self, inputs: Tensor) -> Tensor:
        if inputs.shape[1] < MIN_INPUT_CHANNEL_COUNT:
            return F.conv2d(inputs, self.weight, self.bias, self._stride, self._padding)
        rows, columns = self._padding
        return self._forward_kernel.convolve(inputs, (columns, columns, rows, rows))

    def compute_input_gradient(self, gradient: Tensor, input_shape: torch.Size) -> Tensor:
        """A convolution with flipped weights for each phase of the stride, whose outputs are then interleaved."""
        padding: list[int] = []
        crops: list[slice] = []
        axes = self.weight.shape[2:], self._stride, self._padding, input_shape[2:], gradient.shape[2:]
        for kernel_size, stride, margin, input_size, output_size in zip(*axes, strict=True):
            before = math.ceil(kernel_size / stride) - 1 - margin // stride
            padding = [before, (input_size - 1 + margin) // stride - (output_size - 1), *padding]
            crops.append(slice(margin % stride, margin % stride + input_size))
        phases = self._backward_kernel.convolve(gradient, padding)
        if self._stride == (1, 1):
            return phases
        phases = phases.permute(0, 2, 3, 1).unflatten(3, (*self._stride, -1))
        return phases.transpose(2, 3).flatten(3, 4).flatten(1, 2)[:, *crops].permute(0, 3, 1, 2)

    @cached_property
    def _forward_kernel(self) -> Int8Kernel:
        return Int8Kernel(self.weight, self.bias, self._stride)

    @cached_property
    def _backward_kernel(self) -> Int8Kernel:
        (height, width), (row_stride, column_stride) = self.weight.shape[2:], self._stride
        weight = F.pad(self.weight, (0, -width % column_stride, 0, -height % row_stride))
        taps = weight.unflatten(3, (-1, column_stride)).unflatten(2, (-1, row_stride)).flip(2, 4)
        return Int8Kernel(taps.permute(3, 5, 1, 0, 2, 4).flatten(0, 2))


class Int8Linear(nn.Module):
    """A large linear layer is limited by memory bandwidth. oneDNN's 1x1 convolution is its fastest kernel for one."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.linear = linear

    def forward(self, inputs: Tensor) -> Tensor:
        return _Int8Function.apply(inputs, self)

    def compute_output(self, inputs: Tensor) -> Tensor:
        return self._forward_kernel.convolve(inputs[..., None, None]).flatten(1).clone()

    def compute_input_gradient(self, gradient: Tensor, input_shape: torch.Size) -> Tensor:
        return self._backward_kernel.convolve(gradient[..., None, None]).flatten(1)

    @cached_property
    def _forward_kernel(self) -> Int8Kernel:
        return Int8Kernel(self.linear.weight[..., None, None], self.linear.bias)

    @cached_property
    def _backward_kernel(self) -> Int8Kernel:
        return Int8Kernel(self.linear.weight.T[..., None, None])


class _Int8Function(torch.autograd.Function):
    """The rounding has a straight-through gradient, so the forward pass saves no tensor."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, layer: Int8Convolution | Int8Linear) -> Tensor:
        context.layer, context.input_shape = layer, inputs.shape
        return layer.compute_output(inputs)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled():
            raise InputError('precision: int8 layers have no second derivative. Set precision = "float32" in the plan.')
        return context.layer.compute_input_gradient(gradient, context.input_shape), None


def _quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the int8 weights, and each output channel's scale and sum of rounded weights.

    Without VNNI, the products of two adjacent input channels are summed in int16, so each pair must also fit in int8.
    """
    pair_sums = weight[:, :-1:2] + weight[:, 1::2]
    peaks = torch.maximum(weight.abs().amax(dim=(1, 2, 3)), pair_sums.abs_().amax(dim=(1, 2, 3)))
    scales = (peaks / MAX_WEIGHT_LEVEL).clamp(min=MIN_SCALE)
    levels = (weight / scales[:, None, None, None]).round_()
    return levels.to(torch.int8).contiguous(), scales, levels.sum(dim=(1, 2, 3)) * scales
