"""Robust feature disentanglement (Eq. 3)."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from labrig.attacks.augmentation import diversify_frames
from labrig.attacks.image.base import IMAGE_SIZE
from labrig.attacks.rfcoa.autoencoder import Autoencoder
from labrig.attacks.rfcoa.settings import RfcoaSettings
from labrig.core.errors import InputError
from labrig.runtime.checkpoint import Checkpointer
from labrig.runtime.optimization import create_adam, create_step_generator
from labrig.runtime.tensors import crop_center, to_tensor
from labrig.victims.base import DifferentiableVictim

MAX_EXEMPLAR_COUNT = 10
MIN_EXEMPLAR_CONFIDENCE = 0.7
NOISE_AMPLITUDE = 0.2
RATE_TIMES_STEPS = 7.5  # The paper's 1,500 steps at 0.005.
MAX_LEARNING_RATE = 0.2


def disentangle_features(
    target: int,
    exemplars: np.ndarray | None,
    autoencoder: Autoencoder,
    victims: Sequence[DifferentiableVictim],
    settings: RfcoaSettings,
    checkpointer: Checkpointer,
) -> Tensor:
    """Return the latent of the target's robust features. With no exemplars, the optimisation starts from grey."""
    device = autoencoder.backend.device
    if exemplars is None:
        start_images = torch.full((1, 3, IMAGE_SIZE, IMAGE_SIZE), 0.5, device=device)
    else:
        start_images = crop_center(to_tensor(_select_exemplars(exemplars, target, victims), device))
    start_latents = torch.cat([autoencoder.encode_images(image) for image in start_images.split(1)])
    latent = start_latents.mean(0, keepdim=True).requires_grad_()
    learning_rate = min(MAX_LEARNING_RATE, RATE_TIMES_STEPS / settings.feature_steps)
    optimizer, state = create_adam({"latent": {"params": [latent], "lr": learning_rate}})
    target_tensor = torch.tensor([target], device=device)
    for step in checkpointer.iterate_steps(settings.feature_steps, state):
        generator = create_step_generator(target, step)
        image = autoencoder.decode_latents(latent)
        noise = 2 * torch.rand(image.shape, generator=generator).to(device, non_blocking=True) - 1
        noisy_image = (image + NOISE_AMPLITUDE * noise).clamp(0, 1)
        if settings.variant == "paper":
            losses = [F.cross_entropy(victim(noisy_image), target_tensor) for victim in victims]
        else:
            losses = [-v(diversify_frames(noisy_image, v.input_size, generator))[0, target] for v in victims]
        optimizer.zero_grad()
        torch.stack(losses).mean().backward()
        optimizer.step()
    return latent.detach()


def _select_exemplars(exemplars: np.ndarray, target: int, victims: Sequence[DifferentiableVictim]) -> np.ndarray:
    confidence = np.mean([victim.predict_probabilities(exemplars)[:, target] for victim in victims], axis=0)
    best_indices = np.argsort(-confidence)[:MAX_EXEMPLAR_COUNT]
    if confidence.max() < MIN_EXEMPLAR_CONFIDENCE:
        raise InputError(
            f"rfcoa.exemplars: no image is class {target} with confidence {MIN_EXEMPLAR_CONFIDENCE} (the best has "
            f"{confidence.max():.2f}). Add clearer images of it, or remove its directory to synthesise its features."
        )
    is_confident = confidence[best_indices] >= MIN_EXEMPLAR_CONFIDENCE
    selected_indices = best_indices[is_confident]
    return exemplars[selected_indices]
