"""Checks that the camera's channel order and orientation are the projector's."""

import itertools
import math
from collections.abc import Sequence

import cv2
import numpy as np

from labrig.core.images import Image
from labrig.drivers.rig.config import RigConfig
from labrig.sessions.acquisition.findings import make_check_result
from labrig.sessions.acquisition.stream import ROTATIONS, orient_image
from labrig.sessions.acquisition.timing import BLACK, TEST_PATTERN_SIZE
from labrig.sessions.storage.events import CheckResult

PRIMARY_LEVEL, MAX_RAMP_LEVEL = 192, 192
PRIMARIES = [BLACK + colour for colour in PRIMARY_LEVEL * np.eye(3, dtype=np.uint8)]
_RAMP = BLACK + np.linspace(0, MAX_RAMP_LEVEL, TEST_PATTERN_SIZE).astype(np.uint8)[:, None]
RAMPS = [orient_image(_RAMP, False, rotation_deg) for rotation_deg in (0, 180, 90, 270)]  # Right, left, down and up.
MIN_CHANNEL_SEPARATION = 1.3
RAMP_BLOCK_COUNT = 40  # Along the frame's width.
MAX_ROTATION_DEG = 60
MIRROR_MAJORITY = 0.75


def check_colour(
    primary_images: Sequence[Image], black_image: Image, is_lit: np.ndarray, config: RigConfig
) -> CheckResult:
    """Find the channel order that responds most. A product of responses does not depend on the scene's colour."""
    black = black_image[is_lit].mean(axis=0)
    responses = np.array([image[is_lit].mean(axis=0) - black for image in primary_images]).clip(0.1)
    products = {order: responses[range(3), order].prod() for order in itertools.permutations(range(3))}
    best_order = max(products, key=products.__getitem__)
    if products[best_order] < MIN_CHANNEL_SEPARATION**3 * min(products.values()):
        advice = "Use a colour camera in a colour mode; for a Bayer sensor, select its Bayer pixel format."
        return CheckResult("colour", "the camera is monochrome: red, green and blue look the same", "problem", advice)
    channels = "".join("RGB"[index] for index in np.argsort(best_order))
    corrected = "bgr" if config.camera_channels == "rgb" else "rgb"
    advice = f'Set camera_channels = "{corrected}" in the rig file.' if channels == "BGR" else "Correct the driver."
    return make_check_result("colour", f"the channels are {channels}", advice, is_problem=channels != "RGB")


def check_orientation(
    ramp_images: Sequence[Image], is_lit: np.ndarray, config: RigConfig, angle_deg: float
) -> CheckResult:
    """Only the relative orientation is observable, so the advice has a correction for either device.

    An orbit by `angle_deg` rotates a horizontal surface in the frame by up to that angle.
    """
    jacobians = _measure_ramp_gradients(ramp_images, is_lit)
    is_mirrored = bool(np.sum(np.linalg.det(jacobians) < 0) > MIRROR_MAJORITY * len(jacobians))
    if is_mirrored:
        jacobians = jacobians * [-1, 1]
    (xx, xy), (yx, yy) = jacobians.sum(axis=0)
    measured_deg = math.degrees(math.atan2(yx - xy, xx + yy))
    max_rotation_deg = min(135, MAX_ROTATION_DEG + (abs(angle_deg) if config.moves == "camera" else 0))
    is_rotated = is_mirrored or abs(measured_deg) > max_rotation_deg
    rotation_deg = 90 * round(measured_deg / 90) % 360 if is_rotated else 0
    if not (is_mirrored or rotation_deg):
        return CheckResult("orientation", "the projection is upright in the frames")
    # The frame needs this correction after its current one, or else the pattern needs it before its current one.
    correction = is_mirrored, rotation_deg
    camera_keys = _format_keys("camera", (config.camera_mirrored, config.camera_rotation_deg), correction)
    projector_keys = _format_keys("projector", correction, (config.projector_mirrored, config.projector_rotation_deg))
    faults = ["mirrored"] if is_mirrored else []
    faults += {0: [], 180: ["upside down"]}.get(rotation_deg, ["rotated by 90°"])
    return CheckResult(
        "orientation",
        f"the projection is {' and '.join(faults)} in the frames",
        "problem",
        f"Look at `labrig preview`. If the scene is wrong there, set {camera_keys} in the rig file. If it is right, "
        f"the projector is ceiling-mounted or set to rear projection: set {projector_keys}.",
    )


def _measure_ramp_gradients(ramp_images: Sequence[Image], is_lit: np.ndarray) -> np.ndarray:
    """Return N x 2 x 2: the unit gradients of the pattern's x and y in the frame, on each lit block."""
    size = RAMP_BLOCK_COUNT, round(RAMP_BLOCK_COUNT * is_lit.shape[0] / is_lit.shape[1])
    right, left, down, up, lit_fraction = (
        cv2.resize(plane.astype(np.float32), size, interpolation=cv2.INTER_AREA)
        for plane in (*(image.mean(axis=2) + 1 for image in ramp_images), is_lit)
    )
    gradients = [np.dstack(np.gradient(np.log(ratio))[::-1]) for ratio in (right / left, down / up)]
    jacobians = np.stack(gradients, axis=2)[lit_fraction > 0.5]
    return jacobians / np.linalg.norm(jacobians, axis=2, keepdims=True).clip(1e-9)


def _format_keys(device: str, first: tuple[bool, int], second: tuple[bool, int]) -> str:
    """Return the rig keys of the single correction that equals `first` followed by `second`."""
    marker = np.arange(4, dtype=np.uint8).reshape(2, 2)
    expected = orient_image(orient_image(marker, *first), *second)
    candidates = itertools.product((False, True), (0, *ROTATIONS))
    is_mirrored, rotation_deg = next(keys for keys in candidates if (orient_image(marker, *keys) == expected).all())
    return f"{device}_mirrored = {str(is_mirrored).lower()} and {device}_rotation_deg = {rotation_deg}"
