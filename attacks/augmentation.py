"""Random affine transforms, which keep an attack from overfitting to one framing."""

import torch
import torch.nn.functional as F
from torch import Tensor

AFFINE_SPREAD = ((1.0, 0.5, 1.0), (0.5, 0.7, 0.7))  # An orbiting camera mostly causes horizontal motion.
TRANSFER_JITTER = 0.15
TRANSFER_MAX_ZOOM = 1.4


def jitter_frames(frames: Tensor, size: int, amount: float, generator: torch.Generator, zoom: float = 1.0) -> Tensor:
    """Return the central square at `size`, after a random affine map, in one resampling."""
    height, width = frames.shape[-2:]
    affine = torch.eye(2, 3) + amount * torch.tensor(AFFINE_SPREAD) * (2 * torch.rand(2, 3, generator=generator) - 1)
    affine *= zoom * torch.tensor([[min(height, width) / width], [min(height, width) / height]])
    grid = F.affine_grid(affine[None].to(frames.device, non_blocking=True), [1, 1, size, size], align_corners=False)
    return F.grid_sample(frames, grid.expand(len(frames), -1, -1, -1), padding_mode="reflection", align_corners=False)


def diversify_frames(frames: Tensor, size: int, generator: torch.Generator) -> Tensor:
    """Apply a large random change of scale and position, which improves transfer to other networks."""
    zoom = TRANSFER_MAX_ZOOM ** float(2 * torch.rand((), generator=generator) - 1)
    return jitter_frames(frames, size, TRANSFER_JITTER, generator, zoom)
