"""Measures a surrogate's error on frames that it was not fitted to."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from labrig.metrics.delta_e import compute_delta_e
from labrig.metrics.psnr import compute_psnr
from labrig.metrics.ssim import compute_ssim
from labrig.runtime.tensors import to_tensor


@dataclass(frozen=True)
class FitQuality:
    psnr: float
    ssim: float
    delta_e: float
    rms_error_levels: np.ndarray  # H x W


@torch.no_grad()
def evaluate_surrogate(
    surrogate: Callable[[Tensor], Tensor], patterns: np.ndarray, frames: np.ndarray, device: torch.device
) -> FitQuality:
    scores, squared_error = [], torch.zeros(frames.shape[1:3], device=device)
    for pattern, frame in zip(patterns, frames, strict=True):
        predicted, captured = surrogate(to_tensor(pattern, device)), to_tensor(frame, device)
        scores.append([float(metric(predicted, captured)) for metric in (compute_psnr, compute_ssim, compute_delta_e)])
        squared_error += (predicted - captured).square().mean(dim=(0, 1))
    psnr, ssim, delta_e = np.mean(scores, axis=0).tolist()
    return FitQuality(psnr, ssim, delta_e, 255 * (squared_error / len(frames)).sqrt().cpu().numpy())
