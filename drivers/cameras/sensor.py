"""Converts a sensor's 8- to 16-bit frames to labrig's 8-bit sRGB-encoded frames."""

from typing import Literal

import cv2
import numpy as np
from pydantic import Field, PositiveFloat

from labrig.core.errors import DeviceError
from labrig.core.images import Image
from labrig.core.settings import Settings
from labrig.drivers.cameras.exposure import REFRESH_PERIOD_MS

BayerPattern = Literal["rggb", "grbg", "gbrg", "bggr"]  # The top-left 2 x 2 pixels, row by row.
Encoding = Literal["linear", "srgb"]
SRGB_LINEAR_LIMIT = 0.0031308


class SensorSettings(Settings):
    exposure_ms: float = Field(default=REFRESH_PERIOD_MS, gt=0)
    black_level: int = Field(default=0, ge=0)  # The sensor's value for no light.
    white_balance: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (1.0, 1.0, 1.0)  # Red, green and blue gains.


class SensorConverter:
    """Demosaics, subtracts the black level and applies the gains, all in linear light, and then encodes as sRGB."""

    def __init__(
        self, options: SensorSettings, bit_depth: int, bayer: BayerPattern | None = None, encoding: Encoding = "linear"
    ) -> None:
        self._bit_depth, self._bayer = bit_depth, bayer
        self._white_level = 2**bit_depth - 1
        if options.black_level >= self._white_level:
            raise DeviceError(
                f"camera.black_level: {options.black_level} leaves no range in {bit_depth} bits. Lower it."
            )
        if encoding == "srgb" and len(set(options.white_balance)) > 1:
            raise DeviceError("camera.white_balance: gains need linear frames. Set the white balance on the camera.")
        signal = (np.arange(2**16) - options.black_level) / (self._white_level - options.black_level)
        # No gain is below 1, so a saturated channel stays at 255, where the check counts it as clipped.
        gains = np.array(options.white_balance) / min(options.white_balance)
        values = np.clip(signal[:, None] * gains, 0, 1)
        self._lookup_table = np.rint(255 * (_encode_srgb(values) if encoding == "linear" else values)).astype(np.uint8)

    def convert_frame(self, frame: np.ndarray) -> Image:
        """`frame` is height x width (monochrome or Bayer), or height x width x 3 (RGB)."""
        if frame.dtype not in (np.uint8, np.uint16) or frame.shape[2:] not in ((), (3,)):
            raise DeviceError(
                f"camera: its frames are {frame.dtype} with shape {frame.shape}. "
                "Select a monochrome, Bayer or RGB format of 8 to 16 bits."
            )
        if self._bayer and frame.ndim == 3:
            raise DeviceError("camera.bayer: the frames are already RGB. Remove the key.")
        if (max_value := frame.max()) > self._white_level:
            raise DeviceError(
                f"camera: a frame has the value {max_value}, which exceeds its bit depth of {self._bit_depth}. "
                "Set bit_depth, or select another pixel format."
            )
        frame = frame.astype(np.uint16, copy=False)
        if frame.ndim == 2:
            # OpenCV's two-letter names start at the second row and column: its BayerBG is GenICam's BayerRG.
            code = getattr(cv2, f"COLOR_Bayer{self._bayer.upper()}2RGB") if self._bayer else cv2.COLOR_GRAY2RGB
            frame = cv2.cvtColor(frame, code)
        return cv2.LUT(frame, self._lookup_table[None])


def _encode_srgb(linear: np.ndarray) -> np.ndarray:
    return np.where(linear <= SRGB_LINEAR_LIMIT, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
