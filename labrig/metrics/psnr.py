"""Peak signal-to-noise ratio, in dB. Identical images give 100."""

import torch
from torch import Tensor

MIN_SQUARED_ERROR = 1e-10


def compute_psnr(frames: Tensor, references: Tensor) -> Tensor:
    return -10 * torch.log10((frames - references).square().mean(dim=(1, 2, 3)).clamp(min=MIN_SQUARED_ERROR))
