"""Detects captures that show a neighbour's pattern, as a lagging camera or a dropped frame causes.

Over a run of correct pairs, each lit cell of the captures correlates with some cell of the patterns.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from labrig.core.images import Image

THUMBNAIL_SIZE = 16
WINDOW_LENGTH, WINDOW_STRIDE, MIN_PAIR_COUNT = 12, 3, 8
OFFSETS = (-1, 1, -2, 2, -3, 3)
LIT_CELL_COUNT = 32
MIN_CORRELATION = 0.7
MAX_RESIDUAL_RATIO = 0.5  # Of an offset pairing's 1 − correlation to the given pairing's.
MIN_CORRELATION_GAIN = 0.15
MAX_REPEAT_RATIO = 0.2  # A repeated frame's distance from its neighbour, relative to what the patterns predict.
MIN_PATTERN_CONTRAST = 16  # In grey levels.


@dataclass(frozen=True)
class Misalignment:
    index: int  # Of a capture that shows the pattern `index + offset`.
    offset: int


def create_thumbnail(image: Image) -> np.ndarray:
    """Return the mean colours of a grid of cells, as cells x 3."""
    return cv2.resize(image.astype(np.float32), (THUMBNAIL_SIZE,) * 2, interpolation=cv2.INTER_AREA).reshape(-1, 3)


def find_misalignment(patterns: Sequence[np.ndarray], captures: Sequence[np.ndarray]) -> Misalignment | None:
    """Take the thumbnails of the pairs, in the order of capture. Inconclusive evidence gives None."""
    if len(patterns) < MIN_PAIR_COUNT:
        return None
    thumbnails = np.asarray(patterns), np.asarray(captures)
    return _find_offset_run(*thumbnails) or _find_repeated_frame(*thumbnails)


def _find_offset_run(patterns: np.ndarray, captures: np.ndarray) -> Misalignment | None:
    length = min(WINDOW_LENGTH, len(patterns) - 1)
    last_start = len(patterns) - length
    for start in [*range(0, last_start, WINDOW_STRIDE), last_start]:
        signatures = _compute_signatures(captures[start : start + length], LIT_CELL_COUNT)
        correlations = {
            offset: (signatures @ _compute_signatures(patterns[start + offset :][:length]).T).max(axis=1).mean()
            for offset in (0, *OFFSETS)
            if 0 <= start + offset <= last_start
        }
        offset = max(correlations, key=correlations.__getitem__)
        best, given = correlations[offset], correlations[0]
        if best > max(MIN_CORRELATION, given + MIN_CORRELATION_GAIN, 1 - MAX_RESIDUAL_RATIO * (1 - given)):
            return Misalignment(start + length // 2, offset)
    return None


def _compute_signatures(thumbnails: np.ndarray, cell_count: int | None = None) -> np.ndarray:
    """Return a unit vector of its changes over time for each cell, or for the `cell_count` that change most."""
    changes = (thumbnails - thumbnails.mean(axis=0)).transpose(1, 0, 2).reshape(thumbnails.shape[1], -1)
    norms = np.linalg.norm(changes, axis=1)
    cells = np.argsort(-norms)[:cell_count]
    return changes[cells] / norms[cells, None].clip(min=1)


def _find_repeated_frame(patterns: np.ndarray, captures: np.ndarray) -> Misalignment | None:
    """Find two consecutive captures that are nearly equal although their patterns differ over most of their area."""
    differences = np.diff(patterns, axis=0)
    pattern_steps = np.median(np.abs(differences), axis=(1, 2))
    capture_steps = np.linalg.norm(np.diff(captures, axis=0), axis=(1, 2))
    is_textured = differences.std(axis=1).max(axis=1) > MIN_PATTERN_CONTRAST  # Two flat levels may both saturate.
    indices = np.flatnonzero(is_textured & (pattern_steps > MIN_PATTERN_CONTRAST))
    if len(indices) < MIN_PAIR_COUNT - 1:
        return None
    ratios = capture_steps[indices] / pattern_steps[indices]
    repeated_indices = indices[ratios < MAX_REPEAT_RATIO * np.median(ratios)]
    return Misalignment(int(repeated_indices[0]) + 1, -1) if len(repeated_indices) else None
