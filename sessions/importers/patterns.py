"""Reads imported patterns as the squares that labrig models."""

import math
from pathlib import Path

import cv2
import numpy as np

from labrig.core.errors import InputError
from labrig.core.image_files import read_pattern
from labrig.core.images import Image, crop_to_square
from labrig.sessions.importers.alignment import create_thumbnail

MAX_BORDER_LEVEL = 8  # The mean of a black border, with room for JPEG's ringing.
ASPECT_RATIO_TOLERANCE = 0.01


class PatternReader:
    """A screen that is black around a centred square gives that square. With `stretches`, the whole screen does."""

    def __init__(self, stretches: bool) -> None:
        self.thumbnails: dict[Path, np.ndarray] = {}
        self.screen_size: tuple[int, int] | None = None  # The width and height of stretched patterns.
        self._stretches = stretches

    def read_square(self, path: Path) -> Image:
        image = read_pattern(path)
        square = self._stretch_pattern(image, path) if self._stretches else _remove_borders(image, path)
        self.thumbnails[path] = create_thumbnail(square)
        return square

    def _stretch_pattern(self, image: Image, path: Path) -> Image:
        height, width = image.shape[:2]
        self.screen_size = first_width, first_height = self.screen_size or (width, height)
        if not math.isclose(width / height, first_width / first_height, rel_tol=ASPECT_RATIO_TOLERANCE):
            raise InputError(
                f"{path} is {width}x{height}, and earlier patterns are {first_width}x{first_height}, so it may have "
                "lit another area. Give patterns of one shape."
            )
        return cv2.resize(image, (min(width, height),) * 2, interpolation=cv2.INTER_AREA)


def _remove_borders(image: Image, path: Path) -> Image:
    height, width = image.shape[:2]
    if height == width:
        return image
    lines = image.swapaxes(0, 1) if width > height else image
    border_width = abs(width - height) // 2
    borders = np.concatenate([lines[:border_width], lines[border_width + min(width, height) :]])
    is_black = borders.mean(axis=(1, 2)).max() <= MAX_BORDER_LEVEL and np.median(borders) == 0
    if not is_black:
        raise InputError(
            f"{path} is {width}x{height}. labrig's patterns are square, so new ones would not light the area that "
            f"this one did. Give --stretch if you will stretch them to {width}x{height} when you project them."
        )
    return crop_to_square(image)
