"""Fixed inputs on which a model is inspected."""

import torch
import torch.nn.functional as F
from torch import Tensor

PROBE_SIZE = 240
PROBE_OCTAVE_SIZES = (3, 12, 60, PROBE_SIZE)
# Black, red, green and blue determine an affine colour map.
BASIS_COLOURS = ((0.0, 0.0, 0.0), (1.0, 0.0, 0.0), (0.0, 1.0, 0.0), (0.0, 0.0, 1.0))


def create_probe_frames(count: int, device: torch.device) -> Tensor:
    """Return multi-scale noise. Sessions store a model's output on the first frame, so it may not change."""
    frames = []
    for seed in range(count):
        generator = torch.Generator().manual_seed(seed)
        octaves = [torch.rand(1, 3, size, size, generator=generator) - 0.5 for size in PROBE_OCTAVE_SIZES]
        noise = torch.cat([F.interpolate(octave, PROBE_SIZE, mode="bilinear") for octave in octaves]).sum(dim=0)
        frames.append((2 * noise).sigmoid())
    return torch.stack(frames).to(device)


def create_flat_frame(colour: tuple[float, ...], size: tuple[int, int], device: torch.device | str = "cpu") -> Tensor:
    return torch.tensor(colour, dtype=torch.float32, device=device).view(1, -1, 1, 1).repeat(1, 1, *size)
