"""Random changes of the bench that a pattern must survive: projector shifts, ambient light, drift, noise and view."""

import torch
import torch.nn.functional as F
from torch import Tensor

from labrig.attacks.anypose.scene import SceneModel
from labrig.attacks.anypose.settings import AnyposeSettings
from labrig.attacks.augmentation import diversify_frames, jitter_frames
lazy from labrig.attacks.anypose.views import create_extrapolated_grids

NOMINAL_GAMMA = 2.2
SHIFT_PROBABILITY, AMBIENT_PROBABILITY, EXTRAPOLATION_PROBABILITY = 0.3, 0.5, 0.7
MAX_ADDED_LIGHT_RATIO = 2.0  # Relative to the grey scene. A bright room's light is not multiplied further.
EXPOSURE_QUANTILE = 0.98
MAX_BRIGHTNESS_DRIFT = 0.03
NOISE_LEVELS = 0.7


class ConditionSampler:
    def __init__(self, scene: SceneModel, settings: AnyposeSettings) -> None:
        self._scene, self._settings = scene, settings
        self._ambient_changes = list(map(self._predict_ambient_change, range(len(scene.pose_models))))
        self._view_grids: dict[int, list[Tensor]] = {}
        if settings.pose_margin_deg:
            self._view_grids = create_extrapolated_grids(scene.pose_models, scene.poses, settings.pose_margin_deg)

    @property
    def extrapolated_pose_indices(self) -> list[int]:
        return list(self._view_grids)

    def shift_patterns(self, patterns: Tensor, generator: torch.Generator) -> Tensor:
        max_shift = self._settings.shift_px
        if not max_shift or _draw_uniform(generator) > SHIFT_PROBABILITY:
            return patterns
        return patterns.roll(torch.randint(-max_shift, max_shift + 1, (2,), generator=generator).tolist(), (2, 3))

    def render_frames(self, pose_index: int, change: Tensor, size: int, generator: torch.Generator) -> Tensor:
        """Return what a victim with `size` pixels sees of the frames that differ from grey by `change`."""
        frames = self._scene.grey_frames[pose_index] + change
        if self._settings.ambient > 1 and _draw_uniform(generator) < AMBIENT_PROBABILITY:
            added_light, max_brightness = self._ambient_changes[pose_index]
            fraction = _draw_uniform(generator) ** 0.5  # Favours bright light, which is the harder case.
            exposure = 1 / (1 + fraction * (max_brightness - 1))  # The check would correct a clipped exposure.
            frames = _apply_gamma(
                exposure * (_apply_gamma(frames, NOMINAL_GAMMA) + fraction * added_light), 1 / NOMINAL_GAMMA
            )
        if pose_index in self._view_grids and _draw_uniform(generator) < EXTRAPOLATION_PROBABILITY:
            grids = self._view_grids[pose_index]
            grid = grids[int(_draw_uniform(generator) * len(grids))].expand(len(frames), -1, -1, -1)
            frames = F.grid_sample(frames, grid, padding_mode="reflection", align_corners=False)
        gain = 1 + MAX_BRIGHTNESS_DRIFT * (2 * _draw_uniform(generator) - 1)
        noise = torch.randn(frames.shape[1:], generator=generator).to(frames.device, non_blocking=True) / 255
        frames = (gain * frames + NOISE_LEVELS * noise).clamp(0, 1)
        if self._settings.transfer:
            return diversify_frames(frames, size, generator)
        return jitter_frames(frames, size, self._settings.jitter, generator)

    @torch.no_grad()
    def _predict_ambient_change(self, pose_index: int) -> tuple[Tensor, float]:
        """Return the linear light that `ambient` adds, and the factor by which it would then overexpose the frame."""
        pose_model = self._scene.pose_models[pose_index]
        grey_light = _apply_gamma(self._scene.grey_frames[pose_index], NOMINAL_GAMMA)
        ambient_light = _apply_gamma(pose_model(0 * pose_model.create_grey_patterns(1)), NOMINAL_GAMMA)
        max_multiple = float(MAX_ADDED_LIGHT_RATIO * grey_light.mean() / ambient_light.mean())
        added_light = min(self._settings.ambient - 1, max_multiple) * ambient_light
        return added_light, max(1.0, float((grey_light + added_light).quantile(EXPOSURE_QUANTILE)))


def _draw_uniform(generator: torch.Generator) -> float:
    return float(torch.rand((), generator=generator))


def _apply_gamma(values: Tensor, gamma: float) -> Tensor:
    return torch.exp(gamma * values.clamp(min=1e-6).log())  # Several times faster than pow on a CPU.
