"""Bundle adjustment of views that share a lens. It assumes no path, so it also fits a tripod that is moved by hand."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
lazy from scipy.optimize import least_squares

# Image coordinates are in units of half the frame's shorter side. The scene is centred on the origin, at a distance
# of 1 from the first camera.
TRACK_SIGMA = 0.001  # 0.12 px at a height of 240.
RESIDUAL_INFLATION = 3  # Neighbouring tracks share their errors, which a covariance from the residuals ignores.
OUTLIER_SIGMAS = 4
PRIOR_FOCAL_LENGTH, LOG_FOCAL_SIGMA = 3.0, 1.0  # A vertical field of view of 37°.
LENS_SIGMAS = np.array([0.03, 0.03, 0.1, 0.02])  # The principal point, and two radial distortion terms.
GAUGE_SIGMA = 1e-3
PARAMETER_SCALE = 0.1
MAX_EVALUATIONS = 40


@dataclass(frozen=True)
class Camera:
    rotation_vector: np.ndarray  # From the scene to the camera, whose axes are right, down and forward.
    translation: np.ndarray
    focal_length: float

    @property
    def rotation(self) -> np.ndarray:
        return cv2.Rodrigues(self.rotation_vector)[0]

    def project_points(self, points: np.ndarray) -> np.ndarray:
        local = points @ self.rotation.T + self.translation
        return self.focal_length * local[:, :2] / local[:, 2:]


@dataclass(frozen=True)
class Fit:
    parameters: np.ndarray
    cost: float
    covariance: np.ndarray


@dataclass(frozen=True)
class Bundle:
    cameras: list[Camera]
    lens: np.ndarray
    points: np.ndarray  # One for each track, with NaN for an outlier or a track in fewer than two views.
    cost: float
    median_error: float
    rotation_covariances: list[np.ndarray]


def undistort_points(observed: np.ndarray, lens: np.ndarray, magnification: float = 1.0) -> np.ndarray:
    centred = observed - lens[:2]
    squared_radius = (centred**2).sum(axis=-1, keepdims=True) / magnification**2
    return centred * (1 + lens[2] * squared_radius + lens[3] * squared_radius**2)


def weight_errors(errors: np.ndarray) -> np.ndarray:
    """Convert image errors to residuals whose squares are the soft L1 loss. Priors must keep the squared loss."""
    sigmas = errors.ravel() / TRACK_SIGMA
    return sigmas * np.sqrt(2 / (1 + np.sqrt(1 + sigmas**2)))


def fit_parameters(compute_residuals: Callable[[np.ndarray], np.ndarray], initial: np.ndarray) -> Fit:
    """The residuals must be in standard deviations. The covariance assumes that they are at least that large."""
    solution = least_squares(compute_residuals, initial, x_scale=PARAMETER_SCALE, ftol=1e-3, max_nfev=MAX_EVALUATIONS)
    variance = max(1.0, RESIDUAL_INFLATION**2 * 2 * solution.cost / len(solution.fun))
    return Fit(solution.x, solution.cost, variance * np.linalg.pinv(solution.jac.T @ solution.jac, rcond=1e-14))


def adjust_bundle(
    observed: np.ndarray, focal_groups: Sequence[int], initial: Sequence[np.ndarray] | Bundle, stride: int = 1
) -> Bundle:
    """Fit V x N x 2 tracks, with NaN where unseen, using every `stride`th. Views in a group share a focal length.

    `initial` is a rotation vector for each view, or an earlier result, whose outliers are then excluded.
    """
    is_usable = np.isfinite(observed[..., 0]).sum(axis=0) >= 2
    problem = _Problem(focal_groups)
    if isinstance(initial, Bundle):
        is_usable &= np.isfinite(initial.points[:, 0])
        parameters = problem.pack_parameters(initial.cameras, initial.lens)
    else:
        cameras = [Camera(vector, np.array([0.0, 0, 1]), PRIOR_FOCAL_LENGTH) for vector in initial]
        parameters = problem.pack_parameters(cameras, np.zeros(len(LENS_SIGMAS)))
    used = observed[:, is_usable][:, ::stride]
    fit = fit_parameters(lambda values: problem.compute_residuals(values, used), parameters)
    cameras, lens = problem.unpack_parameters(fit.parameters)
    usable_points, residuals = _triangulate_points(cameras, lens, observed[:, is_usable])
    errors = np.linalg.norm(residuals, axis=2).max(axis=0)
    median_error = float(np.median(errors))
    is_inlier = errors < OUTLIER_SIGMAS * max(median_error, TRACK_SIGMA)
    points = np.full((len(is_usable), 3), np.nan)
    points[is_usable] = np.where(is_inlier[:, None], usable_points, np.nan)
    rotation_slices = [slice(6 * index, 6 * index + 3) for index in range(len(cameras) - 1)]
    covariances = [np.zeros((3, 3)), *(fit.covariance[indices, indices] for indices in rotation_slices)]
    return Bundle(cameras, lens, points, fit.cost, median_error, covariances)


class _Problem:
    """The parameters are each later view's rotation and translation, each group's log focal length, and the lens."""

    def __init__(self, focal_groups: Sequence[int]) -> None:
        self._focal_groups = focal_groups

    def pack_parameters(self, cameras: Sequence[Camera], lens: np.ndarray) -> np.ndarray:
        focal_lengths = {group: camera.focal_length for group, camera in zip(self._focal_groups, cameras, strict=True)}
        motions = [np.r_[camera.rotation_vector, camera.translation] for camera in cameras[1:]]
        return np.concatenate([*motions, np.log([focal_lengths[group] for group in sorted(focal_lengths)]), lens])

    def unpack_parameters(self, parameters: np.ndarray) -> tuple[list[Camera], np.ndarray]:
        motions, log_focals, lens = np.split(parameters, [6 * (len(self._focal_groups) - 1), -len(LENS_SIGMAS)])
        motions = np.vstack([[0, 0, 0, 0, 0, 1], motions.reshape(-1, 6)])
        views = zip(motions, self._focal_groups, strict=True)
        return [Camera(motion[:3], motion[3:], float(np.exp(log_focals[group]))) for motion, group in views], lens

    def compute_residuals(self, parameters: np.ndarray, observed: np.ndarray) -> np.ndarray:
        cameras, lens = self.unpack_parameters(parameters)
        points, residuals = _triangulate_points(cameras, lens, observed)
        priors = [
            np.log(cameras[0].focal_length / PRIOR_FOCAL_LENGTH) / LOG_FOCAL_SIGMA,
            points[:, 2].mean() / GAUGE_SIGMA,  # Images cannot give the scene's scale.
            *lens / LENS_SIGMAS,
        ]
        return np.concatenate([weight_errors(residuals[np.isfinite(observed[..., 0])]), priors])


def _triangulate_points(
    cameras: Sequence[Camera], lens: np.ndarray, observed: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the point nearest to each track's rays, and V x N x 2 reprojection errors, which are 0 where unseen."""
    is_seen = np.isfinite(observed[..., :1])
    normal_matrices, right_sides = (
        np.zeros((observed.shape[1], 3, 3)) + 1e-7 * np.eye(3),
        np.zeros((observed.shape[1], 3)),
    )
    image_points = []
    for camera, view, is_seen_in_view in zip(cameras, np.nan_to_num(observed), is_seen, strict=True):
        image_points.append(undistort_points(view, lens, camera.focal_length / cameras[0].focal_length))
        rotation = camera.rotation
        rays = image_points[-1] @ rotation[:2] + camera.focal_length * rotation[2]
        rays /= np.linalg.norm(rays, axis=1, keepdims=True)
        projectors = np.where(is_seen_in_view[..., None], np.eye(3) - rays[:, :, None] * rays[:, None], 0)
        normal_matrices += projectors
        right_sides -= projectors @ (camera.translation @ rotation)
    points = np.linalg.solve(normal_matrices, right_sides[..., None])[..., 0]
    projected = np.stack([camera.project_points(points) for camera in cameras])
    return points, np.where(is_seen, projected - image_points, 0)
