"""A transposed convolution for training on an x86 CPU, where oneDNN computes the weight gradient slowly."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class MatrixGradientUpsampling(nn.ConvTranspose2d):
    """Computes its weight gradient as one matrix product. It supports neither groups nor dilation."""

    def forward(self, inputs: Tensor, output_size: list[int] | None = None) -> Tensor:
        if not self.weight.requires_grad:
            return super().forward(inputs, output_size)
        return _UpsamplingFunction.apply(inputs, self.weight, self.bias, self.stride, self.padding, self.output_padding)


class _UpsamplingFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor, *geometry: Any) -> Tensor:
        context.save_for_backward(inputs, weight)
        context.stride, context.padding, _ = geometry
        return F.conv_transpose2d(inputs, weight, bias, *geometry)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None, None]:
        inputs, weight = context.saved_tensors
        patches, (top, left) = gradient.permute(0, 2, 3, 1), context.padding
        if top or left:
            patches = F.pad(patches, (0, 0, left, left, top, top))
        for axis, kernel_size, stride in zip((1, 2), weight.shape[2:], context.stride, strict=True):
            patches = patches.unfold(axis, kernel_size, stride)
        weight_gradient = torch.tensordot(inputs.transpose(0, 1), patches.movedim(3, -1), dims=3).movedim(-1, 1)
        input_gradient = F.conv2d(gradient, weight, None, context.stride, context.padding)
        return input_gradient, weight_gradient, gradient.sum(dim=(0, 2, 3)), None, None, None
