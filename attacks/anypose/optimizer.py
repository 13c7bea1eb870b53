"""anypose's optimisation loop.

Each step takes one pose. The penalty's weight is the one that makes the gradient tangent to the budget. Adam steps in
the preconditioner's coordinates, and the perturbation is then scaled back towards the budget.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from labrig.attacks.anypose.budgets import BUDGETS
from labrig.attacks.anypose.conditions import ConditionSampler
from labrig.attacks.anypose.gradients import TARGET_MARGIN, AdversarialObjective
from labrig.attacks.anypose.metric import apply_pixel_matrices
from labrig.attacks.anypose.scene import SceneModel
from labrig.attacks.anypose.settings import AnyposeSettings
from labrig.attacks.goals import Goal
from labrig.core.images import GREY_LEVEL
from labrig.runtime.checkpoint import Checkpointer
from labrig.runtime.optimization import create_step_generator
from labrig.runtime.tensors import blur_batch, broadcast_per_image, quantize_batch
from labrig.victims.base import DifferentiableVictim

MIN_START_LIMIT = 0.01
RATE_SCALE = 12.0  # A step's ΔE is `rate` times this, times the mean ΔE that the budget allows.
MAX_RATE_DELTA_E = 3.0
FINAL_RATE_FRACTION = 0.03
MOMENTUM_WEIGHT, VARIANCE_WEIGHT = 0.2, 0.01
NORM_AVERAGING_WEIGHT, SLOPE_AVERAGING_WEIGHT = 0.15, 0.1
TRANSFER_GRADIENT_SIGMA_PX = 1.0  # Fine detail is specific to one network.
LEAST_BUDGET_DECREASE, LEAST_BUDGET_INCREASE = 0.8, 1.1
MIN_PROJECTION_RATIO, PROJECTION_EXPONENT = 0.5, 0.3
EXTRAPOLATED_POSE_VISITS = 3  # In each cycle.


class AnyposeOptimizer:
    """Each goal's limit on `settings.measure` comes from `limits`, or with `keeps_delta_e` from its `start` pattern."""

    def __init__(
        self,
        scene: SceneModel,
        victims: Sequence[DifferentiableVictim],
        goals: Sequence[Goal],
        settings: AnyposeSettings,
        seed: int,
        start: Tensor | None = None,
        keeps_delta_e: bool = False,
        limits: Sequence[float] | None = None,
    ) -> None:
        self._scene, self._settings, self._seed = scene, settings, seed
        self._budget, self._conditions = BUDGETS[settings.measure](scene), ConditionSampler(scene, settings)
        self._objective = AdversarialObjective(scene, self._conditions, victims, goals, settings.transfer)
        repeated_poses = self._conditions.extrapolated_pose_indices * (EXTRAPOLATED_POSE_VISITS - 1)
        self._cycle_poses = [*range(len(scene.pose_models)), *repeated_poses]
        self._grey = scene.create_grey_patterns(1)
        self._perturbation = (scene.create_grey_patterns(len(goals)) if start is None else start) - self._grey
        self._momentum, self._variance = (
            torch.zeros_like(self._perturbation),
            torch.zeros_like(self._perturbation[:, :1]),
        )
        self._values = torch.zeros(len(scene.pose_models), len(goals), device=scene.device)  # The budget's, by pose.
        if start is not None:
            self._values = self._budget.predict_values(start)
        limits = limits or [settings.get_limit(goal.target is not None, scene.noise_floor) for goal in goals]
        self._limits = torch.tensor(list(map(self._budget.convert_limit, limits)), device=scene.device)
        if keeps_delta_e:
            self._limits = self._values.mean(dim=0).clamp(min=MIN_START_LIMIT)
        # For each goal. The slopes are moving averages of derivatives with respect to the perturbation's scale.
        self._update_counts, self._gradient_norm, self._adversarial_slope, self._penalty_slope = (
            torch.zeros(len(goals), device=scene.device) for _ in range(4)
        )

    def run(self, checkpointer: Checkpointer) -> Tensor:
        state = {
            "perturbation": self._perturbation,
            "momentum": self._momentum,
            "variance": self._variance,
            "margins": self._objective.margins,
            "credits": self._objective.credits,
            "values": self._values,
            "limits": self._limits,
            "update_counts": self._update_counts,
            "gradient_norm": self._gradient_norm,
            "adversarial_slope": self._adversarial_slope,
            "penalty_slope": self._penalty_slope,
        }
        for step in checkpointer.iterate_steps(self._settings.steps, state):
            self._run_step(step)
        return self._budget.rescale_to_limits(self._perturbation, self._limits)

    def _run_step(self, step: int) -> None:
        cycle, position = divmod(step, len(self._cycle_poses))
        order = torch.randperm(len(self._cycle_poses), generator=create_step_generator(self._seed + 1, cycle))
        pose_index = self._cycle_poses[order[position]]
        if self._settings.budget == "least" and position == 0 and cycle > 1:
            holds_everywhere = self._objective.margins.amin(dim=(0, 1)) > TARGET_MARGIN / 2
            self._limits *= torch.where(holds_everywhere, LEAST_BUDGET_DECREASE, LEAST_BUDGET_INCREASE)
        is_selected = self._objective.select_cells(pose_index)
        rows = torch.arange(len(self._limits), device=self._scene.device)
        if len(rows := rows if is_selected is None else rows[is_selected.any(dim=0)]):
            self._update_counts[rows] += 1
            self._update_perturbation(rows, self._compute_gradient(pose_index, rows, is_selected, step), step)
        self._project_to_budget()

    def _compute_gradient(self, pose_index: int, rows: Tensor, is_selected: Tensor | None, step: int) -> Tensor:
        """Return the gradient for the goals in `rows`, and record their values of the budget at this pose."""
        generator, perturbation = create_step_generator(self._seed, step), self._perturbation[rows].requires_grad_()
        patterns = self._conditions.shift_patterns(quantize_batch(self._grey + perturbation), generator)
        predicted_change = self._scene.pose_models[pose_index].predict_change(patterns)
        change = predicted_change.detach().requires_grad_()
        penalty, values = self._budget.compute_penalty(pose_index, change, step // len(self._cycle_poses))
        gain, offset = (term.expand_as(self._limits)[rows] for term in self._budget.get_correction())
        self._values[pose_index, rows] = gain * values + offset
        (penalty_gradient,) = torch.autograd.grad(penalty.sum(), change)
        corrected_change = change + self._scene.residuals[pose_index][rows] if self._scene.residuals else change
        adversarial_gradient = self._objective.compute_gradient(
            pose_index, corrected_change, rows, is_selected, generator
        )
        change_gradient = self._combine_gradients(rows, adversarial_gradient, penalty_gradient, change)
        (gradient,) = torch.autograd.grad(predicted_change, perturbation, change_gradient)
        return blur_batch(gradient, TRANSFER_GRADIENT_SIGMA_PX) if self._settings.transfer else gradient

    @torch.no_grad()
    def _combine_gradients(self, rows: Tensor, adversarial: Tensor, penalty: Tensor, change: Tensor) -> Tensor:
        # Without this normalisation, the large early gradients would dominate Adam's second moment and stall it.
        norm = self._update_average(
            self._gradient_norm, rows, adversarial.flatten(1).norm(dim=1), NORM_AVERAGING_WEIGHT
        )
        adversarial = adversarial / broadcast_per_image(norm.clamp(min=1e-12))
        adversarial_slope, penalty_slope = (
            self._update_average(average, rows, (gradient * change).sum(dim=(1, 2, 3)), SLOPE_AVERAGING_WEIGHT)
            for average, gradient in ((self._adversarial_slope, -adversarial), (self._penalty_slope, penalty))
        )
        tangent_weight = (adversarial_slope / penalty_slope.clamp(min=1e-6)).clamp(min=0)
        used_fraction = (self._values.mean(dim=0) / self._limits.clamp(min=1e-6)).clamp(0, 1)[rows]
        return adversarial + broadcast_per_image(tangent_weight * used_fraction) * penalty

    def _update_perturbation(self, rows: Tensor, gradient: Tensor, step: int) -> None:
        """Adam, with one second moment for a pixel's three channels, so that the step keeps the gradient's colour."""
        preconditioner, limits = self._scene.preconditioner, self._limits[rows]
        gradient = apply_pixel_matrices(preconditioner.to_pattern, gradient)
        momentum = self._update_average(self._momentum, rows, gradient, MOMENTUM_WEIGHT)
        variance = self._update_average(self._variance, rows, gradient.square().mean(1, keepdim=True), VARIANCE_WEIGHT)
        cosine_decay = math.cos(step / self._settings.steps * math.pi / 2) ** 2
        rate = RATE_SCALE * self._settings.rate * (FINAL_RATE_FRACTION + (1 - FINAL_RATE_FRACTION) * cosine_decay)
        step_sizes = broadcast_per_image(rate * self._budget.estimate_mean_delta_e(limits).clamp(max=MAX_RATE_DELTA_E))
        update = apply_pixel_matrices(preconditioner.to_pattern, step_sizes * momentum * (variance + 1e-24).rsqrt())
        perturbation = self._perturbation[rows] - update
        if self._budget.max_pixel_ratio:
            squared_delta_e = (
                apply_pixel_matrices(preconditioner.from_pattern, perturbation).square().sum(1, keepdim=True)
            )
            max_delta_e = broadcast_per_image(self._budget.max_pixel_ratio * limits)
            perturbation *= (max_delta_e * (squared_delta_e + 1e-12).rsqrt()).clamp(max=1)
        self._perturbation[rows] = perturbation.clamp(-GREY_LEVEL / 255, 1 - GREY_LEVEL / 255)

    def _update_average(self, averages: Tensor, rows: Tensor, values: Tensor, min_weight: float) -> Tensor:
        """Update `rows` of an unbiased moving average in place, and return them."""
        weights = (1 / self._update_counts[rows]).clamp(min=min_weight).view(-1, *[1] * (values.ndim - 1))
        averages[rows] = updated = averages[rows].lerp(values, weights)
        return updated

    def _project_to_budget(self) -> None:
        ratio = self._limits / self._values.mean(dim=0).clamp(min=1e-6)
        scale = ratio.clamp(MIN_PROJECTION_RATIO, 1) ** PROJECTION_EXPONENT
        self._perturbation *= broadcast_per_image(scale)
        self._values *= scale**self._budget.scale_exponent
