"""The `random` control: colour noise that changes the scene as much as an attack does, and that no model shaped."""

from collections.abc import Sequence

lazy import torch
lazy import torch.nn.functional as F
lazy from torch import Tensor

from labrig.attacks.base import Attack
from labrig.attacks.goals import Goal
from labrig.attacks.registry import CONTROL_METHODS
from labrig.core.images import GREY_LEVEL
from labrig.core.pose import Pose
lazy from labrig.calibration.surrogates.pose_model import PoseModel
lazy from labrig.metrics.delta_e import compute_delta_e
lazy from labrig.runtime.tensors import crop_center, quantize_batch, resize_batch

OCTAVE_SIZES = (8, 16, 32, 64, 128)
INITIAL_AMPLITUDE, MAX_AMPLITUDE = 0.02, 4.0  # Standard deviations, on a scale of 0 to 1.
MAX_SEARCH_STEP_COUNT = 8
SEARCH_TOLERANCE = 0.01
PIXEL_STRIDE = 2


class RandomControl(Attack):
    """It has no goals of its own. The session matches one of its patterns to each pattern of the other methods."""

    name = "random"

    def get_goals(self) -> list[Goal]:
        return []

    def get_surrogate_poses(self) -> Sequence[Pose]:
        return ()

    def get_victim_groups(self) -> list[tuple[str, ...]]:
        return []

    def generate_patterns(self, context: object, goals: list[Goal]) -> list[Tensor]:
        return []

    def count_patterns(self) -> int:
        """Return an estimate, because patterns of similar ΔE share a control."""
        return len(super().get_goals()) * len(set(self.scope.methods) - set(CONTROL_METHODS))


def predict_delta_e(pose_models: Sequence[PoseModel], pattern: Tensor) -> float:
    """Return the noise-free ΔE of one pattern, 1 x 3 x S x S, averaged over the poses."""
    values = []
    for model in pose_models:
        frames = model(resize_batch(pattern, model.pattern_size)), model.grey_frame
        values.append(compute_delta_e(*(crop_center(frame)[..., ::PIXEL_STRIDE, ::PIXEL_STRIDE] for frame in frames)))
    return float(torch.cat(values).mean())


def create_random_pattern(pose_models: Sequence[PoseModel], delta_e: float, seed: int) -> Tensor:
    """Return noise with equal power in each octave, scaled to `delta_e` or to the most that the projector can show."""
    size, generator = pose_models[0].pattern_size, torch.Generator().manual_seed(seed)
    octaves = (torch.randn(1, 3, length, length, generator=generator) for length in OCTAVE_SIZES)
    noise = torch.stack([F.interpolate(octave, (size, size), mode="bicubic") for octave in octaves]).sum(dim=0)
    noise, amplitude = (noise / noise.std()).to(pose_models[0].device), INITIAL_AMPLITUDE
    for _ in range(MAX_SEARCH_STEP_COUNT):  # ΔE is nearly proportional to the amplitude.
        pattern = quantize_batch((GREY_LEVEL / 255 + amplitude * noise).clamp(0, 1))
        ratio = predict_delta_e(pose_models, pattern) / delta_e
        if abs(ratio - 1) < SEARCH_TOLERANCE:
            break
        amplitude = min(MAX_AMPLITUDE, amplitude / max(ratio, SEARCH_TOLERANCE))
    return pattern
