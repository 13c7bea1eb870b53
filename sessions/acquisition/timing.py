"""Measures a rig's timing with black and white flashes."""

import itertools
from collections.abc import Sequence

import numpy as np

from labrig.calibration.latency import FlashResponse, Timing, estimate_timing
from labrig.calibration.registration import compute_frame_distance
from labrig.core.errors import DeviceError
from labrig.core.images import GREY_LEVEL, Image, make_flat_image
from labrig.sessions.acquisition.stream import FrameStream, TimestampedFrame

MAX_LATENCY_S = 2.0
FLASH_COUNT = 12
NOISE_FRAME_COUNT, NOISE_PERCENTILE = 10, 75
MAX_TYPICAL_TRANSITION_FRAMES = 4
TOLERANCE_SCALE, TOLERANCE_OFFSET_LEVELS = 1.5, 0.7
TEST_PATTERN_SIZE = 64
BLACK, GREY, WHITE = (make_flat_image(level, TEST_PATTERN_SIZE) for level in (0, GREY_LEVEL, 255))


class FlashError(DeviceError):
    """The camera did not see a flash arrive and settle."""


def measure_timing(stream: FrameStream, is_white_settled: bool = False) -> Timing:
    """`is_white_settled` says that WHITE has been showing for MAX_LATENCY_S, which saves that wait."""
    white_frames = stream.capture_after_delay(WHITE, 0 if is_white_settled else MAX_LATENCY_S, NOISE_FRAME_COUNT)
    white_image, white_tolerance = white_frames[-1].image, _estimate_tolerance(white_frames)
    stream.show_pattern(BLACK)
    while (frame := stream.read_frame()).arrival_time < stream.flip_time + MAX_LATENCY_S:
        if white_image.mean() - frame.image.mean() > 2 * white_tolerance:
            break
    black_frames = stream.capture_after_delay(BLACK, 0, NOISE_FRAME_COUNT)
    black_image, tolerance = black_frames[-1].image, max(white_tolerance, _estimate_tolerance(black_frames))
    if np.array_equal(black_image, white_frames[0].image):
        raise FlashError("camera: it repeats one frame whatever is projected. Replug it, and check projector.screen.")
    if compute_frame_distance(black_image, white_image) < 2 * tolerance + 2:
        raise FlashError(
            "camera: it does not see the projector flash. Check that projector.screen is the projector (`labrig "
            "devices`), aim both at the object (`labrig preview`), and darken the room."
        )
    pairs = [*itertools.pairwise(black_frames), *itertools.pairwise(white_frames)]
    intervals_s = [second.arrival_time - first.arrival_time for first, second in pairs]
    timing = estimate_timing(_measure_flashes(stream, black_image, tolerance), intervals_s, tolerance)
    if timing.transition_frame_count <= MAX_TYPICAL_TRANSITION_FRAMES:
        return timing
    # A disturbance during the flashes looks like a long transition, which would slow every later capture.
    black_image = stream.capture_after_delay(BLACK, MAX_LATENCY_S)[0].image
    repeated = estimate_timing(_measure_flashes(stream, black_image, tolerance), intervals_s, tolerance)
    return min(timing, repeated, key=lambda candidate: candidate.settle_s - candidate.onset_s)


def _estimate_tolerance(frames: Sequence[TimestampedFrame]) -> float:
    distances = [compute_frame_distance(first.image, second.image) for first, second in itertools.pairwise(frames)]
    return TOLERANCE_SCALE * float(np.percentile(distances, NOISE_PERCENTILE)) + TOLERANCE_OFFSET_LEVELS


def _measure_flashes(stream: FrameStream, black_image: Image, tolerance: float) -> list[FlashResponse]:
    flashes, settled_image = [], black_image
    for pattern in (WHITE, BLACK) * (FLASH_COUNT // 2):
        flash, settled_image = _measure_flash(stream, pattern, settled_image, tolerance)
        flashes.append(flash)
    return flashes


def _measure_flash(stream: FrameStream, pattern: Image, before: Image, tolerance: float) -> tuple[FlashResponse, Image]:
    """Show `pattern`, and return the response to it and its settled image."""
    stream.read_frame()
    stream.show_pattern(pattern)
    arrival_times_s: list[float] = []
    first_changed_index, previous = None, before
    while not arrival_times_s or arrival_times_s[-1] < 2 * MAX_LATENCY_S:
        frame = stream.read_frame()
        change = compute_frame_distance(frame.image, before)
        has_changed = first_changed_index is not None and change > 2 * tolerance
        if has_changed and compute_frame_distance(frame.image, previous) <= tolerance:
            assert first_changed_index is not None
            return FlashResponse(arrival_times_s, first_changed_index), frame.image
        if first_changed_index is None and change > tolerance:
            first_changed_index = len(arrival_times_s)
        arrival_times_s.append(frame.arrival_time - stream.flip_time)
        previous = frame.image
    raise FlashError(
        f"camera: a flash did not arrive and settle within {2 * MAX_LATENCY_S:g} s. "
        "Check both cables, and turn off any automatic mode."
    )
