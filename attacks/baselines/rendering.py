"""What limits a crafted image, and the images on which a perturbation is trained."""

import numpy as np
import torch
from torch import Tensor

from labrig.attacks.augmentation import jitter_frames
from labrig.attacks.context import AttackContext
from labrig.attacks.image.base import IMAGE_SIZE
from labrig.runtime.tensors import crop_center, resize_batch, to_tensor

BACKGROUND_JITTER, BACKGROUND_ZOOM = 0.15, 0.9
SCENE_JITTER = 0.05


class LightRange:
    """Each pixel's range: from the projector's black to its white at the first pose, or 0 to 1 without a bench."""

    @torch.no_grad()
    def __init__(self, context: AttackContext) -> None:
        bounds = torch.tensor([0.0, 1.0], device=context.device)[:, None, None, None]
        self.is_limited = bool(context.surrogates)
        if pose_model := next(iter(context.surrogates.values()), None):
            patterns = bounds.expand_as(pose_model.create_grey_patterns(2)).contiguous()
            frames = torch.cat([pose_model(patterns), pose_model.grey_frame])
            bounds = resize_batch(crop_center(frames), IMAGE_SIZE)
        self._low, self._high = bounds.aminmax(dim=0)

    def clamp_images(self, images: Tensor) -> Tensor:
        return images.clamp(self._low, self._high)


class TrainingSet:
    """8-bit images of side 224. With a `light_range` they are the image under attack, and otherwise backgrounds."""

    def __init__(self, images: np.ndarray, device: torch.device, light_range: LightRange | None = None) -> None:
        self._images, self._device, self._light_range = images, device, light_range

    def sample_images(self, count: int, generator: torch.Generator) -> Tensor:
        """Backgrounds are cropped and flipped at random, so that a perturbation cannot fit a few of them."""
        indices = torch.randint(len(self._images), (count,), generator=generator)
        images = to_tensor(self._images[indices.numpy()], self._device)
        if self._light_range:
            return images
        if torch.rand((), generator=generator) < 0.5:
            images = images.flip(3)
        return jitter_frames(images, IMAGE_SIZE, BACKGROUND_JITTER, generator, BACKGROUND_ZOOM)

    def render_images(self, perturbed: Tensor, generator: torch.Generator) -> Tensor:
        """Return perturbed samples as a victim gets them. On a bench, the camera's view varies a little."""
        if not (self._light_range and self._light_range.is_limited):
            return perturbed.clamp(0, 1)
        return jitter_frames(self._light_range.clamp_images(perturbed), IMAGE_SIZE, SCENE_JITTER, generator)
