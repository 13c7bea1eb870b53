"""Quadratic approximations of ΔE² around the grey scene, in the camera's pixels and in the projector's."""

from collections.abc import Sequence
from itertools import combinations

import torch
import torch.nn.functional as F
from torch import Tensor

from labrig.calibration.surrogates.pose_model import PoseModel
from labrig.metrics.delta_e import compute_ciede2000, convert_to_lab

CAMERA_STEP, PROJECTOR_STEP = 2 / 255, 4 / 255  # For finite differences.
PROJECTOR_MAP_DOWNSCALE = 4
UNLIT_RESPONSE_FRACTION = 0.2  # Of the mean response to the projector. Pixels below it get mostly bounce light.
VISIBLE_COVERAGE_FRACTION = 0.1  # Of the mean number of camera pixels that a projector pixel lights.
RIDGE = 0.01
MIN_EIGENVALUE = 100.0  # So that a ΔE of 1 never takes more than a tenth of the projector's range.


def apply_pixel_matrices(matrices: Tensor, images: Tensor) -> Tensor:
    """Multiply each pixel of N x 3 x H x W `images` by its own matrix. `matrices` is 3 x 3 x H x W."""
    product = matrices[:, 0] * images[:, :1]
    for channel in (1, 2):
        product = torch.addcmul(product, matrices[:, channel], images[:, channel, None])
    return product


@torch.no_grad()
def compute_camera_metric(grey_frame: Tensor) -> Tensor:
    """Return the 3 x 3 x H x W matrices G for which a small change c of a pixel has ΔE² = cᵀGc."""
    centre = grey_frame.clamp(2 * CAMERA_STEP, 1 - 2 * CAMERA_STEP)

    def compute_quadratic_form(direction: Tensor) -> Tensor:
        offset = CAMERA_STEP * direction[:, None, None]
        delta_e = compute_ciede2000(convert_to_lab(centre + offset), convert_to_lab(centre - offset))[0]
        return (delta_e / (2 * CAMERA_STEP)).square()

    axes, metric = torch.eye(3, device=centre.device), centre.new_zeros(3, 3, *centre.shape[-2:])
    for index, axis in enumerate(axes):
        metric[index, index] = compute_quadratic_form(axis)
    for row, column in combinations(range(3), 2):
        sum_form, difference_form = (compute_quadratic_form(axes[row] + sign * axes[column]) for sign in (1, -1))
        metric[row, column] = metric[column, row] = (sum_form - difference_form) / 4
    return metric


class Preconditioner:
    """Coordinates for a perturbation in which a unit step causes a ΔE of about 1, at any pixel and in any colour."""

    def __init__(self, pose_models: Sequence[PoseModel], camera_metrics: Sequence[Tensor]) -> None:
        sums = torch.stack(list(map(_project_metric, pose_models, camera_metrics, strict=True))).sum(dim=0)
        metric_sums, coverage = sums[:3], sums[3].sum(dim=0).clamp(min=0)
        mean_coverage = coverage.mean().clamp(min=1e-9)
        mean_metric = metric_sums.mean(dim=(2, 3), keepdim=True) / mean_coverage
        prior_weight = VISIBLE_COVERAGE_FRACTION * mean_coverage
        metric = (metric_sums + prior_weight * mean_metric) / (coverage + prior_weight) + RIDGE * mean_metric
        metric = metric.permute(2, 3, 0, 1).cpu()
        eigenvalues, eigenvectors = torch.linalg.eigh((metric + metric.mT) / 2)
        size = pose_models[0].pattern_size

        def compute_power(exponent: float) -> Tensor:
            matrices = (
                eigenvectors * eigenvalues.clamp(min=MIN_EIGENVALUE)[..., None, :] ** exponent
            ) @ eigenvectors.mT
            return F.interpolate(matrices.permute(2, 3, 0, 1).to(sums.device), size, mode="bilinear")

        # What no sampled pose sees stays grey. No budget could limit it, and a person would still see it.
        visibility = F.interpolate((coverage / prior_weight).clamp(max=1)[None, None], size, mode="bilinear")
        self.to_pattern = (compute_power(-0.5) * visibility).contiguous()  # Symmetric, so it also maps gradients.
        self.from_pattern = compute_power(0.5).contiguous()


@torch.enable_grad()
def _project_metric(pose_model: PoseModel, camera_metric: Tensor) -> Tensor:
    """Return 4 x 3 maps for the projector: the sums of JᵀGJ over the pixels that it lights, then their count."""
    with torch.no_grad():
        steps = PROJECTOR_STEP * torch.eye(3, device=pose_model.device)[:, :, None, None]
        jacobian = pose_model.predict_change(pose_model.create_grey_patterns(3) + steps) / PROJECTOR_STEP
        response = jacobian.sum(dim=(0, 1))
        unlit_response = UNLIT_RESPONSE_FRACTION * response.mean()
        count_weight = response / (response.square() + unlit_response.square() + 1e-12)
        weights = torch.cat([apply_pixel_matrices(camera_metric, jacobian), count_weight.expand(1, 3, -1, -1)])
    patterns = pose_model.create_grey_patterns(len(weights)).requires_grad_()
    (sums,) = torch.autograd.grad(pose_model.predict_change(patterns), patterns, weights)
    return F.avg_pool2d(sums, PROJECTOR_MAP_DOWNSCALE, ceil_mode=True)
