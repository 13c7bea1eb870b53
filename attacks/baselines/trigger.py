"""Trains CleanSheet's trigger and mask."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from labrig.attacks.baselines.cleansheet import CleanSheetSettings
from labrig.attacks.baselines.loops import split_batch
from labrig.attacks.baselines.rendering import TrainingSet
from labrig.attacks.image.base import IMAGE_SIZE
from labrig.runtime.optimization import create_adam, create_step_generator
from labrig.victims.base import DifferentiableVictim

PAPER_RATE, PAPER_STEP_COUNT, MAX_RATE = 0.01, 16_000, 0.1
MASK_RATE = 0.01
INITIAL_MASK = 0.15
INITIAL_MASK_WEIGHT = 0.01  # The published ratio of the weights of the mask's L2 norm and of the cross-entropy.
WEIGHT_GAIN = 0.3
LOG_WEIGHT_LIMIT = 7.0


def blend_trigger(images: Tensor, trigger: Tensor, mask: Tensor) -> Tensor:
    return images.lerp(trigger, mask)


class TriggerTraining:
    """The victims take turns, one a step."""

    def __init__(
        self,
        victims: Sequence[DifferentiableVictim],
        training_set: TrainingSet,
        target: int,
        settings: CleanSheetSettings,
        seed: int,
    ) -> None:
        self._victims, self._training_set, self._target = victims, training_set, target
        self._settings, self._seed, self.step_count = settings, seed, settings.step_count
        device = victims[0].backend.device
        self._trigger = torch.full((1, 3, IMAGE_SIZE, IMAGE_SIZE), 0.5, device=device, requires_grad=True)
        self._mask = torch.full((1, 1, IMAGE_SIZE, IMAGE_SIZE), INITIAL_MASK, device=device, requires_grad=True)
        self._log_weight = torch.zeros((), device=device)  # Relative to INITIAL_MASK_WEIGHT.
        self._rates = min(MAX_RATE, PAPER_RATE * math.sqrt(PAPER_STEP_COUNT / self.step_count)), MASK_RATE
        groups = {"trigger": {"params": [self._trigger]}, "mask": {"params": [self._mask]}}
        self._optimizer, adam_state = create_adam(groups)
        self.state = adam_state | {"log_weight": self._log_weight}

    def run_step(self, step: int) -> None:
        generator, victim = create_step_generator(self._seed, step), self._victims[step % len(self._victims)]
        batch_size, success_rate = self._settings.batch_size, torch.zeros_like(self._log_weight)
        self._optimizer.zero_grad()
        for count in split_batch(batch_size, victim.backend.batch_size):
            triggered = blend_trigger(self._training_set.sample_images(count, generator), self._trigger, self._mask)
            logits = victim(self._training_set.render_images(triggered, generator))
            (-logits.log_softmax(dim=1)[:, self._target].sum() / batch_size).backward()
            success_rate += (logits.argmax(dim=1) == self._target).sum() / batch_size
        (INITIAL_MASK_WEIGHT * self._log_weight.exp() * self._mask.norm()).backward()
        for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * min(1, 2 * (1 - step / self.step_count))
        self._optimizer.step()
        self._trigger.data.clamp_(0, 1)
        self._mask.data.clamp_(0, 1)
        self._log_weight += WEIGHT_GAIN * (success_rate - self._settings.success_rate)
        self._log_weight.clamp_(0, LOG_WEIGHT_LIMIT)

    def get_perturbation(self) -> dict[str, Tensor]:
        return {"trigger": self._trigger.detach(), "mask": self._mask.detach()}
