"""Extrapolates the outermost sampled views, from the projector pixels that they share with their neighbours."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial import KDTree
from torch import Tensor

from labrig.calibration.surrogates.pose_model import PoseModel
from labrig.calibration.surrogates.warping import WarpingSurrogate
from labrig.core.errors import InputError
from labrig.core.grouping import group_by
from labrig.core.pose import Pose

MARGIN_FRACTIONS = (0.5, 0.8, 1.0)
MAX_NEIGHBOUR_COUNT = 2
MIN_CONFIDENCE = 0.3
MAX_MATCH_DISTANCE = 0.01  # In a pattern that spans -1 to 1.
MEDIAN_SIZE_PX = 7


def create_extrapolated_grids(
    pose_models: Sequence[PoseModel], poses: Sequence[Pose], margin_deg: float
) -> dict[int, list[Tensor]]:
    """Return, by pose index, grids that resample its frames to views up to `margin_deg` further out."""
    if not all(isinstance(pose_model.surrogate, WarpingSurrogate) for pose_model in pose_models):
        raise InputError(
            'anypose.pose_margin_deg needs a surrogate with a warp. Use surrogate = "light", or set it to 0.'
        )
    orbit = max(group_by(poses, lambda pose: (pose.zoom_mm, pose.distance_mm)).values(), key=len, default=[])
    if len(orbit) < 2:
        raise InputError("anypose.pose_margin_deg needs two sampled angles at one zoom. Add a pose, or set it to 0.")
    grids = {}
    for direction in (1, -1):
        outer_pose, *inner_poses = sorted(orbit, key=lambda pose: -direction * pose.angle_deg)
        outer_model = pose_models[poses.index(outer_pose)]
        disparities = {
            abs(outer_pose.angle_deg - pose.angle_deg): _compute_disparity(outer_model, pose_models[poses.index(pose)])
            for pose in inner_poses[:MAX_NEIGHBOUR_COUNT]
        }
        grids[poses.index(outer_pose)] = [
            _invert_flow(_extrapolate_flow(disparities, fraction * margin_deg)).to(outer_model.device)
            for fraction in MARGIN_FRACTIONS
        ]
    return grids


def _compute_disparity(outer_model: PoseModel, inner_model: PoseModel) -> np.ndarray:
    """Return H x W x 2: for each pixel of the outer view, the row and column offset to it in the inner view, or NaN."""
    (outer_grid, is_outer_lit), (inner_grid, is_inner_lit) = map(_get_correspondence, (outer_model, inner_model))
    distances, indices = KDTree(inner_grid[is_inner_lit]).query(outer_grid[is_outer_lit])
    offsets, disparity = (
        np.argwhere(is_inner_lit)[indices] - np.argwhere(is_outer_lit),
        np.full_like(outer_grid, np.nan),
    )
    disparity[is_outer_lit] = np.where(distances[:, None] < MAX_MATCH_DISTANCE, offsets, np.nan)
    return disparity


def _get_correspondence(pose_model: PoseModel) -> tuple[np.ndarray, np.ndarray]:
    surrogate = pose_model.surrogate
    assert isinstance(surrogate, WarpingSurrogate)
    return surrogate.grid[0].cpu().numpy(), surrogate.confidence.cpu().numpy() > MIN_CONFIDENCE


def _extrapolate_flow(disparities: dict[float, np.ndarray], angle_deg: float) -> np.ndarray:
    """Use every neighbour where all of them see the point, and otherwise the nearest one alone."""
    nearest_gap = min(disparities)
    flow = _evaluate_polynomial(disparities, angle_deg)
    flow = np.where(np.isnan(flow), _evaluate_polynomial({nearest_gap: disparities[nearest_gap]}, angle_deg), flow)
    return _fill_and_smooth(flow)


def _evaluate_polynomial(disparities: dict[float, np.ndarray], angle_deg: float) -> np.ndarray:
    """Evaluate the Lagrange polynomial through each pixel's positions. The keys are the inner views' angular gaps."""
    weighted_disparities = [
        disparity * math.prod((angle_deg + other) / (other - gap) for other in (0, *disparities) if other != gap)
        for gap, disparity in disparities.items()
    ]
    return np.sum(weighted_disparities, axis=0)


def _invert_flow(flow: np.ndarray) -> Tensor:
    """Return the `grid_sample` grid that moves each pixel by `flow`."""
    shape = np.array(flow.shape[:2])
    pixels = np.indices(flow.shape[:2]).transpose(1, 2, 0)
    # The camera orbits the object, so where two pixels collide, the one that moves less is in front.
    order = np.argsort(-np.linalg.norm(flow, axis=2), axis=None, kind="stable")
    moves = flow.reshape(-1, 2)[order]
    targets = (pixels.reshape(-1, 2)[order] + moves).round().astype(int)
    is_inside = ((targets >= 0) & (targets < shape)).all(axis=1)
    backward_flow = np.full_like(flow, np.nan)
    backward_flow[*targets[is_inside].T] = -moves[is_inside]
    sources = pixels + _fill_and_smooth(backward_flow)
    return torch.tensor((2 * sources + 1) / shape - 1, dtype=torch.float32).flip(-1)[None]


def _fill_and_smooth(flow: np.ndarray) -> np.ndarray:
    nearest = ndimage.distance_transform_edt(np.isnan(flow[..., 0]), return_distances=False, return_indices=True)
    filled = ndimage.median_filter(np.nan_to_num(flow[*nearest]), MEDIAN_SIZE_PX, axes=(0, 1))
    return ndimage.uniform_filter(filled, MEDIAN_SIZE_PX, axes=(0, 1))
