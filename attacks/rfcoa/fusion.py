"""Adversarial feature fusion (Eqs. 4 to 10), in the paper's variant and in ours."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from labrig.attacks.objectives import gather_class_values
from labrig.attacks.rfcoa.autoencoder import Autoencoder
from labrig.attacks.rfcoa.constraints import VisibilityConstraints
from labrig.attacks.rfcoa.settings import RfcoaSettings
from labrig.attacks.rfcoa.views import create_random_view
from labrig.runtime.checkpoint import Checkpointer
from labrig.runtime.optimization import create_adam, create_step_generator
from labrig.runtime.tensors import blur_batch, normalize_l2
from labrig.victims.base import DifferentiableVictim

TARGET_WEIGHT, CLEAN_WEIGHT, AREA_WEIGHT, VARIATION_WEIGHT = 5, 2, 0.005, 0.002  # w1 to w4
MASK_LOSS_SCALE = 0.003  # Relative to an adversarial gradient of unit length.
INITIAL_MASK = 0.15
ADAM_BETAS = (0.8, 0.99)
PAPER_STEP_COUNT = 1500
PAPER_RATES = (0.04, 0.002, 0.0)  # For α, the mask and the residual.

EXTENDED_RATES = (0.15, 0.04, 0.012)
RESIDUAL_SIGMA_PX = 0.8
DECODE_INTERVAL, DECODE_FRACTION = 14, 0.5
TARGET_LOGIT_WEIGHT = 0.5


class PaperFusion:
    """Crafts 224 px `images`, each with its own target and the latent of that target's `features`."""

    def __init__(
        self,
        images: Tensor,
        features: Tensor,
        targets: Tensor,
        autoencoder: Autoencoder,
        victims: Sequence[DifferentiableVictim],
        settings: RfcoaSettings,
        seed: int,
    ) -> None:
        self._images, self._features, self._targets = images, features, targets
        self._autoencoder, self._victims, self._settings, self._seed = autoencoder, victims, settings, seed
        with torch.no_grad():
            self._clean_labels = [victim(images).argmax(dim=1) for victim in victims]
        self._clean_latents = self._suppress_predictive_features()
        self._constraints = VisibilityConstraints(images, victims, settings)
        self._alpha = torch.ones_like(features).requires_grad_()
        self._mask = torch.full(images.shape, INITIAL_MASK, device=images.device, requires_grad=True)
        # Detail that the decoder cannot represent. The paper's variant leaves it at zero.
        self._residual = torch.zeros(images.shape, device=images.device, requires_grad=self._get_rates()[-1] > 0)
        parameters = {"alpha": self._alpha, "mask": self._mask, "residual": self._residual}
        self._optimizer, self._adam_state = create_adam(
            {name: {"params": [parameter], "betas": ADAM_BETAS} for name, parameter in parameters.items()}
        )
        self._decoded = torch.zeros_like(images).requires_grad_()
        self._accumulated_gradient = torch.zeros_like(images)  # Of `_decoded`, since the decoder last ran.

    def run(self, checkpointer: Checkpointer) -> Tensor:
        state = {
            **self._adam_state,
            "decoded": self._decoded,
            "accumulated_gradient": self._accumulated_gradient,
            "constraint_weights": self._constraints.weights,
        }
        for step in checkpointer.iterate_steps(self._settings.fusion_steps, state):
            self._run_step(step)
        change = self._constraints.rescale_change(self._blend_images().detach() - self._images)
        return (self._images + self._settings.tau * change).clamp(0, 1)

    def _get_rates(self) -> Sequence[float]:
        return [rate * math.sqrt(PAPER_STEP_COUNT / self._settings.fusion_steps) for rate in PAPER_RATES]

    def _should_decode(self, step: int) -> bool:
        return True

    def _compute_loss(self, victim_index: int, crafted: Tensor, step: int, generator: torch.Generator) -> Tensor:
        logits = self._victims[victim_index](crafted)
        target_loss = F.cross_entropy(logits, self._targets, reduction="sum")
        clean_loss = F.cross_entropy(logits, self._clean_labels[victim_index], reduction="sum")
        return TARGET_WEIGHT * target_loss - CLEAN_WEIGHT * clean_loss

    def _run_step(self, step: int) -> None:
        self._optimizer.zero_grad()
        if self._should_decode(step):
            self._run_decoder(backpropagates=step > 0)
        blended = self._blend_images()
        gradient = self._compute_image_gradient(blended.detach().requires_grad_(), step)
        total_variation = sum(self._mask.diff(dim=axis).abs().sum() for axis in (2, 3))
        mask_loss = AREA_WEIGHT * self._mask.sum() + VARIATION_WEIGHT * total_variation
        self._decoded.grad = None
        ((blended * gradient).sum() + MASK_LOSS_SCALE * mask_loss).backward()
        annealing = min(1.0, 0.1 + 2 * (1 - step / self._settings.fusion_steps))
        for group, rate in zip(self._optimizer.param_groups, self._get_rates(), strict=True):
            group["lr"] = rate * annealing
        self._optimizer.step()
        with torch.no_grad():
            assert self._decoded.grad is not None
            self._accumulated_gradient += self._decoded.grad
            self._mask.clamp_(0, 1)

    def _run_decoder(self, backpropagates: bool) -> None:
        """Update the decoded image, and carry the accumulated gradient back to α."""
        with torch.set_grad_enabled(backpropagates):
            decoded = self._autoencoder.decode_latents(self._alpha * self._features + self._clean_latents)
        if backpropagates:
            decoded.backward(self._accumulated_gradient)
        self._decoded.data.copy_(decoded)
        self._accumulated_gradient.zero_()

    def _blend_images(self) -> Tensor:
        blended = self._images + self._mask * (self._decoded - self._images)
        return (blended + blur_batch(self._residual, RESIDUAL_SIGMA_PX)).clamp(0, 1)

    def _compute_image_gradient(self, crafted: Tensor, step: int) -> Tensor:
        gradient, generator = torch.zeros_like(crafted), create_step_generator(self._seed, step)
        for victim_index in range(len(self._victims)):
            gradient += torch.autograd.grad(self._compute_loss(victim_index, crafted, step, generator), crafted)[0]
        gradient = normalize_l2(gradient)
        self._constraints.add_gradients(gradient, crafted)
        return gradient

    def _suppress_predictive_features(self) -> Tensor:
        """Return the images' latents, attenuated where the clean labels' loss is sensitive to them (Eqs. 4 and 5)."""
        latents = self._autoencoder.encode_images(self._images).requires_grad_()
        decoded = self._autoencoder.decode_latents(latents)
        losses = [
            F.cross_entropy(victim(decoded), labels, reduction="sum")
            for victim, labels in zip(self._victims, self._clean_labels, strict=True)
        ]
        saliency = torch.autograd.grad(losses, latents)[0].abs()
        std, mean = torch.std_mean(saliency, dim=(1, 2, 3), keepdim=True)
        return (1 - ((saliency - mean) / (std + 1e-12)).sigmoid()) * latents.detach()


class ExtendedFusion(PaperFusion):
    """Our variant: adds random views, a target-logit loss and a free residual, and rarely runs the decoder."""

    def _get_rates(self) -> Sequence[float]:
        return EXTENDED_RATES

    def _should_decode(self, step: int) -> bool:
        """The decoder costs more than all the victims together."""
        return step % DECODE_INTERVAL == 0 and step / self._settings.fusion_steps < DECODE_FRACTION

    def _compute_loss(self, victim_index: int, crafted: Tensor, step: int, generator: torch.Generator) -> Tensor:
        """The logit does not saturate, which helps transfer. Cross-entropy weights the victims not yet fooled."""
        victim = self._victims[victim_index]
        view = create_random_view(crafted, victim.input_size, self._settings.min_scale, step + victim_index, generator)
        logits = victim(view)
        cross_entropy = F.cross_entropy(logits, self._targets, reduction="sum")
        return cross_entropy - TARGET_LOGIT_WEIGHT * gather_class_values(logits, self._targets).sum()


FUSION_VARIANTS = {"paper": PaperFusion, "ours": ExtendedFusion}
