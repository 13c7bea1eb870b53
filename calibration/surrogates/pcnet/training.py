"""Trains PCNet."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from labrig.calibration.decoding import Correspondence
from labrig.calibration.surrogates.pcnet.model import PCNet
from labrig.calibration.surrogates.pcnet.muon import apply_muon_step
from labrig.calibration.surrogates.pcnet.settings import PCNetSettings
from labrig.core.errors import InputError
from labrig.metrics.ssim import compute_ssim
from labrig.runtime.backend import Backend
from labrig.runtime.checkpoint import Checkpointer
from labrig.runtime.optimization import create_adam, create_step_generator, seed_global_generator
from labrig.runtime.tensors import to_tensor

# Each is for the affine map and spline, the refinement, and the shading.
LEARNING_RATES = (1e-2, 5e-3, 1e-3)
DECAY_FRACTIONS = (0.05, 0.6, 0.9)  # After this fraction of the steps, the rate is multiplied by DECAY_FACTOR.
MEASURED_WARP_SCALES = (0.02, 0.02, 1)  # A measured warp is nearly right, and the paper's rates would diverge from it.
DECAY_FACTOR = 0.2
MUON_RATE_RATIO = 20  # Muon's learning rate, relative to Adam's for the shading.
SHADING_WEIGHT_DECAY = 1e-4
L1_ONLY_FRACTION = 0.2
MIN_LIT_FRACTION = 0.01
SHADING_STRIDE = 4


@dataclass(frozen=True)
class TrainingData:
    patterns: np.ndarray
    frames: np.ndarray
    scene: np.ndarray  # The frame under grey light.
    direct_light_mask: np.ndarray
    correspondence: Correspondence | None = None  # Without it, the warp starts from the corners of the mask.


class PCNetTrainer:
    def __init__(self, data: TrainingData, settings: PCNetSettings, backend: Backend, seed: int) -> None:
        if data.direct_light_mask.mean() < MIN_LIT_FRACTION:
            raise InputError("The patterns are not visible in the frames. Aim the projector, then sample again.")
        self.settings, self.seed = settings, seed
        height, width = self._frame_size = data.direct_light_mask.shape
        self._crop_size = min(settings.crop or height, height), min(settings.crop or width, width)
        self.micro_batch_size = max(1, backend.batch_size * height * width // (self._crop_size[0] * self._crop_size[1]))
        self._rate_scales = MEASURED_WARP_SCALES if data.correspondence else (1, 1, 1)
        self._patterns, self._frames = (
            torch.as_tensor(images, device=backend.device).permute(0, 3, 1, 2)
            for images in (data.patterns, data.frames)
        )
        with seed_global_generator(seed, backend.device):
            self.model = PCNet(height, width, settings.width, backend)
        _initialize_model(self.model, data)
        warping = self.model.warping
        self._optimizer, self._state = create_adam(
            {
                "warp": {"params": [warping.affine, warping.spline]},
                "refinement": {"params": list(warping.refine.parameters())},
                "shading": {"params": list(self.model.shading.parameters()), "weight_decay": SHADING_WEIGHT_DECAY},
            }
        )
        # Whole frames follow the paper, with Adam alone. On crops, Muon reaches the same error in far fewer steps.
        self._muon_weights = self.model.shading.get_main_weights() if settings.crop else []

    def train(self, checkpointer: Checkpointer) -> PCNet:
        for step in checkpointer.iterate_steps(self.settings.steps, self._state):
            self._run_step(step)
        self.model.requires_grad_(False)
        self.model.grid[:] = self.model.warping()
        return self.model

    def compute_grid(self) -> Tensor:
        """The grid does not depend on the pattern, so one evaluation serves the whole batch."""
        return self.model.warping()

    def _run_step(self, step: int) -> None:
        progress, generator = step / self.settings.steps, create_step_generator(self.seed, step)
        self._set_learning_rates(progress)
        self._optimizer.zero_grad()
        grid = self.compute_grid()
        detached_grid = grid.detach().requires_grad_()
        sample_indices = torch.randint(len(self._patterns), (self.settings.batch,), generator=generator)
        for indices in sample_indices.split(self.micro_batch_size):
            predicted, captured = self._predict_crops(indices, detached_grid, generator)
            loss = F.l1_loss(predicted, captured)
            if progress >= L1_ONLY_FRACTION:
                loss = loss + 1 - compute_ssim(predicted, captured).mean()
            (loss * len(indices) / self.settings.batch).backward()
        grid.backward(detached_grid.grad)
        muon_rate = MUON_RATE_RATIO * self._optimizer.param_groups[-1]["lr"]
        for weight in self._muon_weights:  # Adam's first moment is already in the checkpoint, and otherwise unused.
            apply_muon_step(weight, self._optimizer.state[weight]["exp_avg"], muon_rate)
        self._optimizer.step()

    def _set_learning_rates(self, progress: float) -> None:
        # Crops give noisy gradients, so their rates also anneal to zero.
        annealing = min(1.0, 2 * (1 - progress)) if self.settings.crop else 1.0
        schedule = zip(self._optimizer.param_groups, LEARNING_RATES, self._rate_scales, DECAY_FRACTIONS, strict=True)
        for group, rate, scale, decay_fraction in schedule:
            group["lr"] = rate * scale * (DECAY_FACTOR if progress >= decay_fraction else 1) * annealing

    def _predict_crops(self, indices: Tensor, grid: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return the predicted and the captured pixels of a random crop of each sample."""
        model, crops = self.model, [self._sample_crop(generator) for _ in indices]
        grids = torch.stack([grid[0][crop] for crop in crops])
        masks = torch.stack([model.confidence[crop] for crop in crops])[:, None]
        scenes = torch.stack([model.scene[0, :, rows, columns] for rows, columns in crops])
        captured = torch.stack([self._frames[i, :, *crop] for i, crop in zip(indices.tolist(), crops, strict=True)])
        patterns = self._patterns[indices.to(grid.device, non_blocking=True)] / 255
        return model.apply_shading(model.warp_patterns(patterns, grids) * masks, scenes), captured / 255

    def _sample_crop(self, generator: torch.Generator) -> tuple[slice, ...]:
        """The start is drawn past the edges and then clamped, so that edge pixels are sampled as often as others."""
        slices = []
        for frame_length, crop_length in zip(self._frame_size, self._crop_size, strict=True):
            low = -crop_length // (2 * SHADING_STRIDE)
            high = (frame_length - crop_length // 2) // SHADING_STRIDE + 1
            unclamped_start = SHADING_STRIDE * int(torch.randint(low, high, (), generator=generator))
            start = min(max(unclamped_start, 0), frame_length - crop_length)
            slices.append(slice(start, start + crop_length))
        return tuple(slices)


@torch.no_grad()
def _initialize_model(model: PCNet, data: TrainingData) -> None:
    model.scene[:] = to_tensor(data.scene)
    model.confidence[:] = torch.from_numpy(data.direct_light_mask)
    pixels = model.warping.pixels.cpu()
    if data.correspondence:
        is_measured = torch.from_numpy(data.correspondence.confidence > 0)
        positions = torch.from_numpy(2 * data.correspondence.position - 1)
        affine = _solve_least_squares(pixels[is_measured], positions[is_measured])
        model.warping.offset[:] = torch.where(is_measured[..., None], positions - pixels @ affine, 0)
    else:
        lit_pixels = pixels[model.confidence.cpu() > 0]
        corners = torch.tensor([[-1.0, -1], [1, -1], [1, 1], [-1, 1]])
        affine = _solve_least_squares(lit_pixels[(lit_pixels[:, :2] @ corners.T).argmax(dim=0)], corners)
    model.warping.affine[:] = affine


def _solve_least_squares(inputs: Tensor, outputs: Tensor) -> Tensor:
    return torch.linalg.lstsq(inputs, outputs, driver="gels").solution
