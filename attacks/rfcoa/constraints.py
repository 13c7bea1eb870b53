"""Holds a crafted image's SSIM and LPIPS at their limits. This replaces the paper's w5, which suits its autoencoder."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from labrig.attacks.rfcoa.settings import LPIPS_TRUNK, RfcoaSettings
from labrig.metrics.lpips import LpipsDistance, load_trunk
from labrig.metrics.ssim import compute_ssim
from labrig.runtime.tensors import broadcast_per_image, normalize_l2, quantize_batch

INITIAL_WEIGHT = 0.25
MAX_USAGE, USAGE_EXPONENT = 1.5, 3
CONTROLLER_GAIN, MIN_LOG_WEIGHT_STEP, MAX_LOG_WEIGHT_STEP = 0.5, -0.05, 0.15
RESCALE_ITERATION_COUNT, RESCALE_TARGET_USAGE, MAX_RESCALE_RATIO = 3, 0.995, 1.05


class VisibilityConstraints:
    def __init__(self, images: Tensor, victims: Sequence[Any], settings: RfcoaSettings) -> None:
        self._images = images
        # Each function returns the fraction of its limit that each image uses.
        self._usage_functions: list[Callable[[Tensor], Tensor]] = [
            lambda crafted: (1 - compute_ssim(crafted, images)) / (1 - settings.ssim)
        ]
        if settings.lpips:
            vgg = victims[settings.classifiers.index(LPIPS_TRUNK)]
            lpips = LpipsDistance(vgg.network.features, images, vgg.backend.dtype)
            self._usage_functions.append(lambda crafted: lpips(crafted) / settings.lpips)
        if settings.lpips_alex:
            alexnet_lpips = LpipsDistance(load_trunk("alex", images.device), images, trunk_name="alex")
            self._usage_functions.append(lambda crafted: alexnet_lpips(crafted) / settings.lpips_alex)
        self.weights = torch.full((len(self._usage_functions), len(images)), INITIAL_WEIGHT, device=images.device)

    def add_gradients(self, gradient: Tensor, crafted: Tensor) -> None:
        """Add each constraint's weighted unit gradient to `gradient`, and update the weights towards a usage of 1."""
        for weight, compute_usage in zip(self.weights, self._usage_functions, strict=True):
            usage = compute_usage(crafted)
            direction = normalize_l2(torch.autograd.grad(usage.sum(), crafted)[0])
            usage = usage.detach()
            gradient += broadcast_per_image(weight * usage.clamp(max=MAX_USAGE) ** USAGE_EXPONENT) * direction
            weight *= (CONTROLLER_GAIN * (usage - 1)).clamp(MIN_LOG_WEIGHT_STEP, MAX_LOG_WEIGHT_STEP).exp()

    @torch.no_grad()
    def rescale_change(self, change: Tensor) -> Tensor:
        """Scale `change` until the tightest limit is just met. Each usage is about proportional to the scale."""
        for _ in range(RESCALE_ITERATION_COUNT):
            crafted = quantize_batch((self._images + change).clamp(0, 1))
            usage = torch.stack([compute_usage(crafted) for compute_usage in self._usage_functions]).amax(dim=0)
            ratio = (RESCALE_TARGET_USAGE / usage.clamp(min=1e-4)).clamp(max=MAX_RESCALE_RATIO)
            change = change * broadcast_per_image(ratio)
        return change
