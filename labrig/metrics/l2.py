"""The papers' L2: the mean over pixels of the RGB distance, on a scale of 0 to 255."""

from torch import Tensor


def compute_l2(frames: Tensor, references: Tensor) -> Tensor:
    return 255 * (frames - references).square().sum(dim=1).sqrt().mean(dim=(1, 2))
