"""Finds where the camera sees each point of a grid on the pattern. A point lights the same surface in every view."""

import cv2
import numpy as np

from labrig.calibration.decoding import Correspondence
from labrig.core.images import Image

GRID_SIZE = 24
MIN_CONFIDENCE = 0.3
MIN_PIXEL_COUNT = 5
MAX_RESIDUAL_CELLS = 0.08  # A larger residual from a plane means that the cell spans a depth edge.
MAX_CENTROID_OFFSET_CELLS = 0.15  # A larger offset means that part of the cell is hidden.
MAX_RADIUS_DIFFERENCE = 0.1  # Between two views of a point, so that vignetting cancels.
MIN_BRIGHTNESS_POINT_COUNT = 10

# GRID_SIZE² x 3, with NaN for an unseen point: x and y from the frame's centre, in units of half its shorter side, and
# the point's level under grey.
type Tracks = np.ndarray


def locate_tracks(correspondence: Correspondence, grey_image: Image) -> Tracks:
    """Fit an affine map from pixels to pattern positions in each grid cell, and invert it at the cell's centre."""
    height, width = grey_image.shape[:2]
    rows, columns = np.nonzero(correspondence.confidence > MIN_CONFIDENCE)
    position = correspondence.position[rows, columns].astype(float) * GRID_SIZE
    cell = position.astype(int).clip(0, GRID_SIZE - 1)
    cell_index = cell[:, 1] * GRID_SIZE + cell[:, 0]
    pixel_count = np.bincount(cell_index, minlength=GRID_SIZE**2)

    def compute_cell_means(values: np.ndarray) -> np.ndarray:
        return np.bincount(cell_index, values, GRID_SIZE**2) / pixel_count.clip(1)

    samples = np.stack([columns + 0.5 - width / 2, rows + 0.5 - height / 2, *(position - cell - 0.5).T])
    means = np.stack([compute_cell_means(values) for values in samples], axis=1)
    centred = samples - means[cell_index].T
    covariance = np.array([[compute_cell_means(a * b) for a in centred] for b in centred]).transpose(2, 0, 1)
    gradient = covariance[:, 2:, :2] @ np.linalg.pinv(covariance[:, :2, :2])
    residual_variance = np.trace(covariance[:, 2:, 2:] - gradient @ covariance[:, :2, 2:], axis1=1, axis2=2)
    pixels = means[:, :2] - (np.linalg.pinv(gradient) @ means[:, 2:, None])[..., 0]
    is_seen = (
        (pixel_count >= MIN_PIXEL_COUNT)
        & (residual_variance < MAX_RESIDUAL_CELLS**2)
        & (np.linalg.norm(means[:, 2:], axis=1) < MAX_CENTROID_OFFSET_CELLS)
        & (np.linalg.det(gradient) > 0)
    )
    levels = compute_cell_means(cv2.cvtColor(grey_image, cv2.COLOR_RGB2GRAY)[rows, columns])
    tracks = np.column_stack([pixels / (min(height, width) / 2), levels])
    return np.where(is_seen[:, None], tracks, np.nan).astype(np.float32)


def measure_brightness_change(tracks: Tracks, reference: Tracks) -> float | None:
    """Return the median relative change of the same surface points between two views, or None if too few compare."""
    radii = (np.linalg.norm(view[:, :2], axis=1) for view in (tracks, reference))
    is_comparable = np.abs(np.subtract(*radii)) < MAX_RADIUS_DIFFERENCE
    if is_comparable.sum() < MIN_BRIGHTNESS_POINT_COUNT:
        return None
    return float(np.median((tracks[is_comparable, 2] + 1) / (reference[is_comparable, 2] + 1))) - 1
