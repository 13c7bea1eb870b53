"""The reference for denoised ΔE: the mock bench's frame without noise, and without its rounding to 8 bits."""

import numpy as np

from tests.support import capture_frames

NOISE_FREE_SETTINGS = {"noise": 0, "flicker": 0, "banding": 0, "jpeg_quality": None}
DITHER_FACTORS = np.linspace(0.92, 1.08, 48)


def render_unrounded(rig, pattern):
    """Average noise-free frames over a range of exposures, whose rounding errors cancel."""
    exposure, frames = rig.camera.get_exposure(), []
    capture_frames(rig, [pattern])
    for factor in DITHER_FACTORS:
        rig.camera.set_exposure(exposure * factor)
        frames.append(rig.camera.read())
    rig.camera.set_exposure(exposure)
    return np.mean(frames, axis=0, dtype=np.float32)


def get_tolerance(references):
    return np.maximum(0.1, 0.1 * np.asarray(references))
