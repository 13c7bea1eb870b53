"""The mean and 99th percentile of the ΔE that a pattern causes, without the camera's noise."""

from typing import NamedTuple

import numpy as np
import torch

from labrig.metrics.delta_e import compute_ciede2000, convert_to_lab
from labrig.metrics.denoising import denoise_difference
from labrig.runtime.tensors import crop_center

PERCENTILE = 99


class DenoisedDeltaE(NamedTuple):
    mean: float
    p99: float


def estimate_denoised_delta_e(frames: np.ndarray, references: np.ndarray) -> DenoisedDeltaE:
    """Each argument holds at least two independent, equally noisy captures, as K x H x W x 3 grey levels."""
    frames, references = _crop_planes(frames), _crop_planes(references)
    reference = references.mean(axis=0)
    return _summarize_delta_e(reference + denoise_difference(frames, references), reference)


def compute_exact_delta_e(image: np.ndarray, reference: np.ndarray) -> DenoisedDeltaE:
    """Each argument is a noise-free image, as H x W x 3 grey levels."""
    return _summarize_delta_e(*_crop_planes(np.stack([image, reference])))


def _crop_planes(images: np.ndarray) -> np.ndarray:
    """Return the central squares, as K x 3 x S x S."""
    return crop_center(torch.from_numpy(images).permute(0, 3, 1, 2)).float().contiguous().numpy()


def _summarize_delta_e(image: np.ndarray, reference: np.ndarray) -> DenoisedDeltaE:
    labs = (convert_to_lab(torch.from_numpy(planes[None] / 255).clamp(0, 1)) for planes in (image, reference))
    delta_e = compute_ciede2000(*labs).numpy()
    return DenoisedDeltaE(float(delta_e.mean()), float(np.percentile(delta_e, PERCENTILE)))
