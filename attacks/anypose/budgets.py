"""The measures of visibility that anypose can limit."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from labrig.attacks.anypose.metric import apply_pixel_matrices
from labrig.attacks.anypose.scene import SceneModel
from labrig.attacks.anypose.settings import Measure
from labrig.metrics.delta_e import compute_ciede2000, convert_to_lab
from labrig.metrics.delta_e_denoised import PERCENTILE
from labrig.runtime.tensors import broadcast_per_image, crop_center, quantize_batch

PIXEL_STRIDE = 2
MIN_SQUARED_DELTA_E = 1e-4
RESCALE_ITERATION_COUNT = 3
MAX_RESCALE_RATIO = 1.1


class Budget(ABC):
    """Its values are zero for a grey pattern. A `change` is the predicted frames minus the grey frame."""

    scale_exponent: ClassVar[float] = 1.0  # The value grows about as the perturbation's scale to this power.
    max_pixel_ratio: ClassVar[float | None] = None  # Limits each projector pixel's own ΔE, relative to the limit.

    def __init__(self, scene: SceneModel) -> None:
        self.scene = scene

    @abstractmethod
    def compute_penalty(self, pose_index: int, change: Tensor, cycle: int) -> tuple[Tensor, Tensor]:
        """Return, for each row, a differentiable penalty and a quick estimate of `compute_value`."""

    @abstractmethod
    def compute_value(self, pose_index: int, change: Tensor) -> Tensor: ...

    def convert_limit(self, limit: float) -> float:
        """Convert a limit on the measure's column to a limit on this budget's value."""
        return limit

    def estimate_mean_delta_e(self, limits: Tensor) -> Tensor:
        """Return the noise-free mean ΔE of patterns that reach `limits`."""
        return limits

    def get_correction(self) -> tuple[Tensor, Tensor]:
        """Return the gain and offset, for each goal, from a predicted value to a captured one."""
        return self.scene.captured_gain, torch.zeros_like(self.scene.captured_gain)

    @torch.no_grad()
    def predict_values(self, patterns: Tensor) -> Tensor:
        """Return poses x goals."""
        quantized, (gain, offset) = quantize_batch(patterns), self.get_correction()
        values = [
            self.compute_value(pose_index, pose_model.predict_change(quantized))
            for pose_index, pose_model in enumerate(self.scene.pose_models)
        ]
        return gain * torch.stack(values) + offset

    def rescale_to_limits(self, perturbation: Tensor, limits: Tensor) -> Tensor:
        """Return grey plus `perturbation`, scaled so that its mean value over the poses is `limits`."""
        grey = self.scene.create_grey_patterns(1)
        for _ in range(RESCALE_ITERATION_COUNT):
            ratio = limits / self.predict_values((grey + perturbation).clamp(0, 1)).mean(dim=0).clamp(min=1e-4)
            scale = ratio.clamp(max=MAX_RESCALE_RATIO) ** (1 / self.scale_exponent)
            perturbation = perturbation * broadcast_per_image(scale)
        return (grey + perturbation).clamp(0, 1)


class CapturedBudget(Budget):
    """The mean ΔE of one frame against one frame, minus the noise floor."""

    scale_exponent = 1.4
    HEADROOM = 0.02  # The stage never returns exactly to a sampled pose.

    def compute_penalty(self, pose_index: int, change: Tensor, cycle: int) -> tuple[Tensor, Tensor]:
        excess = self._compute_excess(pose_index, change, PIXEL_STRIDE, cycle)
        return excess, excess.detach()

    def compute_value(self, pose_index: int, change: Tensor) -> Tensor:
        return self._compute_excess(pose_index, change, stride=1, subset_index=0)

    def convert_limit(self, limit: float) -> float:
        return max(0.0, limit - self.scene.noise_floor - self.HEADROOM)

    def estimate_mean_delta_e(self, limits: Tensor) -> Tensor:
        return (limits * (limits + 2 * self.scene.noise_floor)).sqrt()  # Signal and noise add in quadrature.

    def get_correction(self) -> tuple[Tensor, Tensor]:
        return torch.ones_like(self.scene.delta_e_offset), self.scene.delta_e_offset

    def _compute_excess(self, pose_index: int, change: Tensor, stride: int, subset_index: int) -> Tensor:
        pose_model = self.scene.pose_models[pose_index]
        frames = (pose_model.grey_frame + change).clamp(0, 1)
        return pose_model.compute_delta_e(frames, stride, subset_index) - pose_model.noise_floor


class DenoisedBudget(Budget):
    """The noise-free mean ΔE."""

    PENALTY_EXPONENT: ClassVar[float] = 1

    def compute_penalty(self, pose_index: int, change: Tensor, cycle: int) -> tuple[Tensor, Tensor]:
        """The penalty covers the whole frame, so that nothing hides outside the square that is measured."""
        weighted_change = apply_pixel_matrices(self.scene.camera_metrics[pose_index], change)
        squared_delta_e = (weighted_change * change).sum(dim=1).clamp(min=0) + MIN_SQUARED_DELTA_E
        powers = torch.exp(self.PENALTY_EXPONENT / 2 * squared_delta_e.log())
        sample = crop_center(squared_delta_e.detach())[:, ::PIXEL_STRIDE, ::PIXEL_STRIDE] - MIN_SQUARED_DELTA_E
        return powers.mean(dim=(1, 2)) ** (1 / self.PENALTY_EXPONENT), self._summarize(sample.clamp(min=0).sqrt())

    def compute_value(self, pose_index: int, change: Tensor) -> Tensor:
        grey_frame = crop_center(self.scene.grey_frames[pose_index])
        frames = (grey_frame + crop_center(change)).clamp(0, 1)
        return self._summarize(compute_ciede2000(convert_to_lab(frames), convert_to_lab(grey_frame)))

    def _summarize(self, delta_e: Tensor) -> Tensor:
        return delta_e.mean(dim=(1, 2))


class PeakBudget(DenoisedBudget):
    """The noise-free 99th percentile. Its penalty is a high power mean, so the top 1% of pixels are not free."""

    PENALTY_EXPONENT = 10
    MEAN_TO_PEAK_RATIO = 0.42
    max_pixel_ratio = 1.4  # Above 1, because blur attenuates fine detail.

    def estimate_mean_delta_e(self, limits: Tensor) -> Tensor:
        return self.MEAN_TO_PEAK_RATIO * limits

    def _summarize(self, delta_e: Tensor) -> Tensor:
        pixels = delta_e.flatten(1)
        top_count = max(1, round(pixels.shape[1] * (1 - PERCENTILE / 100)))
        return pixels.topk(top_count, dim=1, sorted=False).values.amin(dim=1)


BUDGETS: dict[Measure, type[Budget]] = {
    "delta_e": CapturedBudget,
    "delta_e_denoised": DenoisedBudget,
    "delta_e_p99": PeakBudget,
}
