"""A webcam's processing after the tone curve: denoising, local tone mapping, sharpening and JPEG compression."""

import cv2
import numpy as np

from labrig.core.images import Image
from labrig.drivers.mock.settings import MockSettings

DENOISE_DIAMETER_PX, DENOISE_SIGMA_PX = 5, 1.2
DENOISE_SIGMA_LEVELS = 10  # The bilateral filter's range at `denoise = 1`, summed over the channels.
TONE_WINDOW_FRACTION = 0.1  # Of the frame's height.
TONE_EDGE_LEVELS = 40  # The base layer keeps edges of more contrast than this.
TONE_PIVOT_LEVEL, TONE_TOE_LEVELS = 110, 30
SHARPEN_SIGMA_PX = 1.1
JPEG_SAMPLING_FACTORS = {
    "4:2:0": cv2.IMWRITE_JPEG_SAMPLING_FACTOR_420,
    "4:2:2": cv2.IMWRITE_JPEG_SAMPLING_FACTOR_422,
    "4:4:4": cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444,
}


def process_frame(levels: np.ndarray, settings: MockSettings) -> Image:
    """Convert float32 grey levels, with their noise, to the frame that the camera delivers."""
    if settings.denoise:
        sigma_levels = settings.denoise * DENOISE_SIGMA_LEVELS
        levels = cv2.bilateralFilter(levels, DENOISE_DIAMETER_PX, sigma_levels, DENOISE_SIGMA_PX)
    if settings.local_tone:
        base = _compute_base_layer(cv2.cvtColor(levels, cv2.COLOR_RGB2GRAY))
        gain = ((TONE_PIVOT_LEVEL + TONE_TOE_LEVELS) / (base.clip(0) + TONE_TOE_LEVELS)) ** settings.local_tone
        levels = levels * cv2.cvtColor(gain, cv2.COLOR_GRAY2RGB)
    if settings.sharpen:
        luma = cv2.cvtColor(levels, cv2.COLOR_RGB2GRAY)
        detail = luma - cv2.GaussianBlur(luma, (0, 0), SHARPEN_SIGMA_PX)
        levels = levels + cv2.cvtColor(settings.sharpen * detail, cv2.COLOR_GRAY2RGB)
    frame = (levels + 0.5).clip(0, 255).astype(np.uint8)
    if settings.jpeg_quality is None:
        return frame
    quality = [cv2.IMWRITE_JPEG_QUALITY, settings.jpeg_quality]
    sampling = [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, JPEG_SAMPLING_FACTORS[settings.jpeg_subsampling]]
    _, data = cv2.imencode(".jpg", cv2.cvtColor(frame, cv2.COLOR_RGB2BGR), [*quality, *sampling])
    return cv2.imdecode(data, cv2.IMREAD_COLOR_RGB)


def _compute_base_layer(luma: np.ndarray) -> np.ndarray:
    """Smooth `luma` with a self-guided filter, which preserves strong edges."""
    window = (2 * round(TONE_WINDOW_FRACTION * len(luma) / 2) + 1,) * 2
    mean = cv2.blur(luma, window)
    variance = (cv2.blur(luma * luma, window) - mean * mean).clip(0)
    slope = variance / (variance + TONE_EDGE_LEVELS**2)
    return cv2.blur(slope, window) * luma + cv2.blur((1 - slope) * mean, window)
