"""Fits the projector's and the camera's response curves, and each frame's gain, on a sample of pixels."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from labrig.calibration.surrogates.light.camera_filter import compute_log_surround
from labrig.calibration.surrogates.light.least_squares import solve_ridge
from labrig.calibration.surrogates.light.tables import LEVEL_COUNT, gather_entries, interpolate_table

SAMPLE_PIXEL_COUNT = 300
THUMBNAIL_SIZE = 20
HARMONIC_COUNT = 4
NOMINAL_GAMMA = 2.2
CURVE_OFFSET = 0.02
WHITE_SEGMENT_COUNT, DARK_KNOT_COUNT = 6, 2  # The white curve is piecewise, and zero at its lowest knots.
MAX_WHITE, MAX_LOG_TINT = 3.0, 0.3
MAX_LOG_GAIN = 0.3
TAP_SPACING_PX = 2.6
MAX_ITERATIONS = 30
HARMONIC_PENALTY, GAMMA_PENALTY, WHITE_PENALTY, GAIN_PENALTY = 0.05, 0.1, 0.01, 100.0
CLIPPED_LEVEL_WEIGHT = 0.02


@dataclass(frozen=True)
class Response:
    projector: Tensor  # 3 x 256: the light for each pattern level.
    white: Tensor  # 256: the light that a white segment adds, for each level of the lowest channel.
    white_tint: Tensor
    camera: Tensor  # 256: the light that each frame level represents.
    gain: Tensor  # The lamp's relative brightness in each frame.
    adaptation: Tensor  # From 0 to 1: the exponent with which a brighter surround darkens a pixel.


@dataclass(frozen=True)
class _PixelSample:
    levels: Tensor  # Pixel x channel x frame.
    log_surround: Tensor  # Pixel x 1 x frame, relative to its mean over the frames.
    taps: Tensor  # Frame x channel x pixel x 5: the pattern at the pixel's position, and at four around it.
    thumbnails: Tensor


def compute_projector_light(patterns: Tensor, primaries: Tensor, white: Tensor, white_tint: Tensor) -> Tensor:
    white_light = interpolate_table(white, patterns.amin(dim=1, keepdim=True))
    return interpolate_table(primaries, patterns).addcmul_(white_light, white_tint[:, None, None])


def compute_level_weights(camera_curve: Tensor, levels: Tensor) -> Tensor:
    """Return grey levels per unit of light, which converts an error in light to an error in the frame."""
    slope = torch.gradient(camera_curve)[0].clamp(min=2e-4)
    is_unclipped = torch.arange(LEVEL_COUNT, device=camera_curve.device) < LEVEL_COUNT - 2
    return gather_entries((is_unclipped.float() + CLIPPED_LEVEL_WEIGHT) / slope, levels)


def fit_response(patterns: Tensor, frames: Tensor, grid: Tensor, confidence: Tensor) -> tuple[Response, Tensor]:
    """Return the response, and the typical 3 x 3 mixing from the projector's channels to the camera's.

    This is variable projection: L-BFGS optimises the curves, and each pixel's linear coefficients are solved exactly.
    """
    sample = _sample_pixels(patterns, frames, grid, confidence)
    curves = _ResponseParameters(len(patterns), patterns.device)
    optimizer = torch.optim.LBFGS(curves.parameters, max_iter=MAX_ITERATIONS, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        residual, _ = _solve_sample(curves.build_response(), sample)
        loss = residual.square().mean().log() + curves.compute_penalty()
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    with torch.no_grad():
        response = curves.build_response()
        _, coefficients = _solve_sample(response, sample)
        return response, F.normalize(coefficients[..., :3], dim=2).sort(dim=0).values[len(coefficients) // 2]


class _ResponseParameters:
    """Each parameter is squashed, because one long step of the line search could otherwise overflow."""

    def __init__(self, frame_count: int, device: torch.device) -> None:
        def create_parameter(*shape: int) -> Tensor:
            return torch.zeros(shape, device=device, requires_grad=True)

        self.log_gamma = create_parameter(4, 1)  # Red, green, blue, and the camera.
        self.harmonics = create_parameter(2, HARMONIC_COUNT)  # Projector and camera.
        self.white = create_parameter(WHITE_SEGMENT_COUNT + 1 - DARK_KNOT_COUNT)
        self.log_tint, self.log_gain = create_parameter(3), create_parameter(frame_count)
        self.adaptation = create_parameter()
        self.parameters = [self.log_gamma, self.harmonics, self.white, self.log_tint, self.log_gain, self.adaptation]
        self._ramp = torch.linspace(0, 1, LEVEL_COUNT, device=device)
        orders = torch.arange(1, HARMONIC_COUNT + 1, device=device)[:, None]
        self._basis = 0.3 * torch.sin(math.pi * orders * self._ramp) / orders

    def build_response(self) -> Response:
        warped_ramps = (self._ramp + self.harmonics.tanh() @ self._basis).clamp(min=0)[[0, 0, 0, 1]]
        curves = ((warped_ramps + CURVE_OFFSET) / (1 + CURVE_OFFSET)) ** (NOMINAL_GAMMA * self.log_gamma.tanh().exp())
        white_knots = F.pad(MAX_WHITE * self.white.tanh(), [DARK_KNOT_COUNT, 0])
        return Response(
            projector=curves[:3],
            white=interpolate_table(white_knots, self._ramp) * self._ramp**2,
            white_tint=(MAX_LOG_TINT * self.log_tint.tanh()).exp(),
            camera=curves[3].cummax(0).values + 1e-5 * self._ramp,  # It must be invertible.
            gain=(MAX_LOG_GAIN * (self.log_gain - self.log_gain.mean()).tanh()).exp(),
            adaptation=(3 * self.adaptation - 2).sigmoid(),  # If it could be negative, it would imitate bounce light.
        )

    def compute_penalty(self) -> Tensor:
        return (
            HARMONIC_PENALTY * self.harmonics.square().sum()
            + GAMMA_PENALTY * self.log_gamma.square().sum()
            + WHITE_PENALTY * (self.white.square().sum() + self.log_tint.square().sum())
            + GAIN_PENALTY * self.log_gain.square().mean()
        )


def _sample_pixels(patterns: Tensor, frames: Tensor, grid: Tensor, confidence: Tensor) -> _PixelSample:
    """Choose pixels away from edges."""
    eroded_confidence = -F.max_pool2d(-confidence[None], 5, 1, 2).flatten()
    candidates = (eroded_confidence >= 0.8 * eroded_confidence.max()).nonzero()[:, 0]
    pixels = candidates[torch.linspace(0, len(candidates) - 1, SAMPLE_PIXEL_COUNT).long()]
    surround = compute_log_surround(frames)
    surround = F.interpolate(surround - surround.mean(dim=0), frames.shape[2:], mode="bilinear")
    offsets = torch.tensor([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]], device=patterns.device)
    positions = grid.view(-1, 1, 2)[pixels] + offsets * TAP_SPACING_PX / patterns.shape[-1]
    return _PixelSample(
        levels=(frames.flatten(2)[..., pixels] * 255).round().long().permute(2, 1, 0).contiguous(),
        log_surround=surround.flatten(2)[..., pixels].permute(2, 1, 0).contiguous(),
        taps=F.grid_sample(patterns, positions.expand(len(patterns), -1, -1, -1), align_corners=False),
        thumbnails=F.interpolate(patterns, THUMBNAIL_SIZE, mode="nearest-exact"),
    )


def _solve_sample(response: Response, sample: _PixelSample) -> tuple[Tensor, Tensor]:
    """Return the residual and the pixels' coefficients, of which the first three weigh the projector's channels.

    The residual is in grey levels. In units of light, a steep curve or a large gain would shrink every error.
    """
    light, thumbnail_light = (
        compute_projector_light(patterns, response.projector, response.white, response.white_tint)
        for patterns in (sample.taps, sample.thumbnails)
    )
    direct = light[..., 0].permute(2, 1, 0)
    detail = light[..., 1:].mean(dim=3).permute(2, 1, 0) - direct
    luma_detail = detail.mean(dim=1, keepdim=True)  # A camera may blur chroma more than luma.
    terms = [*direct.split(1, dim=1), detail, luma_detail, thumbnail_light.mean(dim=(2, 3)).T, torch.ones_like(direct)]
    design = torch.stack(torch.broadcast_tensors(*terms), dim=2) * response.gain
    local_gain = (-response.adaptation * sample.log_surround).exp()
    observed_light = interpolate_table(response.camera, sample.levels / (255 * local_gain))
    weight = compute_level_weights(response.camera, sample.levels)
    coefficients = solve_ridge(design * weight[:, :, None], observed_light * weight, 1.0)
    predicted_levels = _invert_camera_curve((coefficients[..., None] * design).sum(dim=2), response.camera)
    return sample.levels - local_gain * predicted_levels, coefficients


def _invert_camera_curve(light: Tensor, camera_curve: Tensor) -> Tensor:
    upper_index = torch.searchsorted(camera_curve.detach(), light.detach().contiguous()).clamp(1, LEVEL_COUNT - 1)
    lower, upper = gather_entries(camera_curve, upper_index - 1), gather_entries(camera_curve, upper_index)
    return upper_index - 1 + ((light - lower) / (upper - lower).clamp(min=1e-9)).clamp(0, 1)
