"""Reconstructs the scene from a few views' fringe tracks, and measures the pose of any view against it."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from labrig.calibration.bundle import Bundle, Camera, adjust_bundle, fit_parameters, undistort_points, weight_errors
from labrig.calibration.tracks import Tracks
from labrig.core.pose import Pose

KEYFRAME_COUNT = 5
MIN_KEYFRAME_SPACING_DEG = 2
MIN_POINT_COUNT = 30
COARSE_POINT_COUNT = 100
MAX_MEDIAN_ERROR = 0.008  # 1 px at a height of 240. More means that the object or the projector moved.
MIN_RELATIVE_DEPTH = 0.04  # The scene's thickness divided by its width. Two views of a flatter one have two solutions.
MIN_MIRROR_COST_RATIO = 1.5
MIN_VERTICAL_COMPONENT = 0.7
LOG_MAGNIFICATION_SIGMA = 0.5
AIM_WEIGHT = 0.05
UPRIGHT_AXIS = np.array([0, math.sqrt(3) / 2, 0.5])  # The orbit's axis for an upright camera at an elevation of 30°.
MAX_PRINCIPAL_POINT_OFFSET = 0.2  # A tenth of the frame's height. A larger one indicates a false minimum.


@dataclass(frozen=True)
class Estimate:
    value: float
    sigma: float


@dataclass(frozen=True)
class ViewEstimate:
    """Each is relative to the reference view."""

    angle_deg: Estimate  # Its sigma excludes that of the reconstruction's own scale.
    magnification: Estimate
    radius_ratio: Estimate


@dataclass(frozen=True)
class Reconstruction:
    reference: Pose  # Its pose is correct by definition.
    bundle: Bundle
    axis: np.ndarray  # A positive rotation about it moves the camera to its right.
    pivot: np.ndarray
    angle_scale_sigma: float  # The relative uncertainty that all angles share.

    def locate_view(self, tracks: Tracks) -> ViewEstimate | None:
        """Return None if too few of the view's tracks fit the scene."""
        is_shared = _find_shared_rows(self.bundle.points, tracks)
        if is_shared.sum() < MIN_POINT_COUNT:
            return None
        points, observed = self.bundle.points[is_shared] - self.pivot, tracks[is_shared, :2].astype(float)
        reference, lens = self.bundle.cameras[0], self.bundle.lens

        def compute_errors(parameters: np.ndarray) -> np.ndarray:
            magnification = math.exp(parameters[6])
            camera = Camera(parameters[:3], parameters[3:6], reference.focal_length * magnification)
            return camera.project_points(points) - undistort_points(observed, lens, magnification)

        def compute_residuals(parameters: np.ndarray) -> np.ndarray:
            return np.append(weight_errors(compute_errors(parameters)), parameters[6] / LOG_MAGNIFICATION_SIGMA)

        starts = (
            np.r_[camera.rotation_vector, camera.rotation @ self.pivot + camera.translation, 0]
            for camera in self.bundle.cameras
        )
        fit = fit_parameters(compute_residuals, min(starts, key=lambda start: np.abs(compute_errors(start)).mean()))
        if np.median(np.linalg.norm(compute_errors(fit.parameters), axis=1)) > MAX_MEDIAN_ERROR:
            return None
        sigmas, reference_radius = np.sqrt(fit.covariance.diagonal()), (self.pivot + reference.translation)[2]
        angle_sigma = math.sqrt(self.axis @ fit.covariance[:3, :3] @ self.axis)
        return ViewEstimate(
            Estimate(math.degrees(fit.parameters[:3] @ self.axis), math.degrees(angle_sigma)),
            Estimate(math.exp(fit.parameters[6]), float(sigmas[6])),
            Estimate(float(fit.parameters[5] / reference_radius), float(sigmas[5] / reference_radius)),
        )


def select_keyframes(poses: Collection[Pose], count: int = KEYFRAME_COUNT) -> list[Pose]:
    """Return the reference, which is the pose nearest to 0, and then the poses that most widen the range of angles."""
    ordered = sorted(poses, key=lambda pose: (abs(pose.angle_deg), abs(pose.zoom_mm), abs(pose.distance_mm), pose.slug))
    keyframes = ordered[:1]

    def compute_spacing(pose: Pose) -> float:
        return min(abs(pose.angle_deg - keyframe.angle_deg) for keyframe in keyframes)

    while 0 < len(keyframes) < count and compute_spacing(max(ordered, key=compute_spacing)) >= MIN_KEYFRAME_SPACING_DEG:
        keyframes.append(max(ordered, key=compute_spacing))
    return keyframes


def reconstruct_scene(keyframes: Mapping[Pose, Tracks]) -> Reconstruction | None:
    """The first view is the reference. Return None if the scene is flat, or its tracks do not fit one rigid scene.

    The commanded angles only start the search, and give the sign of an orbit whose axis is horizontal in the frame.
    """
    poses = _select_connected_views(keyframes)
    if len(poses) < 2:
        return None
    observed = np.stack([keyframes[pose][:, :2] for pose in poses]).astype(float)
    angles = np.radians([pose.angle_deg - poses[0].angle_deg for pose in poses])
    zooms_mm = sorted({pose.zoom_mm for pose in poses})
    focal_groups = [zooms_mm.index(pose.zoom_mm) for pose in poses]
    if (coarse_bundle := _search_bundle(observed, focal_groups, angles)) is None:
        return None
    bundle = adjust_bundle(observed, focal_groups, coarse_bundle)
    is_located = np.isfinite(bundle.points).all(axis=1)
    points = bundle.points[is_located]
    if bundle.median_error > MAX_MEDIAN_ERROR or len(points) < MIN_POINT_COUNT:
        return None
    if np.linalg.norm(bundle.lens[:2]) > MAX_PRINCIPAL_POINT_OFFSET:
        return None
    if len(poses) == 2 and _is_flat(points):
        return None
    rotation_vectors = _get_rotation_vectors(bundle)
    axis = np.linalg.svd(rotation_vectors)[2][0]
    is_vertical = math.hypot(*axis[1:]) > MIN_VERTICAL_COMPONENT
    if (axis[1] + axis[2] if is_vertical else rotation_vectors @ axis @ angles) < 0:
        axis = -axis
    widest = np.abs(rotation_vectors @ axis).argmax()
    scale_sigma = math.sqrt(axis @ bundle.rotation_covariances[widest] @ axis) / abs(rotation_vectors[widest] @ axis)
    return Reconstruction(poses[0], bundle, axis, _locate_pivot(bundle.cameras, poses), float(scale_sigma))


def measure_magnification(tracks: Tracks, reference: Tracks) -> float | None:
    """Return the scale between two views from one position. It needs no depth, so it suits any scene."""
    is_shared = _find_shared_rows(tracks, reference)
    if is_shared.sum() < MIN_POINT_COUNT:
        return None
    offsets = (view[is_shared, :2] - view[is_shared, :2].mean(axis=0) for view in (tracks, reference))
    return float(np.median(np.divide(*(np.linalg.norm(offset, axis=1) for offset in offsets))))


def _search_bundle(observed: np.ndarray, focal_groups: Sequence[int], angles: np.ndarray) -> Bundle | None:
    """Return the best fit to a subset of the tracks from several starts, or None if its mirror image fits as well.

    The tracks suggest an axis, but on a nearly flat scene that start can end in a false minimum. Reversing both the
    rotation and the depths gives nearly the same images, so each start is tried with both signs.
    """
    stride = max(1, int((np.isfinite(observed[..., 0]).sum(axis=0) >= 2).sum()) // COARSE_POINT_COUNT)
    rolls = np.outer([_measure_roll(view, observed[0]) for view in observed], [0, 0, 1])
    guessed_rotations, upright_rotations = np.outer(angles, _guess_axis(observed)), np.outer(angles, UPRIGHT_AXIS)
    starts = [rolls + guessed_rotations, rolls - guessed_rotations, upright_rotations, -upright_rotations]
    bundles = (adjust_bundle(observed, focal_groups, list(start), stride) for start in starts)
    best, *others = sorted(bundles, key=lambda bundle: bundle.cost)
    for other in others:
        is_mirrored = np.sum((_get_rotation_vectors(best) * _get_rotation_vectors(other))[:, :2]) < 0
        if is_mirrored and other.cost < MIN_MIRROR_COST_RATIO * best.cost:
            return None
    return best


def _select_connected_views(views: Mapping[Pose, Tracks]) -> list[Pose]:
    """Return the first view, and those that share enough tracks with it."""
    reference = next(iter(views.values()))
    return [pose for pose, tracks in views.items() if _find_shared_rows(tracks, reference).sum() >= MIN_POINT_COUNT]


def _get_rotation_vectors(bundle: Bundle) -> np.ndarray:
    return np.array([camera.rotation_vector for camera in bundle.cameras])


def _to_complex(points: np.ndarray) -> np.ndarray:
    return points[..., 0] + 1j * points[..., 1]


def _measure_roll(view: np.ndarray, reference: np.ndarray) -> float:
    """Return the rotation about the optical axis, which is most of an orbit that looks down."""
    return float(np.angle(np.nansum(_to_complex(view) * _to_complex(reference).conj())))


def _guess_axis(observed: np.ndarray) -> np.ndarray:
    """Return the direction in the frame that is perpendicular to most of the parallax."""
    aligned = [_to_complex(view) * np.exp(-1j * _measure_roll(view, observed[0])) for view in observed]
    parallax_angle = np.angle(np.nansum((np.array(aligned) - aligned[0]) ** 2)) / 2
    return np.array([-math.sin(parallax_angle), math.cos(parallax_angle), 0])


def _is_flat(points: np.ndarray) -> bool:
    centred = points - np.median(points, axis=0)
    width, _, thickness = np.percentile(np.abs(centred @ np.linalg.svd(centred, full_matrices=False)[2].T), 90, axis=0)
    return bool(thickness < MIN_RELATIVE_DEPTH * width)


def _locate_pivot(cameras: Sequence[Camera], poses: Sequence[Pose]) -> np.ndarray:
    """Return the point that keeps its place in every view of one distance, and is nearest to the optical axes."""
    distances_mm = sorted({pose.distance_mm for pose in poses})
    unknown_count = 5 + len(distances_mm)  # The point; its x and y in the views; and its depth at each distance.
    rows = [AIM_WEIGHT * np.eye(unknown_count)[3:5]]
    for camera, pose in zip(cameras, poses, strict=True):
        position_rows = np.eye(unknown_count)[[3, 4, 5 + distances_mm.index(pose.distance_mm)]]
        rows.append(np.pad(camera.rotation, [(0, 0), (0, unknown_count - 3)]) - position_rows)
    targets = np.concatenate([[0, 0], *(-camera.translation for camera in cameras)])
    return np.linalg.lstsq(np.vstack(rows), targets)[0][:3]


def _find_shared_rows(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return which points both arrays have. A missing one is NaN."""
    first_x, second_x = first[:, 0], second[:, 0]
    return np.isfinite(first_x + second_x)
