"""Random views of a crafted image: as a file, and as a print that a camera sees from further away."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from labrig.attacks.augmentation import diversify_frames
from labrig.runtime.tensors import blur_batch

# Views cycle through these. A print's scale is `min_scale` to a power in the range, and None is no print.
SCALE_EXPONENT_RANGES = (None, (0.7, 1.0), (0.2, 0.75))
ANGLE_RANGE_DEG = (0.0, 40.0)
GAIN_RANGE = (0.35, 1.0)  # From an underexposed print to the image itself.
BLACK_LEVEL_RANGE = (0.0, 0.12)
BLUR_SIGMA_RANGE_PX = (0.3, 0.8)
POSITION_RANGE = (0.35, 0.65)  # A fraction of the margin beside the print.
SURROUND_RANGE, SURROUND_TINT = (0.15, 0.7), 0.08
SURROUND_GRID_SIZE = 4


def create_random_view(
    images: Tensor, size: int, min_scale: float, view_index: int, generator: torch.Generator
) -> Tensor:
    """Return `size` px frames. With a `min_scale` of 1, no view is a print."""
    exponent_range = SCALE_EXPONENT_RANGES[view_index % len(SCALE_EXPONENT_RANGES)]
    if exponent_range is None or min_scale == 1:
        return diversify_frames(images, size, generator)
    return _render_print(images, size, min_scale ** _sample_uniform(exponent_range, generator), generator)


def _render_print(images: Tensor, size: int, scale: float, generator: torch.Generator) -> Tensor:
    """`images` fill `scale` of the frame's height, on a surround of random rectangles."""
    height = round(size * scale)
    width = round(height * math.cos(math.radians(_sample_uniform(ANGLE_RANGE_DEG, generator))))
    top, left = (round((size - length) * _sample_uniform(POSITION_RANGE, generator)) for length in (height, width))
    frames = _create_surround(size, generator).to(images.device).repeat(len(images), 1, 1, 1)
    prints = F.interpolate(images, (height, width), mode="bilinear", antialias=True)
    frames[..., top : top + height, left : left + width] = prints
    gain, black_level = _sample_uniform(GAIN_RANGE, generator), _sample_uniform(BLACK_LEVEL_RANGE, generator)
    return blur_batch(black_level + gain * (1 - black_level) * frames, _sample_uniform(BLUR_SIGMA_RANGE_PX, generator))


def _create_surround(size: int, generator: torch.Generator) -> Tensor:
    grid_size = int(torch.randint(1, SURROUND_GRID_SIZE + 1, (), generator=generator))
    levels = torch.empty(1, 1, grid_size, grid_size).uniform_(*SURROUND_RANGE, generator=generator)
    tints = torch.empty(1, 3, grid_size, grid_size).uniform_(-SURROUND_TINT, SURROUND_TINT, generator=generator)
    return F.interpolate(levels + tints, size, mode="nearest")


def _sample_uniform(bounds: tuple[float, float], generator: torch.Generator) -> float:
    return float(torch.empty(()).uniform_(*bounds, generator=generator))
