"""Synthesises TPA's textures of a class on VGG-16, which is a network of the method's own and not a victim."""

import math
from itertools import batched

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from labrig.attacks.baselines.tpa import TpaSettings
from labrig.attacks.image.base import IMAGE_SIZE
from labrig.runtime.backend import Backend
from labrig.runtime.optimization import create_adam, create_step_generator
from labrig.runtime.tensors import blur_batch, to_tensor
from labrig.victims.attention import compute_attention_map
from labrig.victims.classifier import Classifier
from labrig.victims.loading import load_victim

GRAM_LAYERS = (1, 6, 11, 18, 25)  # The first ReLU of each block.
MIN_ATTENTION = 0.8
PAPER_RATE, PAPER_STEP_COUNT, MAX_RATE = 0.01, 10_000, 0.1
INITIAL_NOISE = 0.05
MOSAIC_TILE_SIZE = 56
CLASS_GRADIENT_SIGMA_PX = 1.0  # Finer detail is specific to one network.


class TextureNetwork:
    def __init__(self, backend: Backend) -> None:
        classifier = load_victim("vgg16", backend)
        assert isinstance(classifier, Classifier)
        self.classifier, self.device, self.weights_hash = classifier, backend.device, classifier.weights_hash
        layers = list(classifier.network.get_submodule("features").children())[: GRAM_LAYERS[-1] + 1]
        # Average pooling gives smoother gradients (Gatys et al. 2015).
        self._layers = [nn.AvgPool2d(2) if isinstance(layer, nn.MaxPool2d) else layer for layer in layers]

    def compute_gram_matrices(self, images: Tensor, attention: Tensor | None = None) -> list[Tensor]:
        """Return N x C x C means for each layer, over the pixels where `attention`, N x 1 x H x W, is high."""
        preprocess, matrices = self.classifier.preprocess, []
        activations = ((images - preprocess.mean) / preprocess.std).contiguous(memory_format=torch.channels_last)
        for index, layer in enumerate(self._layers):
            activations = layer(activations)
            if index in GRAM_LAYERS:
                features = activations.flatten(2)
                if attention is None:
                    matrices.append(features @ features.mT / features.shape[2])
                else:
                    weights = F.adaptive_avg_pool2d(attention, activations.shape[2:]).flatten(2)
                    mask = (weights >= MIN_ATTENTION * weights.amax(dim=2, keepdim=True)).float()
                    matrices.append((features * mask) @ features.mT / mask.sum(dim=2, keepdim=True))
        return matrices


class TextureSynthesis:
    """Optimises the pixels of `texture_count` textures. A subclass defines `_compute_gradient`."""

    def __init__(self, network: TextureNetwork, settings: TpaSettings, seed: int) -> None:
        self._network, self._seed, self.step_count = network, seed, settings.texture_steps
        shape = settings.texture_count, 3, settings.texture_size, settings.texture_size
        noise = torch.randn(shape, generator=create_step_generator(seed, -1)).to(network.device)
        self._textures = (0.5 + INITIAL_NOISE * noise).requires_grad_()
        self._rate = min(MAX_RATE, PAPER_RATE * math.sqrt(PAPER_STEP_COUNT / self.step_count))
        self._optimizer, self.state = create_adam({"textures": {"params": [self._textures]}})

    def run_step(self, step: int) -> None:
        self._textures.grad = self._compute_gradient(create_step_generator(self._seed, step)).contiguous()
        self._optimizer.param_groups[0]["lr"] = self._rate * min(1, 2 * (1 - step / self.step_count))
        self._optimizer.step()
        self._textures.data.clamp_(0, 1)

    def get_textures(self) -> Tensor:
        return self._textures.detach()

    def _compute_gradient(self, generator: torch.Generator) -> Tensor:
        raise NotImplementedError


class GramTextures(TextureSynthesis):
    """Each texture matches the Gram matrices of one exemplar's attended region. The exemplars are used in turn."""

    def __init__(self, network: TextureNetwork, exemplars: np.ndarray, settings: TpaSettings, seed: int) -> None:
        super().__init__(network, settings, seed)
        self._exemplar_matrices = [
            network.compute_gram_matrices(
                to_tensor(exemplar, network.device), compute_attention_map(network.classifier, exemplar)[None, None]
            )
            for exemplar in exemplars[: settings.texture_count]
        ]

    def _compute_gradient(self, generator: torch.Generator) -> Tensor:
        gradients = []
        for index, texture in enumerate(self._textures.split(1)):
            expected_matrices = self._exemplar_matrices[index % len(self._exemplar_matrices)]
            matrices = zip(self._network.compute_gram_matrices(texture), expected_matrices, strict=True)
            errors = [(actual - expected).norm() / expected.norm() for actual, expected in matrices]
            gradients.append(torch.autograd.grad(errors, texture)[0])
        return torch.cat(gradients)


class ClassTextures(TextureSynthesis):
    """For a class with no exemplars: a mosaic of random crops of the textures maximises VGG-16's logit for it."""

    def __init__(self, network: TextureNetwork, class_index: int, settings: TpaSettings, seed: int) -> None:
        super().__init__(network, settings, seed)
        self._class_index = class_index

    def _compute_gradient(self, generator: torch.Generator) -> Tensor:
        grid_size, crop_count = IMAGE_SIZE // MOSAIC_TILE_SIZE, self._textures.shape[-1] - MOSAIC_TILE_SIZE + 1
        indices = torch.randint(len(self._textures), (grid_size**2,), generator=generator).tolist()
        corners = torch.randint(crop_count, (grid_size**2, 2), generator=generator).tolist()
        tiles = [
            self._textures[index, :, top : top + MOSAIC_TILE_SIZE, left : left + MOSAIC_TILE_SIZE]
            for index, (top, left) in zip(indices, corners, strict=True)
        ]
        rows = [torch.cat(row, dim=2) for row in batched(tiles, grid_size, strict=True)]
        mosaic = torch.cat(rows, dim=1)[None]
        logit = self._network.classifier(mosaic)[0, self._class_index]
        return blur_batch(torch.autograd.grad(-logit, self._textures)[0], CLASS_GRADIENT_SIGMA_PX)
