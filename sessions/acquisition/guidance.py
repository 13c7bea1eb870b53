"""Tells the operator of a manual stage the measured angle, until it is the commanded one."""

from collections.abc import Callable, Collection

from labrig.calibration.reconstruction import Reconstruction, reconstruct_scene, select_keyframes
from labrig.calibration.tracks import Tracks
from labrig.core.errors import DeviceError
from labrig.core.pose import Pose
from labrig.drivers.operator import confirm_action
from labrig.sessions.acquisition.pose_meter import MAX_SCALE_SIGMA

MIN_VIEW_COUNT = 3
TOLERANCE_DEG = 0.5
MAX_ADJUSTMENTS = 30


class OperatorGuide:
    """`capture_tracks` takes the pose at which the camera stands."""

    def __init__(
        self,
        move_to_pose: Callable[[Pose], None],
        capture_tracks: Callable[[Pose], Tracks],
        show_message: Callable[[str], None],
    ) -> None:
        self._move_to_pose, self._capture_tracks, self._show_message = move_to_pose, capture_tracks, show_message
        self._reconstruction: Reconstruction | None = None
        self._is_prepared = False

    def guide_to_pose(self, pose: Pose, planned_poses: Collection[Pose], known_views: dict[Pose, Tracks]) -> None:
        """The operator has just set `pose` by eye. `known_views` are the poses that the session has surveyed."""
        if not self._is_prepared:
            self._prepare_reconstruction(pose, planned_poses, dict(known_views))
        if self._reconstruction is None:
            return
        for _ in range(MAX_ADJUSTMENTS):
            if (estimate := self._reconstruction.locate_view(self._capture_tracks(pose))) is None:
                self._show_message(f"The angle at {pose} cannot be measured: too few fringes match the other views.")
                return
            angle_deg = self._reconstruction.reference.angle_deg + estimate.angle_deg.value
            if abs(error_deg := angle_deg - pose.angle_deg) <= TOLERANCE_DEG:
                self._show_message(f"The camera is at {angle_deg:.1f}°.")
                return
            confirm_action(
                f"The camera is at {angle_deg:.1f}°. For {pose}, move it {abs(error_deg):.1f}° to its "
                f"{'left' if error_deg > 0 else 'right'}, keep the object centred, and step out of the light."
            )
        raise DeviceError(f"stage: the camera is not within {TOLERANCE_DEG}° of {pose} after {MAX_ADJUSTMENTS} moves.")

    def _prepare_reconstruction(self, pose: Pose, planned_poses: Collection[Pose], views: dict[Pose, Tracks]) -> None:
        """Measuring needs three views. They may be set roughly, except for the one that defines 0°."""
        self._is_prepared = True
        keyframes = select_keyframes({pose, *planned_poses, *views}, MIN_VIEW_COUNT)
        if len(keyframes) == MIN_VIEW_COUNT:
            if missing := sorted((key for key in keyframes if key not in views), key=lambda key: key != pose):
                self._show_message(
                    f"To measure angles, labrig first needs rough views from {', '.join(map(str, missing))}."
                )
            for keyframe in missing:
                self._move_to_pose(keyframe)
                views[keyframe] = self._capture_tracks(keyframe)
            self._move_to_pose(pose)
            reconstruction = reconstruct_scene({keyframe: views[keyframe] for keyframe in keyframes})
            if reconstruction and reconstruction.angle_scale_sigma <= MAX_SCALE_SIGMA:
                self._reconstruction = reconstruction
                return
        if len(keyframes) > 1:
            self._show_message("These poses and this scene do not allow measuring the angle. Set it with a protractor.")
