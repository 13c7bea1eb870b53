"""Adversarial fine-tuning by projected gradient descent (Madry et al. 2018)."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from labrig.core.images import Image
from labrig.runtime.tensors import to_tensor
from labrig.victims.classifier import Classifier

BATCH_SIZE = 16
PGD_PATH_RADII = 2.5  # The total length of the PGD steps, in units of epsilon.


@dataclass(frozen=True)
class PgdTrainingSettings:
    epoch_count: int
    epsilon_levels: float
    pgd_step_count: int
    learning_rate: float

    def count_batches(self, image_count: int) -> int:
        return self.epoch_count * math.ceil(image_count / BATCH_SIZE)


def train_against_pgd(
    classifier: Classifier, load_image: Callable[[int], Image], classes: Sequence[int], settings: PgdTrainingSettings
) -> Iterator[float]:
    """Train `classifier.network` in place, and yield each batch's loss. Image `i` has the class `classes[i]`."""
    # The network stays in eval mode, because a small data set would corrupt its batch statistics.
    network, device = classifier.network.requires_grad_(True), classifier.backend.device
    generator = torch.Generator().manual_seed(0)
    optimizer = torch.optim.Adam(network.parameters(), settings.learning_rate)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, settings.count_batches(len(classes)))
    for _ in range(settings.epoch_count):
        for indices in torch.randperm(len(classes), generator=generator).split(BATCH_SIZE):
            images = to_tensor(np.stack([load_image(index) for index in indices.tolist()]), device)
            batch_classes = torch.tensor([classes[index] for index in indices.tolist()], device=device)
            adversarial_images = _run_pgd(classifier, images, batch_classes, settings, generator)
            optimizer.zero_grad()
            loss = _compute_loss(classifier, adversarial_images, batch_classes)
            loss.backward()
            optimizer.step()
            scheduler.step()
            yield loss.item()
    network.requires_grad_(False)


def _run_pgd(
    classifier: Classifier, clean: Tensor, classes: Tensor, settings: PgdTrainingSettings, generator: torch.Generator
) -> Tensor:
    radius = settings.epsilon_levels / 255
    step_size = PGD_PATH_RADII * radius / settings.pgd_step_count
    images = clean + radius * (2 * torch.rand(clean.shape, generator=generator).to(clean.device) - 1)
    for _ in range(settings.pgd_step_count):
        (gradient,) = torch.autograd.grad(_compute_loss(classifier, images.requires_grad_(), classes), images)
        images = (images.detach() + step_size * gradient.sign()).clamp(clean - radius, clean + radius).clamp(0, 1)
    return images


def _compute_loss(classifier: Classifier, images: Tensor, classes: Tensor) -> Tensor:
    with classifier.backend.autocast():
        return F.cross_entropy(classifier.compute_plain_logits(images).float(), classes)
