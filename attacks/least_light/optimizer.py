"""least-light's optimisation loop: a minimum-norm attack, in the manner of DDN (Rony et al. 2019).

Each step takes one pose, and moves along the level set of ΔE in anypose's preconditioned coordinates. The limit on ΔE
shrinks while enough poses are fooled, and grows otherwise.
"""

import math

import torch
from torch import Tensor

from labrig.attacks.anypose.budgets import DenoisedBudget
from labrig.attacks.anypose.metric import apply_pixel_matrices
from labrig.attacks.anypose.scene import SceneModel
from labrig.attacks.augmentation import jitter_frames
from labrig.attacks.goals import Goal
from labrig.attacks.least_light.settings import MAX_DELTA_E, MIN_DELTA_E, LeastLightSettings
from labrig.attacks.objectives import get_goal_classes_and_signs
from labrig.runtime.checkpoint import Checkpointer
from labrig.runtime.optimization import create_step_generator
from labrig.runtime.tensors import crop_center, quantize_batch
from labrig.victims.base import DifferentiableVictim

INITIAL_LIMIT = 0.15
STEP_RATE, FINAL_RATE_FRACTION = 1.0, 0.03  # The first step's ΔE is STEP_RATE times the limit.
INITIAL_LIMIT_RATE, FINAL_LIMIT_RATE = 0.12, 0.01  # The largest change in the limit's logarithm, in one step.
MARGIN_SHARPNESS = 3.0  # Margins are relative to the mean clean margin.
EXPLORATION_FRACTION = 0.15  # The steps that visit every pose. Later ones visit only the poses closest to failing.
MOMENTUM_WEIGHT, VARIANCE_WEIGHT, AVERAGING_WEIGHT = 0.2, 0.01, 0.1
# Adam's is 0.5. A lower one takes larger steps where the gradient is large, and a mean ΔE is least on few pixels.
VARIANCE_EXPONENT = 0.1
PROJECTION_EXPONENT = 0.3
MIN_SEARCH_SCALE, SEARCH_TOLERANCE = 0.25, 1.08
EPSILON = 1e-24


class LeastLightOptimizer:
    def __init__(
        self, scene: SceneModel, victim: DifferentiableVictim, settings: LeastLightSettings, seed: int
    ) -> None:
        self._scene, self._victim, self._settings, self._seed = scene, victim, settings, seed
        self._budget, self._grey = DenoisedBudget(scene), scene.create_grey_patterns(1)
        self._noise_free_frames = [model.predict_without_noise(self._grey) for model in scene.pose_models]
        self._pose_count = len(scene.pose_models)
        self._required_count = math.ceil(settings.pose_fraction * self._pose_count)
        self._objectives = [get_goal_classes_and_signs([Goal()], model, victim) for model in scene.pose_models]
        clean_margins = self._predict_margins(self._grey)
        self._margin_scale = clean_margins.abs().mean().clamp(min=EPSILON)
        self._margins = clean_margins / self._margin_scale - settings.margin
        self._perturbation, self._momentum = torch.zeros_like(self._grey), torch.zeros_like(self._grey)
        self._variance = torch.zeros_like(self._grey[:, :1])
        self._delta_e = torch.zeros_like(self._margins)
        self._last_visits = torch.full((self._pose_count,), -1)
        self._limit = torch.tensor(INITIAL_LIMIT, device=scene.device)
        # Moving averages. The slopes are derivatives with respect to the perturbation's scale.
        self._gradient_norm, self._margin_slope, self._delta_e_slope = (torch.zeros_like(self._limit) for _ in range(3))

    def run(self, checkpointer: Checkpointer) -> tuple[Tensor, float]:
        """Return the perturbation at the least scale that is predicted to succeed, and its predicted ΔE.

        If no scale succeeds, the ΔE is about MAX_DELTA_E. If the victim gave no gradient, it is 0.
        """
        state = {
            "perturbation": self._perturbation,
            "momentum": self._momentum,
            "variance": self._variance,
            "margins": self._margins,
            "delta_e": self._delta_e,
            "last_visits": self._last_visits,
            "limit": self._limit,
            "gradient_norm": self._gradient_norm,
            "margin_slope": self._margin_slope,
            "delta_e_slope": self._delta_e_slope,
        }
        for step in checkpointer.iterate_steps(self._settings.steps, state):
            self._update_perturbation(self._compute_gradient(self._select_pose(step), step), step)
            self._update_limit(step)
        if not self._perturbation.any():
            return self._perturbation, 0.0
        perturbation = self._search_scale() * self._perturbation
        return perturbation, self._predict_delta_e(perturbation)

    def _select_pose(self, step: int) -> int:
        """Return the candidate pose that was visited least recently."""
        is_exploring = step < EXPLORATION_FRACTION * self._settings.steps
        candidates = self._margins.topk(self._pose_count if is_exploring else self._required_count).indices.cpu()
        pose_index = int(candidates[self._last_visits[candidates].argmin()])
        self._last_visits[pose_index] = step
        return pose_index

    def _compute_gradient(self, pose_index: int, step: int) -> Tensor:
        """Return the direction of ascent, and record this pose's margin and ΔE."""
        perturbation = self._perturbation.clone().requires_grad_()
        predicted_change = self._scene.pose_models[pose_index].predict_change(quantize_batch(self._grey + perturbation))
        change = predicted_change.detach().requires_grad_()
        penalty, delta_e = self._budget.compute_penalty(pose_index, change, step)
        logits = self._victim(self._render_frames(pose_index, change, step))
        margin = self._victim.compute_margin(logits, *self._objectives[pose_index]) / self._margin_scale
        self._margins[pose_index] = margin.detach()[0] - self._settings.margin
        self._delta_e[pose_index] = delta_e[0]
        margin_gradient, penalty_gradient = (torch.autograd.grad(term.sum(), change)[0] for term in (margin, penalty))

        margin_gradient /= _update_average(self._gradient_norm, margin_gradient.norm(), step).clamp(min=EPSILON)
        required_margin = self._margins.topk(self._required_count).values.mean()
        margin_gradient *= 2 * torch.sigmoid(MARGIN_SHARPNESS * (required_margin - self._margins[pose_index]))
        margin_slope = _update_average(self._margin_slope, (margin_gradient * change.detach()).sum(), step)
        delta_e_slope = _update_average(self._delta_e_slope, (penalty_gradient * change.detach()).sum(), step)
        tangent_weight = (margin_slope / delta_e_slope.clamp(min=EPSILON)).clamp(min=0)
        used_fraction = (delta_e / self._limit).clamp(max=1)
        change_gradient = margin_gradient - tangent_weight * used_fraction * penalty_gradient
        return torch.autograd.grad(predicted_change, perturbation, change_gradient)[0]

    def _render_frames(self, pose_index: int, change: Tensor, step: int) -> Tensor:
        """The camera's noise is larger than the change, so each step draws new noise of the same local power."""
        pose_model, generator = self._scene.pose_models[pose_index], create_step_generator(self._seed, step)
        signs = 2 * torch.randint(2, change.shape, generator=generator).to(change.device) - 1
        noise = signs * (pose_model.grey_frame - pose_model.reference_frame) / math.sqrt(2)
        frames = (self._noise_free_frames[pose_index] + noise + change).clamp(0, 1)
        if self._settings.jitter:
            return jitter_frames(frames, self._victim.input_size, self._settings.jitter, generator)
        return frames

    def _update_perturbation(self, gradient: Tensor, step: int) -> None:
        to_pattern = self._scene.preconditioner.to_pattern
        gradient = apply_pixel_matrices(to_pattern, gradient)
        momentum = _update_average(self._momentum, gradient, step, MOMENTUM_WEIGHT)
        variance = _update_average(self._variance, gradient.square().mean(1, keepdim=True), step, VARIANCE_WEIGHT)
        relative_variance = (variance + EPSILON) / (variance.mean() + EPSILON)
        direction = momentum / (relative_variance**VARIANCE_EXPONENT * (variance.mean() + EPSILON).sqrt())
        rate = STEP_RATE * self._decay(1, FINAL_RATE_FRACTION, step) * self._limit
        self._perturbation += apply_pixel_matrices(to_pattern, rate * direction)
        self._perturbation.copy_((self._grey + self._perturbation).clamp(0, 1) - self._grey)

    def _update_limit(self, step: int) -> None:
        deciding_margin = self._margins.topk(self._required_count).values[-1]
        rate = self._decay(INITIAL_LIMIT_RATE, FINAL_LIMIT_RATE, step)
        self._limit *= torch.exp(-rate * torch.tanh(MARGIN_SHARPNESS * deciding_margin))
        self._limit.clamp_(MIN_DELTA_E, MAX_DELTA_E)
        recent_poses = self._last_visits.topk(min(step + 1, self._required_count)).indices
        scale = (self._limit / self._delta_e[recent_poses].mean().clamp(min=EPSILON)).clamp(
            max=1
        ) ** PROJECTION_EXPONENT
        self._perturbation *= scale
        self._delta_e *= scale

    def _decay(self, initial: float, final: float, step: int) -> float:
        return final + (initial - final) * math.cos(step / self._settings.steps * math.pi / 2) ** 2

    def _search_scale(self) -> float:
        """Double the scale until it succeeds, and then bisect. A strong pattern clips, so success is not monotonic."""
        max_scale = MAX_DELTA_E / max(self._predict_delta_e(self._perturbation), MIN_DELTA_E)
        low, high = MIN_SEARCH_SCALE, min(1.0, max_scale)
        while not self._is_successful(high):
            if high >= max_scale:
                return high
            low, high = high, min(2 * high, max_scale)
        while high / low > SEARCH_TOLERANCE:
            middle = math.sqrt(low * high)
            low, high = (low, middle) if self._is_successful(middle) else (middle, high)
        return high

    def _is_successful(self, scale: float) -> bool:
        margins = self._predict_margins((self._grey + scale * self._perturbation).clamp(0, 1)) / self._margin_scale
        return int((margins > self._settings.margin).sum()) >= self._required_count

    @torch.no_grad()
    def _predict_margins(self, pattern: Tensor) -> Tensor:
        frames = (crop_center(pose_model(quantize_batch(pattern))) for pose_model in self._scene.pose_models)
        return torch.cat(
            [
                self._victim.compute_margin(self._victim.query_logits(frame), *objective)
                for frame, objective in zip(frames, self._objectives, strict=True)
            ]
        )

    def _predict_delta_e(self, perturbation: Tensor) -> float:
        return float(self._budget.predict_values((self._grey + perturbation).clamp(0, 1)).mean())


def _update_average(average: Tensor, value: Tensor, step: int, min_weight: float = AVERAGING_WEIGHT) -> Tensor:
    """Update an unbiased moving average in place, and return it."""
    return average.lerp_(value, max(min_weight, 1 / (step + 1)))
