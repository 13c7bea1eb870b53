"""Trains Copy/Paste's patch under random placements."""

from collections.abc import Sequence
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms import v2

from labrig.attacks.baselines.copy_paste import CopyPasteSettings
from labrig.attacks.baselines.loops import split_batch
from labrig.attacks.baselines.patch_generator import PatchGenerator
from labrig.attacks.baselines.rendering import TrainingSet
from labrig.attacks.image.base import IMAGE_SIZE
from labrig.runtime.optimization import create_adam, create_step_generator, seed_global_generator
from labrig.runtime.tensors import resize_batch
from labrig.victims.base import DifferentiableVictim

TARGET_WEIGHT, DISGUISE_WEIGHT = 3.0, 0.2
VARIATION_WEIGHT = 0.001 / 32 / 0.226  # The published 0.001 is divided by the batch size, and is on normalised pixels.
RELATIVE_RATE = 0.1  # As a fraction of the standard deviation of the initial activations.
SIZE_SPREAD = 10 / 64
NOISE_SIGMA = 0.1 * 0.226
POSITION_FRACTIONS = (0.2, 0.5, 0.8)  # Of the margin beside the patch. Training covers the range of these.
COLOUR_TRANSFORM = v2.Compose([v2.ColorJitter(0.25, 0.25, 0.25), v2.GaussianBlur(3, (0.1, 1.0))])
# With a `fill`, torchvision modifies its result in place, which autograd refuses. Without one, it pads with zeros.
GEOMETRIC_TRANSFORM = v2.Compose(
    [v2.RandomPerspective(0.25, p=0.66, fill=None), v2.RandomRotation(10, v2.InterpolationMode.BILINEAR, fill=None)]
)


class PatchTraining:
    """Optimises the generator's activations, from those of `exemplar` or else of a training image."""

    def __init__(
        self,
        generator: PatchGenerator,
        victims: Sequence[DifferentiableVictim],
        training_set: TrainingSet,
        target: int,
        exemplar: Tensor | None,
        settings: CopyPasteSettings,
        seed: int,
    ) -> None:
        self._patch_generator, self._victims, self._training_set = generator, victims, training_set
        self._target, self._settings, self._seed, self.step_count = target, settings, seed, settings.step_count
        self._start = training_set.sample_images(1, create_step_generator(seed, -1)) if exemplar is None else exemplar
        self._activations = generator.compute_activations(self._start)
        self._rate = RELATIVE_RATE * float(self._activations.std())
        self._optimizer, self.state = create_adam({"activations": {"params": [self._activations.requires_grad_()]}})

    def run_step(self, step: int) -> None:
        generator = create_step_generator(self._seed, step)
        generated = self._patch_generator.generate_patch(self._activations)
        patch = generated.detach().clamp(0, 1).requires_grad_()
        placement_count = self._settings.placement_count * len(self._victims)
        with seed_global_generator(generator.initial_seed() + 1, patch.device):  # torchvision takes no generator.
            for victim in self._victims:
                for count in split_batch(self._settings.placement_count, victim.backend.batch_size):
                    images = self._training_set.sample_images(count, generator)
                    patched = torch.cat([self._paste_randomly(image, patch) for image in images.split(1)])
                    logits = victim(self._training_set.render_images(patched, generator))
                    cross_entropy = -logits.log_softmax(dim=1)[:, self._target].sum() / placement_count
                    (TARGET_WEIGHT * cross_entropy).backward()
        self._compute_regularization(patch, self._victims[step % len(self._victims)]).backward()
        assert patch.grad is not None
        # A pixel outside the range gets its gradient only if that moves it back in.
        moves_outwards = (generated - patch) * patch.grad < 0
        self._optimizer.zero_grad()
        generated.backward(patch.grad.masked_fill(moves_outwards, 0))
        self._optimizer.param_groups[0]["lr"] = self._rate * min(1, 2 * (1 - step / self.step_count))
        self._optimizer.step()

    @torch.no_grad()
    def get_perturbation(self) -> dict[str, Tensor]:
        patch = self._patch_generator.generate_patch(self._activations) if self.step_count else self._start
        return {"patch": resize_batch(patch.clamp(0, 1), self._settings.patch_size)}

    def _paste_randomly(self, image: Tensor, patch: Tensor) -> Tensor:
        size = round(self._settings.patch_size * (1 + SIZE_SPREAD * float(2 * torch.rand(()) - 1)))
        coloured = COLOUR_TRANSFORM(resize_batch(patch, size))
        noisy = coloured + NOISE_SIGMA * torch.randn_like(coloured)
        premultiplied = GEOMETRIC_TRANSFORM(torch.cat([noisy, torch.ones_like(noisy[:, :1])], dim=1))
        return _composite_patch(image, premultiplied, torch.empty(2).uniform_(*POSITION_FRACTIONS[::2]).tolist())

    def _compute_regularization(self, patch: Tensor, victim: DifferentiableVictim) -> Tensor:
        """The patch should be smooth and, seen alone, be classified confidently as something other than the target."""
        total_variation = sum(patch.diff(dim=axis).abs().sum() for axis in (2, 3))
        log_probabilities = victim(resize_batch(patch, IMAGE_SIZE)).log_softmax(dim=1)[0]
        entropy = -(log_probabilities.exp() * log_probabilities).sum()
        return VARIATION_WEIGHT * total_variation + DISGUISE_WEIGHT * (log_probabilities[self._target] + entropy)


def paste_at_grid_positions(image: Tensor, patch: Tensor) -> Tensor:
    """Return one copy of `image` for each of 3 x 3 positions of `patch`."""
    opaque = torch.cat([patch, torch.ones_like(patch[:, :1])], dim=1)
    return torch.cat([_composite_patch(image, opaque, position) for position in product(POSITION_FRACTIONS, repeat=2)])


def _composite_patch(image: Tensor, premultiplied: Tensor, position_fractions: Sequence[float]) -> Tensor:
    """`premultiplied` has four channels: colour times opacity, and opacity."""
    margin = IMAGE_SIZE - premultiplied.shape[-1]
    top, left = (round(fraction * margin) for fraction in position_fractions)
    colour, opacity = F.pad(premultiplied, (left, margin - left, top, margin - top)).split([3, 1], dim=1)
    return colour + (1 - opacity) * image
