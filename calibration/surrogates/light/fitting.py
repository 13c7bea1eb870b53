"""Fits the light model: geometry from the fringes, the response curves, the camera's filter, and then each pixel."""

import numpy as np
import torch

from labrig.calibration.decoding import decode_fringes
from labrig.calibration.patterns import FRINGE_COUNT
from labrig.calibration.surrogates.light.model import TONE_TABLE_SIZE, LightModel
from labrig.calibration.surrogates.light.pixel_weights import PixelWeightSolver
from labrig.calibration.surrogates.light.response import fit_response
from labrig.calibration.surrogates.light.tables import LEVEL_COUNT
from labrig.core.errors import InputError
from labrig.runtime.tensors import to_tensor

MIN_LIT_FRACTION = 0.01
OUTSIDE_PATTERN = -3  # A grid position at which every tap reads zero.


def fit_light_model(patterns: np.ndarray, frames: np.ndarray, device: torch.device) -> LightModel:
    """`patterns` must start with the fringes."""
    correspondence = decode_fringes(frames[:FRINGE_COUNT])
    is_lit = correspondence.confidence > 0
    if is_lit.mean() < MIN_LIT_FRACTION:
        raise InputError("The fringes are not visible in the frames. Aim and focus the projector, then sample again.")
    model = LightModel(*frames.shape[1:3]).to(device)
    model.confidence[:] = torch.from_numpy(correspondence.confidence)
    model.grid[0] = torch.from_numpy(np.where(is_lit[..., None], 2 * correspondence.position - 1, OUTSIDE_PATTERN))

    pattern_batch, captured = to_tensor(patterns, device), to_tensor(frames, device).contiguous()
    response, mixing = fit_response(pattern_batch, captured, model.grid, model.confidence)
    model.projector[:], model.white[:], model.white_tint[:] = response.projector, response.white, response.white_tint
    tone = np.interp(np.linspace(0, 1, TONE_TABLE_SIZE), response.camera.sqrt().cpu(), np.linspace(0, 1, LEVEL_COUNT))
    model.tone[:] = torch.from_numpy(tone).float()

    solver = PixelWeightSolver(model, pattern_batch, captured, response, mixing)
    estimate = solver.estimate_frames()
    model.camera_filter.fit_buffers(estimate, captured)
    # The filter cannot be inverted, since it discards chroma detail. So its effect on the estimate is subtracted.
    for frame, captured_frame in zip(estimate.split(1), captured.split(1), strict=True):
        frame += captured_frame - model.camera_filter(frame)
    solver.fit_weights(estimate)
    return model
