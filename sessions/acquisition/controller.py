"""Drives a rig for one session: visits poses, captures verified batches of frames, and logs them."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import batched

import numpy as np

from labrig.calibration.tracks import Tracks, measure_brightness_change
from labrig.core.errors import DeviceError
from labrig.core.grouping import group_by
from labrig.core.hashing import compute_key, derive_seed
from labrig.core.images import GREY_LEVEL, Image
from labrig.core.pose import Pose
from labrig.core.progress import ProgressCounter
from labrig.drivers.base import ExposureControl, has_capability
from labrig.drivers.rig.opening import wrap_device_errors
from labrig.drivers.rig.rig import Rig
from labrig.sessions.acquisition.findings import report_findings
from labrig.sessions.acquisition.guidance import OperatorGuide
from labrig.sessions.acquisition.navigator import PoseNavigator, StallError
from labrig.sessions.acquisition.pose_log import PoseLog
from labrig.sessions.acquisition.recording import save_averages, save_frame
from labrig.sessions.acquisition.sequencer import Capture, FrameRequest
from labrig.sessions.acquisition.stream import FrameStream
from labrig.sessions.acquisition.survey import SurveyRequests, load_tracks, save_survey
from labrig.sessions.acquisition.verification import FrameVerifier, SceneChangedError
from labrig.sessions.storage.events import CheckEvent, CheckResult, FindingsEvent, RetakeEvent
from labrig.sessions.storage.files import PATTERN_PREFIX
from labrig.sessions.storage.records import CAPTURE_TOPIC, Frame, FrameRole, Unit
from labrig.sessions.storage.store import SessionStore

BATCH_SIZE, FULL_RESOLUTION_BATCH_SIZE = 64, 16
AVERAGED_FRAME_COUNT = 5  # In each of a scored pattern's two captures.
MAX_ATTEMPTS = 3
SUSPECT_BRIGHTNESS_CHANGE = 0.04

type FrameCallback = Callable[[Frame, Image], object]


@dataclass(frozen=True)
class _BatchItem:
    name: str  # Empty for a grey reference.
    path: str
    pattern: Image

    @property
    def aspect_ratio(self) -> Fraction:
        return Fraction(*self.pattern.shape[:2])


class CaptureController:
    """`pattern_shape` is that of the grey pattern which anchors each pose."""

    def __init__(
        self,
        rig: Rig,
        store: SessionStore,
        pattern_shape: tuple[int, ...],
        seed: int = 0,
        full_resolution: bool = False,
    ) -> None:
        self.rig, self.store, self.stream = rig, store, FrameStream(rig, full_resolution)
        self.grey_pattern = np.full((*pattern_shape[:2], 3), GREY_LEVEL, np.uint8)
        self.navigator = PoseNavigator(self.stream, store, self.grey_pattern, seed)
        self.on_frame: FrameCallback | None = None
        self.show_message: Callable[[str], None] = lambda _: None
        self.planned_poses: Sequence[Pose] = ()  # A manual stage's angles are measured against views of these.
        self.pose_log = PoseLog(rig, store, self._report_findings)
        if rig.has_manual_stage and rig.config.moves == "camera":
            self.navigator.on_first_arrival = self._guide_operator
        self._guide = OperatorGuide(
            lambda pose: self.navigator.move_to_pose(pose, "guide"),
            self._capture_tracks,
            lambda text: self.show_message(text),
        )
        self._seed, self._full_resolution = seed, full_resolution
        self._visit: tuple[Pose, str, FrameVerifier] | None = None
        self._brightness_reference: Tracks | None = None
        check = store.index.get_last_event(CheckEvent)
        if check and check.exposure is not None and has_capability(rig.camera, ExposureControl):
            with wrap_device_errors("camera"):
                rig.camera.set_exposure(check.exposure)

    def capture_patterns(
        self, pose: Pose, role: FrameRole, purpose: str, patterns: Mapping[str, str], count_frames: ProgressCounter
    ) -> None:
        """Capture those of `patterns`, from name to path, that the session does not have."""
        missing = [item for item in patterns.items() if item[0] not in self.store.index.get_frames(purpose, pose)]
        count_frames(len(patterns) - len(missing))
        for batch in batched(
            missing, FULL_RESOLUTION_BATCH_SIZE if self._full_resolution else BATCH_SIZE, strict=False
        ):
            items = [_BatchItem(name, path, self.store.load_image(path)) for name, path in batch]
            # A pattern lights the area that its aspect ratio gives, so each ratio needs its own grey reference.
            for group in group_by(items, lambda item: item.aspect_ratio).values():
                self._capture_and_commit(pose, role, purpose, group)
                count_frames(len(group))

    def survey_pose(self, pose: Pose, verifier: FrameVerifier) -> None:
        """Survey the current pose without a batch of patterns."""
        survey = SurveyRequests([])
        self._commit_survey(pose, verifier, survey, self._capture_batch(pose, verifier, survey.requests)[0])

    def _capture_and_commit(self, pose: Pose, role: FrameRole, purpose: str, items: Sequence[_BatchItem]) -> None:
        verifier = self._visit_pose(pose, role)
        key = compute_key(self._seed, pose, purpose, [(item.name, item.path) for item in items])
        self.rig.reseed(derive_seed(key))
        grey_pattern = np.full_like(items[0].pattern, GREY_LEVEL)
        grey = _BatchItem("", self.store.save_image(PATTERN_PREFIX, grey_pattern), grey_pattern)
        items = [grey, *items, grey]
        frame_count = 1 if role == "calibration" else AVERAGED_FRAME_COUNT
        requests = [FrameRequest(item.pattern, frame_count, self._full_resolution) for item in items]
        survey = None if pose in self.store.index.surveys else SurveyRequests(requests)

        def save_captures(index: int, captures: Sequence[Capture]) -> Frame:
            frame, item = captures[0][requests[index].raw_index], items[index]
            record = save_frame(self.store, frame, pose, role, purpose, item.name, item.path)
            return record if role == "calibration" else save_averages(self.store, record, captures)

        all_requests = survey.requests if survey else requests
        images, records = self._capture_batch(pose, verifier, all_requests, save_captures, len(items))
        records = [replace(record, references=(records[0].path, records[-1].path)) for record in records]
        unit = Unit(key=key, topic=CAPTURE_TOPIC, frames=tuple(records))
        if survey:
            self._commit_survey(pose, verifier, survey, images, unit)
        else:
            self.store.commit_units([unit])
        if self.on_frame:
            for index, record in enumerate(unit.frames[1:-1], 1):
                self.on_frame(record, images[index])

    def _visit_pose(self, pose: Pose, visit: str) -> FrameVerifier:
        if self._visit is None or self._visit[:2] != (pose, visit):
            self._visit = None
            try:
                self._visit = pose, visit, self.navigator.move_and_verify(pose, visit)
            except StallError as error:
                self._retire_stalled_pose(error.previous_pose, pose)
                raise
        return self._visit[2]

    def _retire_stalled_pose(self, previous_pose: Pose, pose: Pose) -> None:
        """The stage may have stopped on its way to `previous_pose`, unless a measurement or a later pose denies it."""
        was_new = (
            previous_pose == next(reversed(self.store.index.surveys), None) and pose not in self.store.index.surveys
        )
        if was_new and previous_pose.angle_deg != pose.angle_deg and not self.pose_log.is_angle_verified(previous_pose):
            self.pose_log.retire_poses([previous_pose])

    def _guide_operator(self, pose: Pose) -> None:
        self._guide.guide_to_pose(pose, self.planned_poses, self.pose_log.load_views())

    def _capture_tracks(self, pose: Pose) -> Tracks:
        verifier = self.navigator.create_verifier(pose, next(self.navigator.observer.observe_scene())[0], None)
        survey = SurveyRequests([])
        return survey.locate_tracks(self._capture_batch(pose, verifier, survey.requests)[0], verifier.baseline)

    def _capture_batch(
        self,
        pose: Pose,
        verifier: FrameVerifier,
        requests: Sequence[FrameRequest],
        save_captures: Callable[[int, Sequence[Capture]], Frame] | None = None,
        saved_count: int = 0,
    ) -> tuple[dict[int, Image], list[Frame]]:
        """Return each request's raw frame, and records of the first `saved_count`. A thread writes during capture."""
        for _ in range(MAX_ATTEMPTS):
            images: dict[int, Image] = {}
            futures: dict[int, Future[Frame]] = {}
            try:
                with ThreadPoolExecutor(1) as writer:
                    for index, captures in verifier.capture_verified(requests):
                        images[index] = captures[0][requests[index].raw_index].image
                        if save_captures and index < saved_count:
                            futures[index] = writer.submit(save_captures, index, captures)
                return images, [futures[index].result() for index in range(saved_count)]
            except SceneChangedError as error:
                failure = str(error)
                self.store.log_event(RetakeEvent(**vars(pose), reason=failure, frame_count=len(images)))
        raise DeviceError(
            f"A batch at {pose} failed {MAX_ATTEMPTS} times, because {failure}. None of it was kept. "
            "Let the projector warm up, keep the room's light constant, and resume."
        )

    def _commit_survey(
        self, pose: Pose, verifier: FrameVerifier, survey: SurveyRequests, images: dict[int, Image], *units: Unit
    ) -> None:
        """Commit the survey and `units`, unless the lighting or the measured pose would make them wrong."""
        self._report_findings(survey.check_lighting(images, verifier.baseline, pose))
        tracks = survey.locate_tracks(images, verifier.baseline)
        survey_unit = save_survey(self.store, pose, verifier.baseline, self.navigator.observer.texture_pattern, tracks)
        events = self.pose_log.measure_new_pose(pose, tracks)
        self._verify_brightness(tracks)
        self.store.commit_units([survey_unit, *units], *events)

    def _report_findings(self, findings: Sequence[CheckResult]) -> None:
        if findings:
            self.store.log_event(FindingsEvent(findings=tuple(findings)))
            report_findings(findings, self.show_message)

    def _verify_brightness(self, tracks: Tracks) -> None:
        """A new pose has no anchor. If its brightness differs from the first pose's, return there to find out why.

        Gloss or a zoom's aperture can be the cause, and so can a fading lamp, which then fails that return.
        """
        if (first_pose := next(iter(self.store.index.surveys), None)) is None:
            return
        if self._brightness_reference is None:
            self._brightness_reference = load_tracks(self.store, first_pose)
        change = measure_brightness_change(tracks, self._brightness_reference)
        if change is None or abs(change) > SUSPECT_BRIGHTNESS_CHANGE:
            self._visit_pose(first_pose, "brightness")
            self._brightness_reference = tracks
