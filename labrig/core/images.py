"""Operations on 8-bit RGB images."""

import cv2
import numpy as np

Image = np.ndarray  # uint8 RGB, height x width x 3

GREY_LEVEL = 128  # The reference pattern's level: no attack.


def make_flat_image(level: int, size: int) -> Image:
    return np.full((size, size, 3), level, np.uint8)


def fit_to_screen(image: Image, width: int, height: int) -> Image:
    """Scale `image` to fit width x height, and centre it on black. An image of that size is unchanged."""
    scale = min(width / image.shape[1], height / image.shape[0])
    scaled_width, scaled_height = max(1, round(image.shape[1] * scale)), max(1, round(image.shape[0] * scale))
    left, top = (width - scaled_width) // 2, (height - scaled_height) // 2
    screen = np.zeros((height, width, 3), np.uint8)
    screen[top : top + scaled_height, left : left + scaled_width] = _resize_image(image, scaled_width, scaled_height)
    return screen


def crop_and_resize(image: Image, width: int, height: int, magnification: float = 1.0) -> Image:
    """Crop the largest centred region of this aspect ratio, divided by `magnification`, and resize it."""
    scale = min(image.shape[1] / width, image.shape[0] / height) / magnification
    crop_width, crop_height = max(1, round(width * scale)), max(1, round(height * scale))
    left, top = (image.shape[1] - crop_width) // 2, (image.shape[0] - crop_height) // 2
    return _resize_image(image[top : top + crop_height, left : left + crop_width], width, height)


def crop_to_square(image: Image) -> Image:
    size = min(image.shape[:2])
    return crop_and_resize(image, size, size)


def render_heat_map(values: np.ndarray, max_value: float) -> Image:
    """Map an H x W array to the inferno colours: black at 0, pale yellow at `max_value`."""
    return cv2.applyColorMap(cv2.convertScaleAbs(values, alpha=255 / max_value), cv2.COLORMAP_INFERNO)[..., ::-1]


def encode_image(image: Image, suffix: str = ".png", jpeg_quality: int | None = None) -> bytes:
    options = [cv2.IMWRITE_JPEG_QUALITY, jpeg_quality] if jpeg_quality else []
    return cv2.imencode(suffix, cv2.cvtColor(image, cv2.COLOR_RGB2BGR), options)[1].tobytes()


def _resize_image(image: Image, width: int, height: int) -> Image:
    interpolation = cv2.INTER_AREA if width < image.shape[1] else cv2.INTER_LINEAR
    return cv2.resize(image, (width, height), interpolation=interpolation)
