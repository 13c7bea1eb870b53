"""Decides whether two frames show the same thing, to within the bench's measured noise."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import cv2
import numpy as np

from labrig.core.images import Image

FINE_BLOCK_PX, COARSE_BLOCK_PX = 4, 16
BAND_COUNT = 12
REGION_GRID = (4, 3)
CONSISTENT_ROUND_COUNT = 3
MAX_VIBRATION_PX = 0.2  # Differences that such a shift explains are ignored.
EDGE_KERNEL, MIN_EDGE_LEVELS = np.ones((3, 3), np.uint8), (8, 8, 8, 0)
ROW_SMOOTHING_FRACTION = 1 / 80  # Of the frame's height. Finer horizontal stripes are content, not flicker.


class FrameDifference(NamedTuple):
    """In grey levels. All but `band` are measured after removing the gain of each row, which flicker changes."""

    band: float  # The largest mean of a horizontal band.
    region: float  # The largest mean of a REGION_GRID cell over all channels, in which JPEG's block errors cancel.
    coarse: float  # The largest mean of a COARSE_BLOCK_PX block, which detects faint, smooth changes.
    fine: float  # The largest mean of a FINE_BLOCK_PX block, which detects small objects.
    rms: float  # Detects fine-grained changes, whose block means are zero.


# A tolerance is `scale * noise + offset`. The noise of a maximum varies more than that of a mean.
TOLERANCE_SCALES = FrameDifference(band=2.5, region=2.0, coarse=1.7, fine=1.7, rms=1.2)
TOLERANCE_OFFSETS = FrameDifference(band=0.5, region=0.25, coarse=0.4, fine=1.0, rms=0.15)


def measure_difference(first: Image, second: Image) -> FrameDifference:
    height, width = first.shape[:2]
    first_rows, second_rows = (cv2.reduce(image, 1, cv2.REDUCE_AVG, dtype=cv2.CV_32F) for image in (first, second))
    bands = cv2.resize(first_rows - second_rows, (1, BAND_COUNT), interpolation=cv2.INTER_AREA)
    row_gain = cv2.GaussianBlur((first_rows + 1) / (second_rows + 1), (1, 0), 0, sigmaY=ROW_SMOOTHING_FRACTION * height)
    residual = first.astype(np.float32) - second.astype(np.float32) * cv2.repeat(row_gain, 1, width)
    edge_levels = cv2.subtract(cv2.morphologyEx(second, cv2.MORPH_GRADIENT, EDGE_KERNEL), MIN_EDGE_LEVELS)
    allowance = edge_levels * np.float32(MAX_VIBRATION_PX / 2)  # The kernel spans 2 px.
    residual -= cv2.min(cv2.max(residual, -allowance), allowance)
    fine = cv2.resize(residual, (width // FINE_BLOCK_PX, height // FINE_BLOCK_PX), interpolation=cv2.INTER_AREA)
    coarse = cv2.resize(fine, (width // COARSE_BLOCK_PX, height // COARSE_BLOCK_PX), interpolation=cv2.INTER_AREA)
    regions = cv2.resize(fine, REGION_GRID, interpolation=cv2.INTER_AREA).mean(axis=2)
    band, region, coarse_level, fine_level = (cv2.norm(means, cv2.NORM_INF) for means in (bands, regions, coarse, fine))
    return FrameDifference(band, region, coarse_level, fine_level, cv2.norm(residual) / residual.size**0.5)


def estimate_tolerance(noise_rounds: Sequence[FrameDifference]) -> FrameDifference:
    """Each round is the largest difference between repeated captures of a few patterns."""
    return FrameDifference(*(np.median(noise_rounds, axis=0) * TOLERANCE_SCALES + TOLERANCE_OFFSETS).tolist())


def find_consistent_rounds(noise_rounds: Sequence[FrameDifference]) -> Sequence[FrameDifference] | None:
    """Return rounds that are within each other's tolerance. A disturbance inflates a round, or a freeze zeroes it."""
    for rounds in combinations(noise_rounds, CONSISTENT_ROUND_COUNT):
        if (np.max(rounds, axis=0) <= np.min([estimate_tolerance([noise]) for noise in rounds], axis=0)).all():
            return rounds
    return None


def describe_disagreement(first: Image, second: Image, tolerance: FrameDifference) -> str:
    """Return the measure that most exceeds its tolerance, or an empty string if the frames agree."""
    measures = zip(FrameDifference._fields, measure_difference(first, second), tolerance, strict=True)
    name, level, limit = max(measures, key=lambda measure: measure[1] / measure[2])
    return f"{name} difference {level:.1f} grey levels, tolerance {limit:.1f}" if level > limit else ""
