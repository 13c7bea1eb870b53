"""Makes a sensor's linear data from an sRGB image, with scikit-image's curve as the independent reference."""

import numpy as np
from skimage.color import rgb2xyz

import labrig
from tests.support import capture_frames, open_small_rig

LINEAR_VALUES = rgb2xyz(np.repeat(np.arange(256, dtype=np.uint8)[:, None], 3, axis=1))[:, 1]  # The Y of each grey.


def linearize_image(image, bit_depth):
    return np.rint(LINEAR_VALUES[image] * (2**bit_depth - 1)).astype(np.uint8 if bit_depth == 8 else np.uint16)


def make_mosaic(image, pattern):
    mosaic = np.empty(image.shape[:2], image.dtype)
    for index, colour in enumerate(pattern):
        row, column = divmod(index, 2)
        mosaic[row::2, column::2] = image[row::2, column::2, "rgb".index(colour)]
    return mosaic


def assert_sweep_matches_mock_camera(session, patterns, angles):
    """Each frame must be nearest to the mock camera's view of its own pattern and pose, and within noise of it."""
    expected_frames = []
    with open_small_rig() as rig:
        for angle in angles:
            rig.move_to(labrig.Pose(angle))
            expected_frames.extend(capture_frames(rig, patterns))
    frames = np.stack([session.image(frame.path) for frame in session.frames if frame.name]).astype(float)
    errors = np.abs(frames[:, None] - np.stack(expected_frames)).mean(axis=(2, 3, 4))
    assert session.status == "complete"
    assert errors.argmin(axis=1).tolist() == list(range(len(expected_frames)))
    assert errors.diagonal().max() < 4
