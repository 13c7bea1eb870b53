"""Checks the exposure and the lit area at one pose, and corrects the exposure where the camera allows it."""

from typing import NamedTuple

import cv2
import numpy as np

from labrig.core.images import Image, crop_to_square
from labrig.drivers.base import ExposureControl
from labrig.sessions.acquisition.findings import make_check_result
from labrig.sessions.acquisition.stream import FrameStream
from labrig.sessions.acquisition.timing import MAX_LATENCY_S, WHITE
from labrig.sessions.storage.events import CheckResult

CLIPPED_LEVEL = 253
MAX_CLIPPED_FRACTION, HIGH_CLIPPED_FRACTION, SATURATED_FRACTION = 0.05, 0.1, 0.9
MIN_GREY_HIGHLIGHT, LOW_WHITE_HIGHLIGHT, GOOD_WHITE_HIGHLIGHT, TARGET_WHITE_HIGHLIGHT = 30, 100, 130, 180
MAX_EXPOSURE_ADJUSTMENTS = 8
CLIPPED_EXPOSURE_FACTOR, MIN_EXPOSURE_INCREASE, MAX_EXPOSURE_INCREASE = 0.6, 1.6, 4
MAX_UNCHANGED_COUNT = 2  # A driver may round one step back to the exposure that it had.
MIN_LIT_LEVELS, MIN_LIT_FRACTION, LOW_LIT_FRACTION = 4, 0.1, 0.4


class ExposureReading(NamedTuple):
    clipped_fraction: float
    highlight_level: float

    @property
    def is_clipped(self) -> bool:
        return self.clipped_fraction > MAX_CLIPPED_FRACTION

    def is_close_to(self, other: ExposureReading) -> bool:
        is_equally_clipped = abs(self.clipped_fraction - other.clipped_fraction) < 0.003
        return is_equally_clipped and abs(self.highlight_level - other.highlight_level) < 2


def read_exposure(image: Image) -> ExposureReading:
    brightest_channel = crop_to_square(image).max(axis=2)
    clipped_fraction = float((brightest_channel >= CLIPPED_LEVEL).mean())
    return ExposureReading(clipped_fraction, float(np.percentile(brightest_channel, 95)))


def check_exposure(
    grey_image: Image, white_image: Image, note: str = "", white_clipping_limit: float = MAX_CLIPPED_FRACTION
) -> CheckResult:
    grey, white = read_exposure(grey_image), read_exposure(white_image)
    return make_check_result(
        "exposure",
        f"highlights are {grey.highlight_level:.0f} under grey, which clips {grey.clipped_fraction:.1%}, and "
        f"{white.highlight_level:.0f} under white, which clips {white.clipped_fraction:.1%}{note}",
        f"{'Shorten' if white.is_clipped else 'Lengthen'} the exposure, or change the projector's brightness.",
        is_problem=grey.is_clipped or grey.highlight_level < MIN_GREY_HIGHLIGHT,
        is_warning=white.clipped_fraction > white_clipping_limit or white.highlight_level < LOW_WHITE_HIGHLIGHT,
    )


def find_lit_pixels(darker_image: Image, brighter_image: Image) -> np.ndarray:
    return cv2.blur(cv2.subtract(brighter_image, darker_image), (3, 3)).mean(axis=2) > MIN_LIT_LEVELS


def check_field_of_view(darker_image: Image, brighter_image: Image) -> CheckResult:
    lit_fraction = float(find_lit_pixels(crop_to_square(darker_image), crop_to_square(brighter_image)).mean())
    return make_check_result(
        "field of view",
        f"the projector lights {lit_fraction:.0%} of what the classifiers see",
        "Aim the camera and the projector at the object, or zoom the camera in.",
        is_problem=lit_fraction < MIN_LIT_FRACTION,
        is_warning=lit_fraction < LOW_LIT_FRACTION,
    )


def adjust_exposure(stream: FrameStream, camera: ExposureControl) -> str:
    """Search for an exposure at which white is bright but unclipped. Return a description of what changed.

    A camera may have only coarse steps, such as powers of two, so the search ends once it has bracketed that range.
    """
    initial_exposure = requested = camera.get_exposure()
    white, note, unchanged_count = _read_white(stream), "", 0
    last_change = initial_exposure  # The last request that changed the brightness.
    for _ in range(MAX_EXPOSURE_ADJUSTMENTS):
        if not white.is_clipped and white.highlight_level >= GOOD_WHITE_HIGHLIGHT:
            break
        increase = (TARGET_WHITE_HIGHLIGHT / max(white.highlight_level, 1)) ** 2
        increase = min(MAX_EXPOSURE_INCREASE, max(MIN_EXPOSURE_INCREASE, increase))
        requested *= CLIPPED_EXPOSURE_FACTOR if white.is_clipped else increase
        camera.set_exposure(requested)
        previous, white = white, _read_white(stream)
        if white.is_close_to(previous) and previous.clipped_fraction < SATURATED_FRACTION:
            if (unchanged_count := unchanged_count + 1) == MAX_UNCHANGED_COUNT:
                camera.set_exposure(last_change)
                note = "; brightness does not follow the exposure setting"
                break
            continue
        unchanged_count = 0
        last_change = requested = camera.get_exposure()
        if previous.is_clipped and not white.is_clipped:
            break
    if camera.get_exposure() != initial_exposure:
        note += f"; exposure changed from {initial_exposure:.3g} to {camera.get_exposure():.3g}"
    return note


def _read_white(stream: FrameStream) -> ExposureReading:
    return read_exposure(stream.capture_after_delay(WHITE, MAX_LATENCY_S)[0].image)
