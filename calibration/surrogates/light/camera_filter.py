"""The camera's spatial processing, as one filter of a frame's difference from the mean calibration frame.

Luma and chroma each have an isotropic kernel, which covers sharpening, denoising and chroma subsampling. A gain that
follows the surrounding brightness covers local tone mapping. What all frames share stays in the pixel weights.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from labrig.calibration.surrogates.light.least_squares import solve_ridge
from labrig.runtime.tensors import blur_batch

LUMA_WEIGHTS = (0.299, 0.587, 0.114)
KERNEL_RADIUS = 2
LUMA_RINGS, CHROMA_RINGS = (1,), (1, 2, 4, 5, 8)  # The squared distances at which a kernel has a weight of its own.
SURROUND_GRID_HEIGHT, SURROUND_SIGMA_CELLS = 60, 2.0
LOG_OFFSET = 0.1
FIT_FRAME_STRIDE, FIT_PIXEL_COUNT = 3, 8000
FIT_RIDGE = 1e-4
OUTLIER_MEDIANS = 3


def compute_log_surround(frames: Tensor) -> Tensor:
    """Return the logarithm of the luma around each cell of a coarse grid, as N x 1 x h x w."""
    cell_size = max(1, frames.shape[2] // SURROUND_GRID_HEIGHT)
    log_luma = (compute_luma(F.avg_pool2d(frames, cell_size)).clamp(min=0) + LOG_OFFSET).log()
    coverage = blur_batch(torch.ones_like(log_luma[:1]), SURROUND_SIGMA_CELLS)
    return blur_batch(log_luma, SURROUND_SIGMA_CELLS) / coverage


def compute_luma(frames: Tensor) -> Tensor:
    (red, green, blue), (red_weight, green_weight, blue_weight) = frames.split(1, dim=1), LUMA_WEIGHTS
    return (red_weight * red).add_(green, alpha=green_weight).add_(blue, alpha=blue_weight)


class CameraFilter(nn.Module):
    """With all buffers at zero, it is the identity."""

    mean_frame: Tensor
    mean_surround: Tensor
    kernels: Tensor  # For luma and for chroma, without the identity.
    surround_weight: Tensor

    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        self.register_buffer("mean_frame", torch.zeros(1, 3, height, width))
        self.register_buffer("mean_surround", torch.zeros_like(compute_log_surround(self.mean_frame)))
        self.register_buffer("kernels", torch.zeros(2, 2 * KERNEL_RADIUS + 1, 2 * KERNEL_RADIUS + 1))
        self.register_buffer("surround_weight", torch.zeros(()))

    def forward(self, frames: Tensor) -> Tensor:
        detail = _filter_luma_and_chroma(frames - self.mean_frame, self.kernels)
        return torch.addcmul(frames + detail, frames, self._compute_surround(frames, self.surround_weight))

    def fit_buffers(self, predicted: Tensor, captured: Tensor) -> None:
        """Regress the error of `predicted` on its own neighbourhoods, since noise in `captured` would be a bias."""
        self.mean_frame[:] = captured.mean(dim=0)
        self.mean_surround[:] = compute_log_surround(captured).mean(dim=0)
        predicted, captured = predicted[::FIT_FRAME_STRIDE], captured[::FIT_FRAME_STRIDE]
        stride = max(1, round((predicted[0, 0].numel() / FIT_PIXEL_COUNT) ** 0.5))
        basis, change = _make_kernel_basis().to(predicted.device), predicted - self.mean_frame
        details = [_filter_luma_and_chroma(change, kernels, stride) for kernels in basis]
        surround = self._compute_surround(predicted, 1.0)
        change, surround, predicted, captured = (
            images[..., ::stride, ::stride] for images in (change, surround, predicted, captured)
        )
        # These terms absorb errors of saturation and contrast in `predicted`, which the pixel weights will correct.
        nuisance_terms = change - compute_luma(change), compute_luma(change).expand_as(change)
        terms = torch.stack([*details, predicted * surround, *nuisance_terms]).flatten(1)
        error = (captured - predicted).flatten()
        residual = error - solve_ridge(terms, error, FIT_RIDGE) @ terms
        weight = (1 + (residual / (OUTLIER_MEDIANS * residual.abs().median() + 1e-6)).square()).rsqrt()
        coefficients = solve_ridge(terms * weight, error * weight, FIT_RIDGE)
        self.kernels[:] = torch.tensordot(coefficients[: len(basis)], basis, dims=1)
        self.surround_weight.copy_(coefficients[len(basis)])

    def _compute_surround(self, frames: Tensor, weight: Tensor | float) -> Tensor:
        change = weight * (compute_log_surround(frames) - self.mean_surround)
        return F.interpolate(change, frames.shape[2:], mode="bilinear")


def _filter_luma_and_chroma(images: Tensor, kernels: Tensor, stride: int = 1) -> Tensor:
    """Chroma is RGB minus luma, so RGB gets the chroma kernel, and luma gets the difference of the two."""
    luma_kernel, chroma_kernel = kernels
    weights = torch.stack([*[chroma_kernel] * 3, luma_kernel - chroma_kernel])[:, None]
    channels = torch.cat([images, compute_luma(images)], dim=1)
    rgb, luma = F.conv2d(channels, weights, stride=stride, padding=KERNEL_RADIUS, groups=4).split(3, dim=1)
    return rgb + luma


def _make_kernel_basis() -> Tensor:
    """Return a pair of kernels for each ring of luma or chroma. One is the ring's mean minus the centre."""
    offsets = torch.arange(-KERNEL_RADIUS, KERNEL_RADIUS + 1)
    squared_distance = offsets[:, None] ** 2 + offsets**2
    rings = [(component, ring) for component, rings in enumerate((LUMA_RINGS, CHROMA_RINGS)) for ring in rings]
    basis = torch.zeros(len(rings), 2, *squared_distance.shape)
    for kernels, (component, ring) in zip(basis, rings, strict=True):
        kernels[component, squared_distance == ring] = 1 / (squared_distance == ring).sum()
        kernels[component, KERNEL_RADIUS, KERNEL_RADIUS] = -1
    return basis
