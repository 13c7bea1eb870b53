"""Compares frames of one scene. Imports no torch, so that capture starts quickly."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from labrig.core.images import Image

BLOCK_GRID = (16, 12)
MAX_FLICKER = 0.03  # A larger relative change of brightness is a change of content.
REFERENCE_HEIGHT_PX = 240  # Shifts are measured at this height.
MAX_SHIFT_PX = 1.5
MAX_DRIFT = 0.05
MAX_CHANGED_FRACTION = 0.004
MAX_SHARPNESS_CHANGE = 0.05
DETAIL_SIGMAS_PX, STRUCTURE_SIGMAS_PX = (0.6, 1.2), (3.0, 9.0)
MAX_STALLED_SHIFT_PX = 0.5
MIN_CHANGE_LEVELS, NOISE_SIGMAS, MAX_NOISE_LEVELS = 5, 4, 2.0
MIN_EDGE_LEVELS, MIN_EDGE_FRACTION = 6, 0.003
SHIFT_PERCENTILE = 70  # An orbit leaves the object in place and moves the background, so a mean would be too low.


def compute_frame_distance(first: Image, second: Image) -> float:
    """Return the largest mean difference of any block, in grey levels, after compensating up to MAX_FLICKER."""
    gain = np.clip((sum(cv2.mean(first)) + 1) / (sum(cv2.mean(second)) + 1), 1 - MAX_FLICKER, 1 + MAX_FLICKER)
    difference = cv2.absdiff(first, cv2.convertScaleAbs(second, alpha=gain)).astype(np.float32)
    return float(cv2.resize(difference, BLOCK_GRID, interpolation=cv2.INTER_AREA).mean(axis=2).max())


@dataclass(frozen=True)
class Registration:
    """A frame compared with an earlier frame of the same pattern."""

    shift_px: float
    brightness_drift: float
    changed_fraction: float  # Of the pixels; the changes that shift and drift do not explain.
    is_textured: bool  # Without texture, a shift cannot be measured.
    projection_shift_px: float = 0.0  # These two need a textured pattern.
    sharpness_change: float = 0.0

    @property
    def matches(self) -> bool:
        return not self.describe_failures()

    def describe_failures(self) -> str:
        """Name each limit that is exceeded."""
        failures = []
        if self.shift_px > MAX_SHIFT_PX:
            failures.append(f"the view shifted by {self.shift_px:.1f} px (limit {MAX_SHIFT_PX})")
        elif self.projection_shift_px > MAX_SHIFT_PX:
            failures.append(f"the projection shifted by {self.projection_shift_px:.1f} px (limit {MAX_SHIFT_PX})")
        if abs(self.brightness_drift) > MAX_DRIFT:
            failures.append(f"brightness changed by {self.brightness_drift:+.1%} (limit {MAX_DRIFT:.0%})")
        if self.changed_fraction > MAX_CHANGED_FRACTION:
            failures.append(f"{self.changed_fraction:.1%} of the pixels changed (limit {MAX_CHANGED_FRACTION:.1%})")
        if abs(self.sharpness_change) > MAX_SHARPNESS_CHANGE:
            failures.append(
                f"the focus changed the projection's sharpness by {self.sharpness_change:+.0%} "
                f"(limit {MAX_SHARPNESS_CHANGE:.0%})"
            )
        return "; ".join(failures)

    def __str__(self) -> str:
        return (
            f"shift {self.shift_px:.1f} px, brightness {self.brightness_drift:+.1%}, "
            f"{self.changed_fraction:.1%} of the pixels changed"
        )


def register_frames(frame: Image, reference: Image) -> Registration:
    current, previous = _resize_and_smooth(frame), _resize_and_smooth(reference)
    drift = float(np.median((current[::4, ::4] + 1) / (previous[::4, ::4] + 1))) - 1
    current /= 1 + drift
    kernel = np.ones((3, 3), np.uint8)
    local_min, local_max = cv2.erode(previous, kernel), cv2.dilate(previous, kernel)
    noise_levels = 1.5 * float(np.median(np.abs(current - previous)[::4, ::4]))
    threshold = MIN_CHANGE_LEVELS + NOISE_SIGMAS * min(noise_levels, MAX_NOISE_LEVELS)
    is_changed = np.maximum(local_min - current, current - local_max).max(axis=2) > threshold
    is_textured = float(((local_max - local_min).mean(axis=2) > MIN_EDGE_LEVELS).mean()) > MIN_EDGE_FRACTION
    shift_px = _measure_shift(current, previous) if is_textured else 0.0
    return Registration(shift_px, drift, float(is_changed.mean()), is_textured)


def register_scene(grey: Image, texture: Image, reference_grey: Image, reference_texture: Image) -> Registration:
    """Also compare frames of a textured pattern, which show the projector's focus and aim. Grey shows neither."""
    return replace(
        register_frames(grey, reference_grey),
        projection_shift_px=register_frames(texture, reference_texture).shift_px,
        sharpness_change=_measure_sharpness(grey, texture) / _measure_sharpness(reference_grey, reference_texture) - 1,
    )


def is_stage_stalled(frame: Image, frame_before_move: Image, tolerance_levels: float) -> bool:
    registration = register_frames(frame, frame_before_move)
    return (
        registration.is_textured
        and registration.shift_px < MAX_STALLED_SHIFT_PX
        and compute_frame_distance(frame, frame_before_move) <= tolerance_levels
    )


def _measure_sharpness(grey: Image, texture: Image) -> float:
    """Return the projection's fine contrast relative to its coarse contrast, which defocus does not change."""
    projection = cv2.cvtColor(texture.astype(np.float32) - grey, cv2.COLOR_RGB2GRAY)
    if (scale := REFERENCE_HEIGHT_PX / min(projection.shape)) < 1:
        projection = cv2.resize(projection, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    detail, structure = (
        cv2.norm(cv2.GaussianBlur(projection, (0, 0), inner), cv2.GaussianBlur(projection, (0, 0), outer)) + 1
        for inner, outer in (DETAIL_SIGMAS_PX, STRUCTURE_SIGMAS_PX)
    )
    return detail / structure


def _resize_and_smooth(image: Image) -> np.ndarray:
    scale = REFERENCE_HEIGHT_PX / min(image.shape[:2])
    resized = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    return cv2.GaussianBlur(resized.astype(np.float32), (0, 0), 1.2)


def _measure_shift(current: np.ndarray, previous: np.ndarray) -> float:
    """Return a high percentile of the optical flow at corners."""
    previous_grey, current_grey = (cv2.convertScaleAbs(image.mean(axis=2)) for image in (previous, current))
    corners = cv2.goodFeaturesToTrack(previous_grey, maxCorners=80, qualityLevel=0.03, minDistance=10)
    if corners is None:
        return 0.0
    moved_corners, status, _ = cv2.calcOpticalFlowPyrLK(previous_grey, current_grey, corners, None)
    shifts = np.linalg.norm(moved_corners - corners, axis=2)[status > 0]
    return float(np.percentile(shifts, SHIFT_PERCENTILE)) if len(shifts) else 0.0
