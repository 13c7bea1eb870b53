"""Keeps a session's measured poses in its log, and retires the frames that were filed under a wrong pose."""

from collections.abc import Callable, Collection, Iterable, Sequence

from labrig.calibration.tracks import Tracks
from labrig.core.hashing import compute_key
from labrig.core.pose import Pose
from labrig.drivers.rig.rig import Rig
from labrig.sessions.acquisition.pose_meter import PoseError, PoseMeter
from labrig.sessions.acquisition.survey import load_tracks
from labrig.sessions.storage.events import CheckEvent, CheckResult, PoseEvent, RetireEvent
from labrig.sessions.storage.records import CHECK_TOPIC, SURVEY_TOPIC, Survey, Unit
from labrig.sessions.storage.store import SessionStore

MEASUREMENT_TOPIC = "pose measurement"


class PoseLog:
    def __init__(self, rig: Rig, store: SessionStore, report_findings: Callable[[Sequence[CheckResult]], None]) -> None:
        self._rig, self._store, self._meter, self._report_findings = rig, store, PoseMeter(rig), report_findings
        self._views: dict[Pose, Tracks] = {}

    def load_views(self) -> dict[Pose, Tracks]:
        """Return the tracks of each surveyed pose, in the order of their surveys."""
        self._views = {
            pose: self._views[pose] if pose in self._views else load_tracks(self._store, pose)
            for pose in self._store.index.surveys
        }
        return self._views

    def measure_new_pose(self, pose: Pose, tracks: Tracks) -> list[PoseEvent]:
        """Return the events to commit with the pose's survey. Raises PoseError."""
        events = self._meter.measure_new_pose(pose, {**self.load_views(), pose: tracks})
        if self._refuses_errors():
            self._refuse_errors(events)
        return events

    def finish_measurement(self, poses: Collection[Pose]) -> None:
        """Measure those of `poses` that are surveyed against all of them, once. Raises PoseError."""
        surveys = self._store.index.surveys
        views = {pose: tracks for pose, tracks in self.load_views().items() if pose in poses}
        key = compute_key(MEASUREMENT_TOPIC, sorted(surveys[pose].tracks for pose in views))
        if len(views) > 1 and key not in self._store.index.units:
            events = self._meter.measure_poses(views)
            if self._refuses_errors():
                self._refuse_errors(events)
            else:
                self._warn_of_errors(events)
            self._store.commit_units([Unit(key=key, topic=MEASUREMENT_TOPIC)], *events)

    def is_angle_verified(self, pose: Pose) -> bool:
        """0° needs no measurement, because it defines the others."""
        event = self._store.index.measured_poses.get(pose)
        return not pose.angle_deg or (event is not None and event.measured_angle_deg is not None)

    def retire_poses(self, poses: Collection[Pose]) -> None:
        """Retire every unit with a frame or a survey at one of `poses`, so that a resume captures it again."""
        units = self._store.index.units.values()
        if keys := tuple(unit.key for unit in units if any(pose in poses for pose in _get_unit_poses(unit))):
            self._store.log_event(RetireEvent(units=keys))
            self._store.reload_index()

    def _refuses_errors(self) -> bool:
        """A format-1 session has frames from before angles were measured, and must keep them."""
        check = self._store.index.get_last_event(CheckEvent)
        return not self._rig.has_manual_stage and (check is None or check.measures_poses)

    def _warn_of_errors(self, events: Collection[PoseEvent]) -> None:
        try:
            self._meter.check_measurements(events)
        except PoseError as error:
            self._report_findings([CheckResult("measured pose", str(error).rstrip("."), "warning")])

    def _refuse_errors(self, events: Collection[PoseEvent]) -> None:
        """A stage that failed once casts doubt on every angle without a measurement, as the check's anchors are."""
        try:
            self._meter.check_measurements(events)
        except PoseError as error:
            index = self._store.index
            checked_poses = {*_get_unit_poses(unit) for unit in index.find_units_by_topic(CHECK_TOPIC)}
            data_poses = {frame.pose for frame in index.get_pattern_frames()}
            candidates = {*index.surveys, *checked_poses - data_poses}
            self.retire_poses({*error.poses, *(pose for pose in candidates if not self.is_angle_verified(pose))})
            raise


def _get_unit_poses(unit: Unit) -> Iterable[Pose]:
    return [Survey(**unit.result).pose] if unit.topic == SURVEY_TOPIC else (frame.pose for frame in unit.frames)
