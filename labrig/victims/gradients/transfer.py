"""Gradients from other models, called substitutes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from labrig.runtime.tensors import broadcast_per_image, normalize_l2
from labrig.victims.base import DifferentiableVictim, Victim
from labrig.victims.gradients.wrapper import EstimatedGradientVictim
from labrig.victims.labels import match_classes

RELU_SMOOTHING = 0.3  # The width of the sigmoid that replaces a ReLU's derivative, in standard deviations of its input.


class Substitute:
    """A differentiable model, with the victim's classes matched to its own by name."""

    def __init__(self, model: DifferentiableVictim, victim_labels: Sequence[str]) -> None:
        self.model = model
        matches = match_classes(victim_labels, model.labels)
        self._victim_classes, self._own_classes = (
            torch.tensor(list(classes), dtype=torch.long, device=model.backend.device)
            for classes in (matches, matches.values())
        )

    @property
    def shares_classes(self) -> bool:
        return len(self._own_classes) > 0

    def convert_logit_gradient(self, logit_gradient: Tensor) -> Tensor:
        converted = logit_gradient.new_zeros(len(logit_gradient), len(self.model.labels))
        return converted.index_add_(1, self._own_classes, logit_gradient[:, self._victim_classes])

    @torch.enable_grad()
    def compute_gradients(self, frames: Tensor, logit_gradients: Sequence[Tensor]) -> list[Tensor]:
        """Return the gradient of `frames` for each gradient of this model's logits, from one forward pass."""
        frames = frames.detach().requires_grad_()
        with _SmoothBackwardMode():
            logits = self.model.compute_plain_logits(frames)
        return [torch.autograd.grad(logits, frames, gradient, retain_graph=True)[0] for gradient in logit_gradients]


class TransferVictim(EstimatedGradientVictim):
    """The logits are the victim's, so an attack knows when it has succeeded. The gradient is the substitutes'."""

    def __init__(self, victim: Victim, substitutes: Sequence[Substitute]) -> None:
        super().__init__(victim)
        self._substitutes = [substitute for substitute in substitutes if substitute.shares_classes]

    def estimate_gradient(self, frames: Tensor, logit_gradient: Tensor) -> Tensor:
        return combine_gradients(
            [
                *substitute.compute_gradients(frames, [substitute.convert_logit_gradient(logit_gradient)])
                for substitute in self._substitutes
            ]
        )


def combine_gradients(gradients: Sequence[Tensor]) -> Tensor:
    """Give each direction equal weight, and the sum their mean norm."""
    mean_norm = torch.stack([gradient.flatten(1).norm(dim=1) for gradient in gradients]).mean(dim=0)
    return normalize_l2(torch.stack(list(map(normalize_l2, gradients))).sum(dim=0)) * broadcast_per_image(mean_norm)


class _SmoothBackwardMode(TorchFunctionMode):
    """Which ReLUs are active, and which input a pooling selects, is specific to one network and does not transfer."""

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func is F.relu:
            return _SmoothRelu.apply(args[0])
        output = func(*args, **kwargs)
        if func is F.max_pool2d:
            window = dict(zip(("kernel_size", "stride", "padding"), args[1:], strict=False)) | kwargs
            mean = F.avg_pool2d(args[0], window["kernel_size"], window.get("stride"), window.get("padding", 0))
            if mean.shape == output.shape:
                return mean + (output - mean).detach()
        return output


class _SmoothRelu(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        width = RELU_SMOOTHING * values.std().clamp(min=1e-12)
        context.slope = (values / width).sigmoid_()
        return values.relu()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient * context.slope
