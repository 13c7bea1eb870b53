"""Measures each pose from its fringe tracks, and refuses a motorised stage that is not where it was sent."""

import math
from collections.abc import Collection, Mapping
from dataclasses import astuple, replace
from itertools import compress

import numpy as np

from labrig.calibration.reconstruction import (
    Estimate,
    Reconstruction,
    ViewEstimate,
    measure_magnification,
    reconstruct_scene,
    select_keyframes,
)
from labrig.calibration.tracks import Tracks
from labrig.core.errors import DeviceError
from labrig.core.pose import Pose
from labrig.core.settings import lowercase_keys
from labrig.drivers.rig.rig import Rig
from labrig.sessions.storage.events import PoseEvent

MAX_ANGLE_ERROR_DEG = 1.0
MAX_ZOOM_ERROR_MM, MAX_DISTANCE_ERROR_MM, MAX_RELATIVE_ERROR = 1.0, 10.0, 0.25
# A value is verified if its standard deviation is at most this.
MAX_ANGLE_SIGMA_DEG, MAX_SCALE_SIGMA, MAX_RATIO_SIGMA = 0.15, 0.02, 0.005
UNVERIFIED_SIGMAS, MAX_NONLINEARITY = 3, 0.05
# A wider range of angles, by this factor, is worth a new reconstruction.
VERIFIED_SPAN_GROWTH, UNVERIFIED_SPAN_GROWTH = 2.0, 1.25
MAX_LISTED_POSES = 4


class PoseError(DeviceError):
    """The camera was not at the commanded `poses`."""

    def __init__(self, message: str, poses: Collection[Pose]) -> None:
        super().__init__(message)
        self.poses = poses


class PoseMeter:
    def __init__(self, rig: Rig) -> None:
        self._rig, self._config = rig, rig.config
        self._radius_mm = self._config.radius_mm or getattr(
            rig.bench if rig.config.has_mock_camera else None, "radius_mm", None
        )
        self._keyframes: list[Pose] = []
        self._reconstruction: Reconstruction | None = None
        self._estimates: dict[Pose, ViewEstimate | None] = {}

    def measure_new_pose(self, pose: Pose, views: Mapping[Pose, Tracks]) -> list[PoseEvent]:
        """Measure `pose`, and every other view too if it widens their range enough."""
        keyframes = select_keyframes(views)
        is_verified = self._reconstruction is not None and self._reconstruction.angle_scale_sigma <= MAX_SCALE_SIGMA
        growth = VERIFIED_SPAN_GROWTH if is_verified else UNVERIFIED_SPAN_GROWTH
        has_more_keyframes = not is_verified and len(keyframes) > len(self._keyframes)
        if has_more_keyframes or _compute_span_deg(keyframes) >= growth * max(_compute_span_deg(self._keyframes), 1):
            return self.measure_poses(views)
        return self._locate_views([pose], views)

    def measure_poses(self, views: Mapping[Pose, Tracks]) -> list[PoseEvent]:
        """Measure every view against the best reconstruction that they allow."""
        if (keyframes := select_keyframes(views)) != self._keyframes:
            self._keyframes, self._estimates = keyframes, {}
            # On a turntable the object turns under the projector, so a pattern's point is not one surface point.
            is_rigid = self._config.moves == "camera"
            self._reconstruction = reconstruct_scene({pose: views[pose] for pose in keyframes}) if is_rigid else None
        return self._locate_views(views, views)

    def check_measurements(self, events: Collection[PoseEvent]) -> None:
        """Raise PoseError if the latest measurements, `events`, show that a pose was not reached."""
        self._check_angles()
        for event in events:
            self._check_length(event.pose, "zoom", event.zoom_mm, event.measured_zoom_mm, MAX_ZOOM_ERROR_MM)
            self._check_length(
                event.pose, "distance", event.distance_mm, event.measured_distance_mm, MAX_DISTANCE_ERROR_MM
            )

    def _locate_views(self, poses: Collection[Pose], views: Mapping[Pose, Tracks]) -> list[PoseEvent]:
        if self._reconstruction:
            self._estimates |= {pose: self._reconstruction.locate_view(views[pose]) for pose in poses}
        return [self._create_event(pose, views) for pose in poses]

    def _create_event(self, pose: Pose, views: Mapping[Pose, Tracks]) -> PoseEvent:
        angle_deg = zoom_mm = distance_mm = None
        focal_mm, unzoomed_pose = self._config.focal_mm, replace(pose, zoom_mm=0)
        if (reconstruction := self._reconstruction) and (estimate := self._estimates.get(pose)):
            reference = reconstruction.reference
            angle_deg = _get_verified_angle(reconstruction, estimate)
            if reconstruction.angle_scale_sigma <= MAX_SCALE_SIGMA:
                zoom_mm = _convert_ratio(estimate.magnification, focal_mm, reference.zoom_mm)
                distance_mm = _convert_ratio(estimate.radius_ratio, self._radius_mm, reference.distance_mm)
        if zoom_mm is None and pose.zoom_mm and unzoomed_pose in views:
            magnification = measure_magnification(views[pose], views[unzoomed_pose])
            zoom_mm = _convert_ratio(Estimate(magnification, 0), focal_mm, 0) if magnification else None
        return PoseEvent(
            **vars(pose), measured_angle_deg=angle_deg, measured_zoom_mm=zoom_mm, measured_distance_mm=distance_mm
        )

    def _check_angles(self) -> None:
        """Where the scale of the angles is uncertain, their direction and their ratios are still known."""
        estimates = {pose: estimate for pose, estimate in self._estimates.items() if estimate}
        if (reconstruction := self._reconstruction) is None or not estimates:
            return
        reference_deg, scale_sigma = reconstruction.reference.angle_deg, reconstruction.angle_scale_sigma
        commanded = np.array([pose.angle_deg - reference_deg for pose in estimates])
        measured, sigmas = np.array([astuple(estimate.angle_deg) for estimate in estimates.values()]).T
        is_verified = np.array([_get_verified_angle(reconstruction, item) is not None for item in estimates.values()])
        scale_range = math.exp(UNVERIFIED_SIGMAS * min(scale_sigma, 1))
        nearest_possible = commanded.clip(*np.sort([measured / scale_range, measured * scale_range], axis=0))
        travel_ratio = float(measured @ commanded / max(commanded @ commanded, 1))
        nonlinearity_deg = np.abs(measured - travel_ratio * commanded)
        unverified_error_deg = np.maximum(
            np.abs(commanded - nearest_possible), nonlinearity_deg - MAX_NONLINEARITY * np.abs(measured)
        )
        error_deg = np.where(
            is_verified, np.abs(measured - commanded), unverified_error_deg - UNVERIFIED_SIGMAS * sigmas
        )
        if not (is_wrong := error_deg > MAX_ANGLE_ERROR_DEG).any():
            return
        angles_deg = dict(compress(zip(estimates, reference_deg + measured, strict=True), is_wrong))
        qualifier = "" if scale_sigma <= MAX_SCALE_SIGMA else "about "
        listing = [f"{qualifier}{angle_deg:.1f}° when sent to {pose}" for pose, angle_deg in angles_deg.items()]
        is_proportional = nonlinearity_deg.max() < MAX_ANGLE_ERROR_DEG / 2
        raise PoseError(
            f"stage: the camera was at {', '.join(listing[:MAX_LISTED_POSES])} (limit {MAX_ANGLE_ERROR_DEG:g}°). "
            f"{self._advise_on_angles(travel_ratio, scale_sigma, is_proportional)}".strip(),
            angles_deg.keys(),
        )

    def _advise_on_angles(self, travel_ratio: float, scale_sigma: float, is_proportional: bool) -> str:
        if self._rig.has_manual_stage:
            return ""
        if not is_proportional or not travel_ratio:
            return "No single scale explains that. Check for a jam, a slipping belt or backlash, then resume."
        if travel_ratio < 0:
            advice = self._advise_on_scale("angle", travel_ratio if scale_sigma <= MAX_SCALE_SIGMA else -1)
            return f"It runs backwards: a positive angle must move the camera to its right. {advice}"
        return f"It travels {travel_ratio:.1%} of each move. {self._advise_on_scale('angle', travel_ratio)}"

    def _advise_on_scale(self, axis_name: str, travel_ratio: float) -> str:
        if isinstance(axis := lowercase_keys(self._config.stage).get(axis_name), Mapping):
            scale = float(lowercase_keys(axis).get("scale", 1)) / travel_ratio
            return f"Set scale = {scale:.4g} under [stage.{axis_name}], and resume with --rig."
        return f"Multiply the scale of the driver's {axis_name} by {1 / travel_ratio:.4g}, and resume."

    def _check_length(
        self, pose: Pose, name: str, commanded_mm: float, measured_mm: float | None, limit_mm: float
    ) -> None:
        """An offset that was not commanded, such as that of an eccentric rail, is only recorded."""
        limit_mm = max(limit_mm, MAX_RELATIVE_ERROR * abs(commanded_mm))
        if not commanded_mm or measured_mm is None or abs(measured_mm - commanded_mm) <= limit_mm:
            return
        is_motorised = name == "distance" or self._rig.zoom.mode == "stage"
        advice = self._advise_on_scale(name, measured_mm / commanded_mm) if is_motorised and measured_mm else ""
        raise PoseError(
            f"stage: the {name} was {measured_mm:+.1f} mm at {pose} (limit {limit_mm:g} mm). Check "
            f"{'focal_mm' if name == 'zoom' else 'radius_mm'} in the rig file, and that the {name} moves freely. "
            f"{advice}".strip(),
            [pose],
        )


def _get_verified_angle(reconstruction: Reconstruction, estimate: ViewEstimate) -> float | None:
    angle, scale_sigma = estimate.angle_deg, reconstruction.angle_scale_sigma
    if scale_sigma > MAX_SCALE_SIGMA or math.hypot(angle.sigma, scale_sigma * angle.value) > MAX_ANGLE_SIGMA_DEG:
        return None
    return round(reconstruction.reference.angle_deg + angle.value, 2) + 0.0


def _convert_ratio(ratio: Estimate, length_mm: float | None, reference_offset_mm: float) -> float | None:
    """Return the offset from `length_mm`, given a ratio to the reference view's length."""
    if length_mm is None or ratio.sigma > MAX_RATIO_SIGMA:
        return None
    return round((length_mm + reference_offset_mm) * ratio.value - length_mm, 2) + 0.0


def _compute_span_deg(poses: Collection[Pose]) -> float:
    return float(np.ptp([pose.angle_deg for pose in poses])) if poses else 0.0
