"""Conversions between 8-bit images (N x H x W x 3) and tensors (N x 3 x H x W, 0 to 1), and batch operations."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

ANTIALIAS_RATIO = 1.5
GAUSSIAN_RADIUS_SIGMAS = 2.5


def to_tensor(images: np.ndarray, device: torch.device | str = "cpu") -> Tensor:
    batch = torch.tensor(np.ascontiguousarray(images), device=device)
    return batch.reshape(-1, *batch.shape[-3:]).permute(0, 3, 1, 2).float() / 255


def to_images(batch: Tensor) -> np.ndarray:
    return (batch.detach().clamp(0, 1) * 255).round().to(torch.uint8).permute(0, 2, 3, 1).contiguous().cpu().numpy()


def quantize_batch(batch: Tensor) -> Tensor:
    """Round to 8 bits, with a straight-through gradient."""
    return batch + ((batch * 255).round() / 255 - batch).detach()


def crop_center(batch: Tensor) -> Tensor:
    """Return the central square, which is all that victims and metrics see."""
    height, width = batch.shape[-2:]
    size = min(height, width)
    top, left = (height - size) // 2, (width - size) // 2
    return batch[..., top : top + size, left : left + size]


def resize_batch(batch: Tensor, size: int) -> Tensor:
    if batch.shape[-2:] == (size, size):
        return batch
    return F.interpolate(batch, (size, size), mode="bilinear", antialias=batch.shape[-1] > ANTIALIAS_RATIO * size)


def blur_batch(batch: Tensor, sigma: float, radius: int | None = None, pad: bool = True) -> Tensor:
    """Separable Gaussian blur. With `pad`, the border is zero-padded; without, the output shrinks by 2 x `radius`."""
    radius = radius or max(1, round(GAUSSIAN_RADIUS_SIGMAS * sigma))
    kernel = torch.exp(-(torch.arange(-radius, radius + 1, device=batch.device) ** 2) / (2 * sigma**2))
    channel_count, padding = batch.shape[1], radius if pad else 0
    kernel = (kernel / kernel.sum()).to(batch.dtype).expand(channel_count, 1, 1, -1)
    rows_blurred = F.conv2d(batch, kernel, padding=(0, padding), groups=channel_count)
    return F.conv2d(rows_blurred, kernel.mT, padding=(padding, 0), groups=channel_count)


def broadcast_per_image(values: Tensor) -> Tensor:
    """Reshape N values to N x 1 x 1 x 1."""
    return values[:, None, None, None]


def normalize_l2(batch: Tensor) -> Tensor:
    """Scale each image to an L2 norm of one."""
    return batch / broadcast_per_image(batch.flatten(1).norm(dim=1).clamp(min=1e-20))
