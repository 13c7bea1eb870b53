"""Structural similarity, with an 11x11 Gaussian window of σ 1.5 at every position where it fits in the image."""

import torch
from torch import Tensor

from labrig.runtime.tensors import blur_batch

WINDOW_SIGMA = 1.5
WINDOW_RADIUS = 5
C1, C2 = 0.01**2, 0.03**2


def compute_ssim(frames: Tensor, references: Tensor) -> Tensor:
    x, y = torch.broadcast_tensors(frames.contiguous(), references.contiguous())  # Channels-last is slower here.
    # The two variances appear only as a sum, so four blurred images are enough.
    moments = blur_batch(torch.cat([x, y, x * x + y * y, x * y], dim=1), WINDOW_SIGMA, WINDOW_RADIUS, pad=False)
    mean_x, mean_y, mean_squares, mean_product = moments.chunk(4, dim=1)
    squared_means, product_of_means = mean_x**2 + mean_y**2, mean_x * mean_y
    numerator = (2 * product_of_means + C1) * (2 * (mean_product - product_of_means) + C2)
    denominator = (squared_means + C1) * (mean_squares - squared_means + C2)
    return (numerator / denominator).mean(dim=(1, 2, 3))
