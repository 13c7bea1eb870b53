"""CAPAA's Algorithm 1."""

from collections.abc import Sequence

import torch
from torch import Tensor

from labrig.attacks.capaa.settings import CapaaSettings
from labrig.attacks.goals import Goal
from labrig.attacks.objectives import gather_class_values, get_goal_classes_and_signs
from labrig.calibration.surrogates.pose_model import PoseModel
from labrig.metrics.delta_e import compute_delta_e
from labrig.runtime.checkpoint import Checkpointer
from labrig.runtime.tensors import broadcast_per_image, crop_center, normalize_l2, quantize_batch
from labrig.victims.attention import compute_attention_map
from labrig.victims.base import DifferentiableVictim

PAPER_ITERATION_COUNT = 200
RAMP_FRACTION = 0.75  # The fraction of the iterations after which ΔE should have reached d_thr.
TEMPERATURE_STAGE_COUNT = 5  # T = 1 + iteration // 40 over the paper's 200 iterations.

type GroupObjective = tuple[Tensor, Tensor, Tensor]  # Stealth loss, adversarial loss, and which goals use the first.


class CapaaOptimizer:
    def __init__(
        self,
        pose_model: PoseModel,
        victims: Sequence[DifferentiableVictim],
        goals: Sequence[Goal],
        settings: CapaaSettings,
        uses_attention: bool = True,
        uses_raw_logit: bool = False,
    ) -> None:
        self._pose_model, self._victims, self._settings = pose_model, victims, settings
        self._uses_raw_logit = uses_raw_logit
        self._gradient_weight = (
            self._compute_attention() if uses_attention else torch.ones((), device=pose_model.device)
        )
        self._objectives = [get_goal_classes_and_signs(goals, pose_model, victim) for victim in victims]
        self._d_thr = torch.tensor([goal.d_thr for goal in goals], device=pose_model.device)
        self._patterns = pose_model.create_grey_patterns(len(goals))
        self._best_patterns = self._patterns.clone()
        self._best_delta_e = torch.full_like(self._d_thr, torch.inf)
        self._has_succeeded = torch.zeros_like(self._d_thr, dtype=torch.bool)

    def run(self, checkpointer: Checkpointer) -> Tensor:
        """Return, for each goal, the lowest-ΔE success with ΔE ≥ d_thr, or the last success, or the last iterate."""
        state = {
            "patterns": self._patterns,
            "best_patterns": self._best_patterns,
            "best_delta_e": self._best_delta_e,
            "has_succeeded": self._has_succeeded,
        }
        for iteration in checkpointer.iterate_steps(self._settings.iterations, state):
            self._run_iteration(iteration)
        return torch.where(broadcast_per_image(self._has_succeeded), self._best_patterns, self._patterns)

    def compute_gradient(self, patterns: Tensor, objectives: Sequence[GroupObjective]) -> Tensor:
        """Return each pattern's gradient of its stealth loss or its adversarial loss, in one backward pass."""
        terms = []
        for stealth_loss, adversarial_loss, is_stealth_step in objectives:
            # On a CPU the test needs no synchronisation, and it skips the victims' backward pass.
            if patterns.is_cpu and is_stealth_step.all():
                terms.append(stealth_loss)
            else:
                terms.append(torch.where(is_stealth_step, stealth_loss, adversarial_loss))
        return torch.autograd.grad(torch.cat(terms).sum(), patterns)[0]

    def _run_iteration(self, iteration: int) -> None:
        patterns = quantize_batch(self._patterns).requires_grad_()
        frames = self._pose_model.predict_without_noise(patterns)
        delta_e, stealth_loss = self._compute_stealth(frames)
        meets_threshold = delta_e >= self._d_thr
        temperature = 1 + iteration * TEMPERATURE_STAGE_COUNT // self._settings.iterations
        is_success, objectives = torch.zeros_like(meets_threshold), []
        for rows in self.group_goals(meets_threshold):
            adversarial_loss, is_success[rows] = self._compute_adversarial_loss(frames, rows, temperature)
            objectives.append((stealth_loss[rows], adversarial_loss, is_success[rows] & meets_threshold[rows]))
        is_stealth_step = is_success & meets_threshold
        self._update_best(patterns.detach(), delta_e, is_success, is_stealth_step)

        adversarial_step = self._settings.adversarial_step * self._get_step_multiplier(iteration, delta_e)
        step_size = torch.where(is_stealth_step, self._settings.stealth_step, adversarial_step)
        self._apply_step(self.compute_gradient(patterns, objectives), step_size)

    def group_goals(self, meets_threshold: Tensor) -> list[Tensor]:
        """Return the goal indices of each forward pass. On a CPU, a goal that may take a stealth step has its own."""
        indices = torch.arange(len(meets_threshold), device=meets_threshold.device)
        if not indices.is_cpu:
            return [indices]
        return [rows for rows in (indices[~meets_threshold], *indices[meets_threshold].split(1)) if len(rows)]

    def _compute_stealth(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Return each goal's detached ΔE, and the loss that a stealth step lowers."""
        delta_e = compute_delta_e(crop_center(frames), crop_center(self._pose_model.grey_frame))
        return delta_e.detach(), delta_e

    def _compute_adversarial_loss(self, frames: Tensor, rows: Tensor, temperature: int) -> tuple[Tensor, Tensor]:
        """Return the loss (Eqs. 6 and 7) of each goal in `rows`, and whether it fools every victim."""
        frames = frames[rows]
        loss, is_success = frames.new_zeros(len(rows)), frames.new_ones(len(rows), dtype=torch.bool)
        for victim, (all_classes, all_signs) in zip(self._victims, self._objectives, strict=True):
            classes, signs = all_classes[rows], all_signs[rows]
            scores = logits = victim(frames)
            if not self._uses_raw_logit:
                scores = torch.where(signs[:, None] > 0, (logits / temperature).log_softmax(1), logits)
            loss = loss - signs * gather_class_values(scores, classes) / len(self._victims)
            is_success &= self._is_fooled(victim, logits, classes, signs)
        return loss, is_success

    def _is_fooled(self, victim: DifferentiableVictim, logits: Tensor, classes: Tensor, signs: Tensor) -> Tensor:
        is_confident = gather_class_values(logits.softmax(1), classes) >= self._settings.p_thr
        return (victim.compute_margin(logits, classes, signs) > 0) & (is_confident | (signs < 0))

    def _apply_step(self, gradient: Tensor, step_size: Tensor) -> None:
        direction = normalize_l2(self._gradient_weight * gradient)
        self._patterns.sub_(broadcast_per_image(step_size) * direction).clamp_(0, 1)

    def _update_best(self, patterns: Tensor, delta_e: Tensor, is_success: Tensor, meets_threshold: Tensor) -> None:
        is_best = meets_threshold & (delta_e < self._best_delta_e)
        is_kept = is_best | (is_success & self._best_delta_e.isinf())
        self._best_patterns.copy_(torch.where(broadcast_per_image(is_kept), patterns, self._best_patterns))
        self._best_delta_e.copy_(torch.where(is_best, delta_e, self._best_delta_e))
        self._has_succeeded |= is_success

    def _get_step_multiplier(self, iteration: int, delta_e: Tensor) -> Tensor:
        """While ΔE is below its linear ramp to `d_thr`, multiply `adversarial_step` by max(1, 200 / iterations)."""
        ramp = self._d_thr * min(1.0, iteration / self._settings.iterations / RAMP_FRACTION)
        return torch.where(delta_e < ramp, max(1.0, PAPER_ITERATION_COUNT / self._settings.iterations), 1.0)

    def _compute_attention(self) -> Tensor:
        maps = [compute_attention_map(victim, self._pose_model.grey_image) for victim in self._victims]
        weight = self._pose_model.map_to_projector(torch.stack(maps).mean(dim=0))
        # Grad-CAM++ can be zero everywhere, which would cancel every step and leave the pattern grey.
        return weight if weight.max() > 0 else torch.ones_like(weight)
