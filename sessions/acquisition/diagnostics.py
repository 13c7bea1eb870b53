"""Measures a rig through its own camera, at one pose."""

from dataclasses import dataclass

import numpy as np

from labrig.calibration.agreement import FrameDifference
from labrig.calibration.latency import Timing
from labrig.core.images import GREY_LEVEL, Image, make_flat_image
from labrig.core.pose import Pose
from labrig.drivers.base import ExposureControl, has_capability
from labrig.drivers.rig.opening import wrap_device_errors
from labrig.sessions.acquisition.conventions import PRIMARIES, RAMPS, check_colour, check_orientation
from labrig.sessions.acquisition.findings import make_check_result
from labrig.sessions.acquisition.lighting import (
    CLIPPED_LEVEL,
    adjust_exposure,
    check_exposure,
    check_field_of_view,
    find_lit_pixels,
)
from labrig.sessions.acquisition.scene import measure_noise_round, measure_tolerance
from labrig.sessions.acquisition.sequencer import FrameRequest, FrameSequencer
from labrig.sessions.acquisition.stream import FrameStream
from labrig.sessions.acquisition.timing import BLACK, GREY, TEST_PATTERN_SIZE, measure_timing
from labrig.sessions.storage.events import CheckResult

RESPONSE_LEVELS = (0, GREY_LEVEL, 224, 238, 255)
MAX_PATCH_DARKENING, HIGH_PATCH_DARKENING, MAX_GRADUAL_DARKENING = 0.2, 0.06, 0.03
GAIN_FRAME_COUNT = 2
MAX_FLICKER, HIGH_FLICKER = 0.03, 0.006
MAX_NOISE_LEVELS, HIGH_NOISE_LEVELS = 12, 3
STABILITY_FRAME_COUNT = 16
ADAPTATION_DELAY_S = 0.8


@dataclass(frozen=True)
class Diagnostics:
    timing: Timing
    tolerance: FrameDifference
    results: list[CheckResult]


def run_diagnostics(stream: FrameStream, pose: Pose, may_adjust_exposure: bool) -> Diagnostics:
    """Raises FlashError if the camera does not see the projector."""
    camera = stream.rig.camera
    if may_adjust_exposure and has_capability(camera, ExposureControl):
        with wrap_device_errors("camera"):
            exposure_note = adjust_exposure(stream, camera)
        timing = measure_timing(stream, is_white_settled=True)
    else:
        exposure_note, timing = "", measure_timing(stream)
    sequencer = FrameSequencer(stream, timing)
    noise_round, noise_time = measure_noise_round(sequencer), stream.rig.clock.now()
    flat_images = _capture_images(sequencer, [make_flat_image(level, TEST_PATTERN_SIZE) for level in RESPONSE_LEVELS])
    black, grey, *_, white = flat_images
    frame_rate = f"{1 / max(timing.frame_period_s, 1e-4):.0f} frames a second"
    results = [
        check_exposure(grey, white, exposure_note),
        CheckResult(
            "latency", f"{1000 * timing.settle_s:.0f} ms, jitter {1000 * timing.jitter_s:.0f} ms, {frame_rate}"
        ),
        check_field_of_view(black, grey),
        *_check_lit_area(sequencer, flat_images, pose),
        _check_automatic_gain(sequencer, black),
        *_check_stability(stream, timing),
        *(CheckResult("camera", warning.rstrip("."), "warning") for warning in getattr(camera, "warnings", ())),
    ]
    return Diagnostics(timing, measure_tolerance(sequencer, noise_round, noise_time), results)


def _capture_images(sequencer: FrameSequencer, patterns: list[Image]) -> list[Image]:
    return [frames[0].image for frames in sequencer.capture_complete([FrameRequest(image) for image in patterns])]


def _check_lit_area(sequencer: FrameSequencer, flat_images: list[Image], pose: Pose) -> list[CheckResult]:
    """Run the checks that need pixels which the projector lights without clipping them."""
    black, grey, *_, white = flat_images
    is_lit, config, results = find_lit_pixels(black, grey), sequencer.stream.rig.config, []
    if is_lit.any():
        images = _capture_images(sequencer, [*PRIMARIES, *RAMPS])
        results.append(check_colour(images[: len(PRIMARIES)], black, is_lit, config))
        results.append(check_orientation(images[len(PRIMARIES) :], is_lit, config, pose.angle_deg))
    if (is_unclipped := is_lit & (white.max(axis=2) < CLIPPED_LEVEL)).any():
        results.append(_check_response(np.array([image[is_unclipped].mean() for image in flat_images])))
    return results


def _check_automatic_gain(sequencer: FrameSequencer, black_image: Image) -> CheckResult:
    """More light around a patch can only brighten it. If any of its channels darkens, a device is adapting.

    Local tone mapping darkens it at once, and equally each time. Automatic gain takes time, so that a frame depends on
    the patterns before it.
    """
    stream, early_images, late_images = sequencer.stream, [], []
    for surround_colour in ((0, 0, 0), (255, 255, 255), (255, 0, 0)):
        pattern = BLACK + np.array(surround_colour, np.uint8)
        pattern[20:44, 20:44] = GREY_LEVEL
        (early_frames,) = sequencer.capture_settled([FrameRequest(pattern, GAIN_FRAME_COUNT)])
        late_frames = stream.capture_after_delay(pattern, ADAPTATION_DELAY_S, GAIN_FRAME_COUNT)
        early_images.append(np.mean([frame.image for frame in early_frames], axis=0))
        late_images.append(np.mean([frame.image for frame in late_frames], axis=0))
    patch_light = (late_images[0] - black_image).mean(axis=2)
    is_patch = patch_light >= 0.6 * np.percentile(patch_light, 99.5) if patch_light.max() > 0 else patch_light <= 0
    early, late = (
        np.array([image[is_patch].mean(axis=0) + 1 for image in images]) for images in (early_images, late_images)
    )
    darkening, gradual_darkening = 1 - float((late / late[0]).min()), 1 - float((late / early)[1:].min())
    is_adapting = darkening > HIGH_PATCH_DARKENING
    return make_check_result(
        "automatic gain",
        f"a grey patch darkens by {darkening:.1%} as its surround brightens, {gradual_darkening:.1%} of it gradually",
        "Turn off the camera's automatic exposure, gain, white balance and tone mapping, and the projector's dynamic "
        "contrast.",
        is_problem=darkening > MAX_PATCH_DARKENING or (is_adapting and gradual_darkening > MAX_GRADUAL_DARKENING),
        is_warning=is_adapting,
    )


def _check_stability(stream: FrameStream, timing: Timing) -> list[CheckResult]:
    frames = stream.capture_after_delay(GREY, timing.safe_delay_s + ADAPTATION_DELAY_S, STABILITY_FRAME_COUNT)
    images = np.stack([frame.image for frame in frames]).astype(np.float32)
    row_means = images.mean(axis=(2, 3), keepdims=True)
    flicker = float(row_means.std(axis=0).mean() / np.maximum(row_means.mean(), 1))
    noise_levels = float((images - row_means).std(axis=0).mean())
    return [
        make_check_result(
            "flicker",
            f"{flicker:.1%} of the grey level",
            "Darken the room, and expose for whole refreshes of the projector (16.7, 33.3 or 50 ms).",
            is_problem=flicker > MAX_FLICKER,
            is_warning=flicker > HIGH_FLICKER,
        ),
        make_check_result(
            "noise",
            f"{noise_levels:.1f} grey levels",
            "Lower the gain and lengthen the exposure.",
            is_problem=noise_levels > MAX_NOISE_LEVELS,
            is_warning=noise_levels > HIGH_NOISE_LEVELS,
        ),
    ]


def _check_response(ramp_means: np.ndarray) -> CheckResult:
    response = (ramp_means - ramp_means[0]) / max(ramp_means[-1] - ramp_means[0], 1e-3)
    has_limited_range = response[-1] - response[-2] < 0.3 * (response[-2] - response[-3])
    range_note = "; levels above 235 give the same output" if has_limited_range else ""
    return make_check_result(
        "projector response",
        f"grey gives {response[RESPONSE_LEVELS.index(GREY_LEVEL)]:.0%} of white's rise{range_note}",
        "Set the graphics card and the projector to the same, full RGB range (0-255).",
        is_warning=has_limited_range,
    )
