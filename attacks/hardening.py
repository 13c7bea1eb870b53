"""Adversarial fine-tuning against projected light, rendered through fitted surrogates.

Each step makes a new pattern for a few views, by one step of steepest ascent in ΔE. The loss is the fraction of the
clean margin that the pattern removes, because cross-entropy gives a confident model no gradient. One step is a strong
attack only where the model is nearly linear, so each scene's ΔE is kept where that fraction is small.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from labrig.attacks.anypose.budgets import DenoisedBudget
from labrig.attacks.anypose.metric import apply_pixel_matrices
from labrig.attacks.anypose.scene import SceneModel
from labrig.attacks.augmentation import jitter_frames
from labrig.attacks.objectives import gather_class_values
from labrig.core.images import Image
from labrig.runtime.checkpoint import Checkpointer
from labrig.runtime.optimization import create_adam, create_step_generator
from labrig.runtime.tensors import to_tensor
from labrig.victims.classifier import Classifier

VIEW_BATCH_SIZE, IMAGE_BATCH_SIZE = 4, 8
JITTER = 0.15  # Large enough to stand in for the poses between the sampled ones.
MAX_BRIGHTNESS_CHANGE = 0.1
INITIAL_DELTA_E, MIN_DELTA_E, MAX_DELTA_E = 0.03, 0.01, 0.5
BUDGET_RATIO, TARGET_LOST_FRACTION = 1.1, 0.15
MIN_MARGIN = 4.0  # In logits. Below it, the clean loss outweighs the sensitivity.
SENSITIVITY_WEIGHT = 4.0
WARMUP_FRACTION = 0.05
MAX_GRADIENT_NORM = 1.0
EPSILON = 1e-12


@dataclass(frozen=True)
class LabelledScene:
    scene: SceneModel
    label: int


@dataclass(frozen=True)
class LabelledImages:
    """Image `i` has the class `labels[i]`, and the classifier's input size."""

    load_image: Callable[[int], Image]
    labels: Sequence[int]


class LightTrainer:
    """Trains `classifier.network` in place. It stays in eval mode, as a few scenes would corrupt batch statistics."""

    def __init__(
        self,
        classifier: Classifier,
        scenes: Sequence[LabelledScene],
        images: LabelledImages | None,
        step_count: int,
        learning_rate: float,
    ) -> None:
        self._classifier, self._scenes, self._images = classifier, scenes, images
        self._step_count, self._learning_rate, self._device = step_count, learning_rate, classifier.backend.device
        self._budgets = torch.full((len(scenes),), INITIAL_DELTA_E)  # In denoised ΔE, for each scene.
        self._parameters = list(classifier.network.parameters())

    def run(self, checkpointer: Checkpointer) -> None:
        self._classifier.network.requires_grad_(True)
        optimizer, state = create_adam({"network": {"params": self._parameters}})
        for step in checkpointer.iterate_steps(self._step_count, {**state, "budgets": self._budgets}):
            generator, progress = create_step_generator(0, step), (step + 0.5) / self._step_count
            optimizer.zero_grad()
            self._compute_view_loss(generator).backward(inputs=self._parameters)
            if self._images:
                self._compute_image_loss(self._images, generator).backward()
            torch.nn.utils.clip_grad_norm_(self._parameters, MAX_GRADIENT_NORM)
            schedule = min(progress / WARMUP_FRACTION, math.cos(progress * math.pi / 2))
            optimizer.param_groups[0]["lr"] = self._learning_rate * schedule
            optimizer.step()
        self._classifier.network.requires_grad_(False)

    def _compute_view_loss(self, generator: torch.Generator) -> Tensor:
        """Attack a random pose of a few random scenes, and adjust their budgets."""
        indices = torch.randint(len(self._scenes), (VIEW_BATCH_SIZE,), generator=generator).tolist()
        views = [_View(self._scenes[index].scene, self._classifier.input_size, generator) for index in indices]
        labels = torch.tensor([self._scenes[index].label for index in indices], device=self._device)
        zeros = [torch.zeros_like(view.grey_pattern).requires_grad_() for view in views]
        clean_logits = self._compute_view_logits(views, zeros)
        clean_margins = _compute_soft_margins(clean_logits, labels)
        gradients = torch.autograd.grad(-clean_margins.sum(), zeros, retain_graph=True)
        with torch.no_grad():
            perturbations = list(
                map(_View.ascend_gradient, views, gradients, self._budgets[indices].tolist(), strict=True)
            )
        logits = self._compute_view_logits(views, perturbations)
        lost_fractions = (clean_margins - _compute_soft_margins(logits, labels)) / clean_margins.clamp(min=MIN_MARGIN)
        for index, lost_fraction in zip(indices, lost_fractions.tolist(), strict=True):
            self._budgets[index] *= BUDGET_RATIO if lost_fraction < TARGET_LOST_FRACTION else 1 / BUDGET_RATIO
        self._budgets.clamp_(MIN_DELTA_E, MAX_DELTA_E)
        clean_loss = F.softplus(MIN_MARGIN - clean_margins).mean()
        return clean_loss + SENSITIVITY_WEIGHT * lost_fractions.abs().mean()

    def _compute_view_logits(self, views: Sequence[_View], perturbations: Sequence[Tensor]) -> Tensor:
        return self._compute_logits(torch.cat(list(map(_View.render_frame, views, perturbations, strict=True))))

    def _compute_image_loss(self, images: LabelledImages, generator: torch.Generator) -> Tensor:
        indices = torch.randint(len(images.labels), (IMAGE_BATCH_SIZE,), generator=generator).tolist()
        batch = to_tensor(np.stack([images.load_image(index) for index in indices]), self._device)
        labels = torch.tensor([images.labels[index] for index in indices], device=self._device)
        return F.cross_entropy(self._compute_logits(batch), labels)

    def _compute_logits(self, frames: Tensor) -> Tensor:
        with self._classifier.backend.autocast():
            return self._classifier.compute_plain_logits(frames).float()


def _compute_soft_margins(logits: Tensor, labels: Tensor) -> Tensor:
    return gather_class_values(logits, labels) - logits.scatter(1, labels[:, None], -torch.inf).logsumexp(dim=1)


class _View:
    """A random pose of a scene, with a random framing and brightness that stay the same for each pattern."""

    def __init__(self, scene: SceneModel, size: int, generator: torch.Generator) -> None:
        self._scene, self._size, self.grey_pattern = scene, size, scene.create_grey_patterns(1)
        self._pose_index = int(torch.randint(len(scene.pose_models), (), generator=generator))
        self._framing_seed = int(torch.randint(2**31, (), generator=generator))
        self._gain = 1 + MAX_BRIGHTNESS_CHANGE * float(2 * torch.rand((), generator=generator) - 1)
        self._concentration = float(torch.rand((), generator=generator))

    def render_frame(self, perturbation: Tensor) -> Tensor:
        frame = self._scene.pose_models[self._pose_index]((self.grey_pattern + perturbation).clamp(0, 1))
        generator = torch.Generator().manual_seed(self._framing_seed)
        return jitter_frames((self._gain * frame).clamp(max=1), self._size, JITTER, generator)

    def ascend_gradient(self, gradient: Tensor, delta_e: float) -> Tensor:
        """Return a perturbation of this mean ΔE. An attack on the mean favours few pixels, so some steps do too."""
        to_pattern = self._scene.preconditioner.to_pattern
        direction = apply_pixel_matrices(to_pattern, gradient)
        direction = direction / direction.abs().mean().clamp(min=EPSILON)
        direction = direction * direction.norm(dim=1, keepdim=True) ** self._concentration
        probe = apply_pixel_matrices(to_pattern, delta_e * direction / direction.norm(dim=1).mean().clamp(min=EPSILON))
        change = self._scene.pose_models[self._pose_index].predict_change((self.grey_pattern + probe).clamp(0, 1))
        _, probe_delta_e = DenoisedBudget(self._scene).compute_penalty(self._pose_index, change, 0)
        return probe * delta_e / probe_delta_e.clamp(min=EPSILON)
