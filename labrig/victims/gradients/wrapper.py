"""The base classes of victims whose gradients are replaced."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from labrig.core.hashing import compute_key
from labrig.victims.base import DifferentiableVictim, Prediction, Victim


class VictimWrapper(DifferentiableVictim):
    """Has the outputs and attributes of `victim`. A subclass gives `compute_logits` other gradients."""

    def __init__(self, victim: Victim) -> None:
        self.victim = victim
        self.input_size = getattr(victim, "input_size", self.input_size)
        self.background_label = victim.background_label

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("victim"), name)

    @cached_property
    def fingerprint(self) -> str | None:
        return self.victim.fingerprint and compute_key(self.victim.fingerprint, type(self).__name__)

    def predict(self, frames: Tensor) -> Sequence[Prediction]:
        return self.victim.predict(frames)

    def compute_exact_logits(self, frames: Tensor) -> Tensor:
        return self.victim.query_logits(frames)


class EstimatedGradientVictim(VictimWrapper):
    """The forward pass queries the victim, and the backward pass calls `estimate_gradient`."""

    def compute_logits(self, frames: Tensor) -> Tensor:
        return _EstimatedGradient.apply(frames, self)

    def estimate_gradient(self, frames: Tensor, logit_gradient: Tensor) -> Tensor:
        """Return the gradient of `(logits * logit_gradient).sum()` with respect to `frames`."""
        return torch.zeros_like(frames)


class _EstimatedGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, frames: Tensor, wrapper: EstimatedGradientVictim) -> Tensor:
        context.save_for_backward(frames)
        context.wrapper = wrapper
        return wrapper.victim.query_logits(frames.detach()).clone()

    @staticmethod
    def backward(context: Any, logit_gradient: Tensor) -> tuple[Tensor, None]:
        (frames,) = context.saved_tensors
        gradient, rows = torch.zeros_like(frames), logit_gradient.any(dim=1)
        if rows.any():
            gradient[rows] = context.wrapper.estimate_gradient(frames.detach()[rows], logit_gradient[rows])
        return gradient, None
