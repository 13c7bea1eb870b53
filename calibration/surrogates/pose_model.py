"""A fitted surrogate together with the grey frames of its pose."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from labrig.calibration.surrogates.warping import WarpingSurrogate
from labrig.core.images import GREY_LEVEL
from labrig.metrics.delta_e import compute_delta_e
from labrig.runtime.tensors import blur_batch, crop_center, to_tensor

BIAS_SIGMA_PX = 1.5
PROJECTOR_MAP_DOWNSCALE = 8


class PoseModel:
    """A differentiable callable from patterns to predicted frames, both N x 3 x H x W from 0 to 1.

    A prediction is a captured grey frame plus the change that the surrogate predicts, so the surrogate's bias cancels.
    Its ΔE is taken against a second grey frame, so it includes the camera's noise as a capture's ΔE does.
    """

    def __init__(self, surrogate: nn.Module, grey_images: np.ndarray, pattern_size: int, device: torch.device) -> None:
        self.surrogate = surrogate
        self.grey_image = grey_images[0]
        self.pattern_size = pattern_size
        self.device = device
        self.grey_frame, self.reference_frame = to_tensor(grey_images[[0, -1]], device).split(1)
        self.noise_floor = float(self.compute_delta_e(self.grey_frame))
        self._predicted_grey = surrogate(self.create_grey_patterns(1))
        self._smooth_bias = blur_batch(self.grey_frame - self._predicted_grey, BIAS_SIGMA_PX)

    def __call__(self, patterns: Tensor) -> Tensor:
        return (self.grey_frame + self.predict_change(patterns)).clamp(0, 1)

    def create_grey_patterns(self, count: int) -> Tensor:
        return torch.full((count, 3, self.pattern_size, self.pattern_size), GREY_LEVEL / 255, device=self.device)

    def predict_change(self, patterns: Tensor) -> Tensor:
        return self.surrogate(patterns) - self._predicted_grey

    def predict_without_noise(self, patterns: Tensor) -> Tensor:
        """Return the surrogate's own output, as the papers use it, minus its low-frequency error at grey."""
        return (self.surrogate(patterns) + self._smooth_bias).clamp(0, 1)

    def compute_delta_e(self, frames: Tensor, stride: int = 1, subset_index: int = 0) -> Tensor:
        """Return the ΔE from `reference_frame`, on one of the stride² interleaved subsets of the pixels."""
        pixels = np.s_[..., subset_index // stride % stride :: stride, subset_index % stride :: stride]
        return compute_delta_e(crop_center(frames)[pixels], crop_center(self.reference_frame)[pixels])

    @torch.enable_grad()
    def map_to_projector(self, camera_map: Tensor) -> Tensor:
        """Return, as 1 x 1 x size x size, the mean of an H x W map over the pixels that each projector pixel lights."""
        coarse_size, size = self.pattern_size // PROJECTOR_MAP_DOWNSCALE, (self.pattern_size, self.pattern_size)
        coarse = torch.zeros(1, 2, coarse_size, coarse_size, device=self.device, requires_grad=True)
        weights = torch.stack([camera_map, torch.ones_like(camera_map)])[None]
        if isinstance(self.surrogate, WarpingSurrogate):
            warped = self.surrogate.warp_patterns(coarse)
            weights = weights * self.surrogate.confidence
        else:  # The surrogate's Jacobian at grey takes the role of the warp.
            patterns = self.create_grey_patterns(2) + F.interpolate(coarse, size, mode="bilinear").transpose(0, 1)
            warped = self.surrogate(patterns).mean(dim=1)[None]
        (sums,) = torch.autograd.grad(warped, coarse, weights)
        return F.interpolate(sums[:, :1] / sums[:, 1:].clamp(min=1e-2), size, mode="bilinear").clamp(min=0)
