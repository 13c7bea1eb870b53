"""The patterns that sample a scene. All are square, 8-bit RGB."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from labrig.core.errors import InputError
from labrig.core.images import GREY_LEVEL, Image

FRINGE_MEAN, FRINGE_AMPLITUDE = 0.52, 0.42
CHECKERBOARD_SQUARES = 16
TEXTURE_OCTAVE_SIZES = (3, 6, 12, 24, 48, 96, 192)
FAINT_CONTRAST, FAINT_GRAIN_LEVELS = 0.45, 22


def make_phase_offsets(step_count: int) -> tuple[float, ...]:
    """Return `step_count` equal steps around the circle, in degrees."""
    return tuple(-360 * step / step_count for step in range(step_count))


@dataclass(frozen=True)
class FringeSet:
    """Sinusoids cos(360° x position / period + offset), ordered by axis (x, then y), then period, then offset."""

    periods: tuple[float, ...] = (1.25, 0.1875, 0.0390625)  # In pattern widths: 320, 48 and 10 px of 256.
    phase_offsets_deg: tuple[float, ...] = make_phase_offsets(4)
    y_periods: tuple[float, ...] | None = None  # In pattern heights, if they differ from `periods`.

    def __post_init__(self) -> None:
        if not all(periods and all(0 < period < math.inf for period in periods) for periods in self.axis_periods):
            raise InputError(f"periods: each axis needs one or more positive periods, not {self.axis_periods}.")
        offsets = self.phase_offsets_deg
        if not all(map(math.isfinite, offsets)) or len({round(offset, 3) % 360 for offset in offsets}) < 3:
            raise InputError(f"phase_offsets_deg: a phase needs 3 or more offsets that differ, not {offsets}.")

    @property
    def axis_periods(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        return self.periods, self.periods if self.y_periods is None else self.y_periods

    @property
    def frame_count(self) -> int:
        return sum(map(len, self.axis_periods)) * len(self.phase_offsets_deg)


DEFAULT_FRINGES = FringeSet()
FRINGE_COUNT = DEFAULT_FRINGES.frame_count


def make_checkerboards(size: int) -> list[Image]:
    """Return two boards, one square apart."""
    squares = np.arange(size) * CHECKERBOARD_SQUARES // size
    return [_convert_to_rgb((squares[:, None] + squares + shift) % 2) for shift in (0, 1)]


def make_fringes(size: int, fringes: FringeSet = DEFAULT_FRINGES) -> list[Image]:
    position = (np.arange(size) + 0.5) / size
    waves = [
        FRINGE_MEAN + FRINGE_AMPLITUDE * np.cos(2 * np.pi * (axis_position / period + offset_deg / 360))
        for axis_position, periods in zip((position, position[:, None]), fringes.axis_periods, strict=True)
        for period in periods
        for offset_deg in fringes.phase_offsets_deg
    ]
    return [_convert_to_rgb(np.broadcast_to(wave, (size, size))) for wave in waves]


def make_texture(size: int, seed: int) -> Image:
    """Return multi-scale colour noise. Its spectral slope, saturation, contrast and brightness vary with `seed`."""
    rng = np.random.default_rng(seed)
    spectral_slope = rng.uniform(-0.1, 0.45)
    image = np.zeros((size, size, 3), np.float32)
    for octave_size in TEXTURE_OCTAVE_SIZES:
        octave = rng.standard_normal((octave_size, octave_size, 3), np.float32)
        image += cv2.resize(octave, (size, size), interpolation=cv2.INTER_CUBIC) / octave_size**spectral_slope
    image += rng.uniform(0, 1.5) * image.mean(axis=2, keepdims=True)
    image *= rng.uniform(0.35, 0.8) / image.std()
    return np.round(255 * (0.5 + 0.5 * np.tanh(image + rng.normal(0, 0.2, 3)))).astype(np.uint8)


def make_training_pattern(size: int, seed: int) -> Image:
    """Return a texture for an odd `seed`, and for an even one a faint, fine-grained texture like an attack."""
    texture = make_texture(size, seed)
    if seed % 2:
        return texture
    grain = np.random.default_rng(seed).normal(0, FAINT_GRAIN_LEVELS, (size * 2 // 3, size * 2 // 3, 3))
    faint_texture = GREY_LEVEL + FAINT_CONTRAST * (texture - float(GREY_LEVEL))
    pattern = faint_texture + cv2.resize(grain, (size, size), interpolation=cv2.INTER_CUBIC)
    return pattern.round().clip(0, 255).astype(np.uint8)


def _convert_to_rgb(plane: np.ndarray) -> Image:
    return np.repeat(np.round(plane * 255).astype(np.uint8)[..., None], 3, axis=2)
