"""Finds correspondences without structured light, by correlating each camera pixel with each projector cell."""

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from labrig.calibration.decoding import Correspondence
from labrig.runtime.tensors import blur_batch, resize_batch, to_tensor

MAX_PATTERN_COUNT = 64
GRID_SIZE = 128  # Cells along each side of the pattern.
HIGH_PASS_SIGMA = 1 / 40  # Of the height. Lower frequencies carry indirect light, and little about position.
PIXEL_BATCH_SIZE = 1024
MAX_OUTLIER_CELLS = 1.5
MIN_MATCHED_FRACTION = 0.5  # Of the lit pixels.


def match_patterns(
    patterns: np.ndarray, frames: np.ndarray, lit_mask: np.ndarray, device: torch.device
) -> Correspondence | None:
    """Return None if the patterns are too few or too smooth to give a match."""
    cell_signatures = _compute_signatures(resize_batch(to_tensor(patterns[:MAX_PATTERN_COUNT], device), GRID_SIZE))
    pixel_signatures = _compute_signatures(to_tensor(frames[:MAX_PATTERN_COUNT], device))
    peaks = torch.cat([_find_peaks(batch @ cell_signatures.T) for batch in pixel_signatures.split(PIXEL_BATCH_SIZE)])
    positions = peaks.view(*lit_mask.shape, 2).cpu().numpy()
    filtered = np.dstack([cv2.medianBlur(np.ascontiguousarray(positions[..., axis]), 5) for axis in (0, 1)])
    # A false match is at a random position, so it differs from the median of its neighbours.
    is_matched = lit_mask & (np.abs(positions - filtered).max(axis=2) < MAX_OUTLIER_CELLS)
    if is_matched.sum() <= MIN_MATCHED_FRACTION * lit_mask.sum():
        return None
    return Correspondence((filtered + 0.5) / GRID_SIZE, is_matched.astype(np.float32))


def _compute_signatures(images: Tensor) -> Tensor:
    """Return, for each pixel, a unit vector of its high-pass values in every image and channel."""
    centered = images - images.mean(dim=0)
    high_pass = centered - blur_batch(centered, HIGH_PASS_SIGMA * images.shape[2])
    return F.normalize(high_pass.flatten(2).flatten(0, 1).T, dim=1)


def _find_peaks(correlations: Tensor) -> Tensor:
    """Return each row's best cell as x and y, refined by parabolic interpolation."""
    best_index = correlations.argmax(dim=1, keepdim=True)
    coordinates = []
    for cell, stride in ((best_index % GRID_SIZE, 1), (best_index // GRID_SIZE, GRID_SIZE)):
        before, peak, after = (correlations.gather(1, (best_index + i * stride) % GRID_SIZE**2) for i in (-1, 0, 1))
        coordinates.append(cell + (after - before) / (2 * (2 * peak - before - after)).clamp(min=1e-6))
    return torch.cat(coordinates, dim=1)
