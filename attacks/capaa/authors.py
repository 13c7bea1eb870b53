"""The step and stopping rules of the CAPAA authors' released code, where they differ from Algorithm 1."""

import torch
from torch import Tensor

from labrig.attacks.capaa.optimizer import CapaaOptimizer
from labrig.metrics.delta_e import compute_delta_e
from labrig.runtime.checkpoint import Checkpointer
from labrig.runtime.tensors import broadcast_per_image, normalize_l2, quantize_batch
from labrig.victims.base import DifferentiableVictim

FINAL_STEP_SIZE = 0.2
MAX_FINAL_STEP_COUNT = 1000  # The authors' loop has no limit, and never ends if d_thr is below the camera's noise.


class AuthorsOptimizer(CapaaOptimizer):
    def run(self, checkpointer: Checkpointer) -> Tensor:
        """Return the last iterate, forced under d_thr if it is over. Otherwise prefer the last success."""
        last_successes = super().run(checkpointer)
        with torch.no_grad():
            delta_e, _ = self._compute_stealth(self._pose_model.predict_without_noise(quantize_batch(self._patterns)))
        self._reduce_delta_e()
        return torch.where(broadcast_per_image(delta_e > self._d_thr), self._patterns, last_successes)

    def _reduce_delta_e(self) -> None:
        """Take stealth steps until no ΔE is over d_thr, whether or not the victims stay fooled."""
        weight = self._gradient_weight if len(self._victims) > 1 else 1.0
        for _ in range(MAX_FINAL_STEP_COUNT):
            patterns = quantize_batch(self._patterns).requires_grad_()
            delta_e, stealth_loss = self._compute_stealth(self._pose_model.predict_without_noise(patterns))
            if not (is_over_threshold := delta_e > self._d_thr).any():
                return
            direction = weight * normalize_l2(torch.autograd.grad(stealth_loss.sum(), patterns)[0])
            step_size = torch.where(is_over_threshold, FINAL_STEP_SIZE, 0.0)
            self._patterns.sub_(broadcast_per_image(step_size) * direction).clamp_(0, 1)

    def _compute_stealth(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """ΔE is over the whole frame, and the loss adds the mean RGB distance, on a scale of 0 to 1."""
        delta_e = compute_delta_e(frames, self._pose_model.grey_frame)
        return delta_e.detach(), delta_e + (frames - self._pose_model.grey_frame).norm(dim=1).mean(dim=(1, 2))

    def _is_fooled(self, victim: DifferentiableVictim, logits: Tensor, classes: Tensor, signs: Tensor) -> Tensor:
        """In an ensemble, a targeted goal needs only a confident top class, which may not be the target."""
        is_fooled = super()._is_fooled(victim, logits, classes, signs)
        if len(self._victims) == 1:
            return is_fooled
        return torch.where(signs > 0, logits.softmax(1).amax(dim=1) >= self._settings.p_thr, is_fooled)

    def _update_best(self, patterns: Tensor, delta_e: Tensor, is_success: Tensor, meets_threshold: Tensor) -> None:
        """Each success overwrites the one before, whatever its ΔE."""
        self._best_patterns.copy_(torch.where(broadcast_per_image(is_success), patterns, self._best_patterns))
        self._has_succeeded |= is_success

    def _get_step_multiplier(self, iteration: int, delta_e: Tensor) -> Tensor:
        return torch.ones_like(delta_e)

    def _apply_step(self, gradient: Tensor, step_size: Tensor) -> None:
        """Attention is applied after the normalisation, so it also shortens the step."""
        direction = self._gradient_weight * normalize_l2(gradient)
        self._patterns.sub_(broadcast_per_image(step_size) * direction).clamp_(0, 1)
