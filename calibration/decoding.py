"""Decodes frames of structured light into the projector position that each camera pixel sees."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from labrig.calibration.patterns import DEFAULT_FRINGES, FringeSet
from labrig.core.errors import InputError

MIN_AMPLITUDE = 2.0  # In grey levels.
POSITION_MARGIN = 0.01
PHASE_RESOLUTION_CYCLES = 0.02  # Two positions whose phases all differ by less cannot be told apart.
MIN_RELATIVE_RANGE = 0.12


@dataclass(frozen=True)
class Correspondence:
    position: np.ndarray  # H x W x 2: x and y, from 0 to 1 across the pattern.
    confidence: np.ndarray  # H x W: 0 in shadow and on black surfaces, and low at edges and specular highlights.


@dataclass(frozen=True)
class PositionPrior:
    """What is known of each pixel's position beforehand, for instance from a Gray code."""

    position: np.ndarray | float = 0.5  # Broadcasts to H x W x 2.
    max_error: float | tuple[float, float] = 0.5  # For both axes, or for x and y.


@dataclass(frozen=True)
class _AxisEstimate:
    position: np.ndarray
    strength: np.ndarray  # From 0 to 1. It is 0 where the fringes are too faint, or fit two positions.
    phase_residual: np.ndarray  # The shortest period's disagreement with the longer ones, in cycles.


def decode_fringes(
    frames: np.ndarray, fringes: FringeSet = DEFAULT_FRINGES, prior: PositionPrior | None = None
) -> Correspondence:
    """Decode N x H x W x 3 or N x H x W frames of `fringes` by temporal phase unwrapping.

    The longest period, or the beat of the periods, must span the pattern or twice the `max_error` of `prior`.
    """
    if len(frames) != fringes.frame_count:
        raise InputError(f"frames: these fringes have {fringes.frame_count} frames, not {len(frames)}.")
    prior = prior or PositionPrior()
    signals = np.split(_demodulate_frames(frames, fringes.phase_offsets_deg), [len(fringes.periods)])
    centres = np.broadcast_to(np.float32(prior.position), (*frames.shape[1:3], 2))
    max_errors = np.broadcast_to(prior.max_error, 2).tolist()
    x, y = (
        _unwrap_axis(signals[axis], periods, centres[..., axis], max_errors[axis])
        for axis, periods in enumerate(fringes.axis_periods)
    )
    position = np.dstack([x.position, y.position])
    is_inside = (np.abs(position - 0.5) < 0.5 + POSITION_MARGIN).all(axis=2)
    consistency = (1 - 2 * np.maximum(x.phase_residual, y.phase_residual)).clip(0.1)
    confidence = np.where(is_inside, np.minimum(x.strength, y.strength) * consistency, 0)
    return Correspondence(position.astype(np.float32), confidence.astype(np.float32))


def compute_direct_light_mask(frames: np.ndarray) -> np.ndarray:
    """Return where fine patterns modulate the frames. Indirect light averages out (Nayar et al. 2006)."""
    value_range = cv2.blur(np.ptp(frames, axis=0).mean(axis=2), (3, 3))
    threshold = max(3 * MIN_AMPLITUDE, MIN_RELATIVE_RANGE * np.percentile(value_range, 99))
    is_lit = (value_range > threshold).astype(np.uint8)
    return cv2.morphologyEx(is_lit, cv2.MORPH_CLOSE, np.ones((5, 5), np.uint8)).astype(bool)


def _demodulate_frames(frames: np.ndarray, phase_offsets_deg: tuple[float, ...]) -> np.ndarray:
    """Return the complex amplitude of each sinusoid at each pixel, by least squares."""
    intensity = frames.mean(axis=3, dtype=np.float32) if frames.ndim == 4 else frames.astype(np.float32)
    offsets = np.radians(phase_offsets_deg)
    real, imaginary, _ = np.linalg.pinv(np.column_stack([np.cos(offsets), -np.sin(offsets), np.ones_like(offsets)]))
    steps = intensity.reshape(-1, len(offsets), intensity[0].size)
    return ((real + 1j * imaginary).astype(np.complex64) @ steps).reshape(-1, *intensity.shape[1:])


def _unwrap_axis(
    signals: np.ndarray, periods: tuple[float, ...], centre: np.ndarray, max_error: float
) -> _AxisEstimate:
    """Try each cycle of the longest period that the prior allows, and keep the one that the other periods fit best."""
    order = np.argsort(periods)[::-1]
    longest_period, *shorter_periods = (periods[index] for index in order)
    _require_unique_phases(longest_period, shorter_periods, max_error)
    phase_cycles, amplitude = np.angle(signals[order]) / (2 * np.pi), np.abs(signals[order])
    is_visible = amplitude > MIN_AMPLITUDE / 2

    search_radius = max_error + POSITION_MARGIN
    candidate_count = math.ceil(2 * search_radius / longest_period)
    first_centre = centre - (candidate_count - 1) / 2 * longest_period
    first_position = first_centre + longest_period * _wrap_cycles(phase_cycles[0] - first_centre / longest_period)
    best_position, best_residual = first_position, np.zeros_like(first_position)
    best_cost = second_cost = np.full_like(first_position, np.inf)
    for cycle in range(candidate_count):
        position = first_position + cycle * longest_period
        residual, cost = np.zeros_like(position), np.full_like(position, PHASE_RESOLUTION_CYCLES**2 / 4)
        for level, period in enumerate(shorter_periods, 1):
            residual = _wrap_cycles(phase_cycles[level] - position / period)
            # Where blur has removed the finer fringes, the coarser estimate is kept.
            correction = np.where(is_visible[level], residual, 0)
            position, cost = position + correction * period, cost + correction**2
        cost[np.abs(position - centre) > search_radius] = np.inf
        is_best = cost < best_cost
        best_position = np.where(is_best, position, best_position)
        best_residual = np.where(is_best, residual, best_residual)
        best_cost, second_cost = np.minimum(best_cost, cost), np.minimum(second_cost, np.maximum(best_cost, cost))

    is_found = is_visible[0] & np.isfinite(best_cost)
    cost_ratio = np.divide(best_cost, second_cost, out=np.ones_like(best_cost), where=is_found)
    uniqueness = (1 - 2 * cost_ratio).clip(0)
    middle_amplitude = amplitude[len(shorter_periods) // 2]
    strength = ((middle_amplitude - MIN_AMPLITUDE) / (4 * MIN_AMPLITUDE)).clip(0, 1)
    return _AxisEstimate(best_position, strength * uniqueness, np.abs(best_residual))


def _require_unique_phases(longest_period: float, shorter_periods: list[float], max_error: float) -> None:
    if not 0 < max_error <= 1:
        raise InputError(f"max_error: it must be over 0 and at most 1 pattern side, not {max_error}.")
    for cycle_count in range(1, math.ceil(round(2 * max_error / longest_period, 6))):
        distance = cycle_count * longest_period
        if (np.abs(_wrap_cycles(distance / np.array(shorter_periods))) < PHASE_RESOLUTION_CYCLES).all():
            raise InputError(
                f"periods: the fringes repeat every {distance:.4g} of the pattern's side, so positions are ambiguous. "
                f"Add a period, or give a prior whose max_error is at most {distance / 2:.4g}."
            )


def _wrap_cycles(cycles: np.ndarray) -> np.ndarray:
    """Wrap to the range from -0.5 to 0.5."""
    return cycles - np.round(cycles)
