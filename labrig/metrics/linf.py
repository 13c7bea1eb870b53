"""The papers' Linf: the mean over pixels of the largest channel difference, on a scale of 0 to 255."""

from torch import Tensor


def compute_linf(frames: Tensor, references: Tensor) -> Tensor:
    return 255 * (frames - references).abs().amax(dim=1).mean(dim=(1, 2))
