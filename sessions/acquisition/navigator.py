"""Moves to a pose, and verifies that the stage moved and that the scene is the one that the session knows."""

from collections.abc import Callable
from dataclasses import astuple
from itertools import chain

from labrig.calibration.agreement import FrameDifference
from labrig.calibration.latency import Timing
from labrig.calibration.registration import Registration, is_stage_stalled
from labrig.core.errors import DeviceError
from labrig.core.hashing import compute_key, derive_seed
from labrig.core.images import Image
from labrig.core.pose import Pose
from labrig.sessions.acquisition.anchors import Anchor, get_texture_pattern, load_anchor
from labrig.sessions.acquisition.preview import run_alignment
from labrig.sessions.acquisition.scene import (
    MAX_DISTURBANCE_S,
    Observation,
    SceneObserver,
    measure_noise_round,
    measure_tolerance,
)
from labrig.sessions.acquisition.sequencer import FrameSequencer
from labrig.sessions.acquisition.stream import FrameStream
from labrig.sessions.acquisition.timing import measure_timing
from labrig.sessions.acquisition.verification import FrameVerifier
from labrig.sessions.storage.events import RealignEvent, RegistrationEvent, RetakeEvent
from labrig.sessions.storage.store import SessionStore

MIN_VISIBLE_MOVE = Pose(angle_deg=2, zoom_mm=1, distance_mm=10)


class StallError(DeviceError):
    """The view is the same as at `previous_pose`."""

    def __init__(self, pose: Pose, previous_pose: Pose) -> None:
        super().__init__(
            f"stage: the camera sees the same image at {pose} as at {previous_pose}, so nothing moved. "
            "Check for a stall, a slipping belt or an ignored zoom, then resume."
        )
        self.previous_pose = previous_pose


class PoseNavigator:
    def __init__(self, stream: FrameStream, store: SessionStore, grey_pattern: Image, seed: int) -> None:
        self._stream, self._rig, self._store = stream, stream.rig, store
        self._grey_pattern, self._seed = grey_pattern, seed
        self._observer: SceneObserver | None = None
        self._stall_reference: tuple[Pose, Image] | None = None
        self.on_first_arrival: Callable[[Pose], None] = lambda _: None
        self.unconfirmed_poses: set[Pose] = set()  # Their only anchor is one frame from this run's check.

    @property
    def observer(self) -> SceneObserver:
        """A resumed run measures the latency and the noise again, because either may have changed."""
        if self._observer is None:
            sequencer = FrameSequencer(self._stream, measure_timing(self._stream))
            tolerance = measure_tolerance(sequencer, measure_noise_round(sequencer), self._rig.clock.now())
            self._observer = SceneObserver(sequencer, tolerance, self._grey_pattern)
        return self._observer

    def set_measurements(self, timing: Timing, tolerance: FrameDifference) -> None:
        self._observer = SceneObserver(FrameSequencer(self._stream, timing), tolerance, self._grey_pattern)

    def move_to_pose(self, pose: Pose, visit: str) -> None:
        """`visit` seeds the mock bench, so that a resumed session gets the same frames as an uninterrupted one."""
        seed = derive_seed(compute_key(self._seed, pose, visit))
        self._rig.reseed(seed)
        self._rig.move_to(pose)
        # The duration of the move depends on its start. A return must not repeat the noise of its anchor.
        self._rig.reseed(seed + (1 if pose in self._store.index.grey_frames else 2))

    def move_and_verify(self, pose: Pose, visit: str) -> FrameVerifier:
        """Return a verifier whose baseline is the scene at `pose`."""
        known_poses = self._store.index.grey_frames
        if self._stall_reference is None and known_poses and pose not in known_poses:  # A resumed run at a new pose.
            self.move_and_verify(next(reversed(known_poses)), "resume")
        anchor = load_anchor(self._store, pose, self._grey_pattern)
        self.move_to_pose(pose, visit)
        self.observer.texture_pattern = get_texture_pattern(anchor)
        if anchor is None:
            self.on_first_arrival(pose)
        observation, _ = next(self.observer.observe_scene())
        self._verify_stage_moved(pose, observation.grey.image)
        if anchor is None:
            return self.create_verifier(pose, observation, None)
        return self._verify_return(pose, visit, observation, anchor)

    def create_verifier(self, pose: Pose, baseline: Observation, anchor: Anchor | None) -> FrameVerifier:
        def log_retake(reason: str, frame_count: int) -> None:
            self._store.log_event(RetakeEvent(**vars(pose), reason=reason, frame_count=frame_count))

        return FrameVerifier(self.observer, baseline, anchor, log_retake)

    def wait_for_anchor(self, anchor: Anchor, first: Observation) -> tuple[Observation, Registration]:
        """Unless the scene is identical to `anchor`, wait until it is, or has outlasted any disturbance."""
        observer = self.observer
        for observation, stable_s in chain([(first, 0.0)], observer.observe_scene()):
            if anchor.is_identical(observation, observer.tolerance) or stable_s > MAX_DISTURBANCE_S:
                registration = anchor.register_observation(observation)
                if registration.matches or stable_s > MAX_DISTURBANCE_S:
                    return observation, registration
        raise DeviceError("camera: the scene does not stay constant. Check for motion or changing light, then resume.")

    def _verify_stage_moved(self, pose: Pose, image: Image) -> None:
        previous_pose, previous_image = self._stall_reference = self._stall_reference or (pose, image)
        axes = zip(astuple(pose), astuple(previous_pose), astuple(MIN_VISIBLE_MOVE), strict=True)
        if all(abs(position - previous) < minimum for position, previous, minimum in axes):
            return  # Small moves accumulate until they should be visible.
        self._stall_reference = pose, image
        tolerance = self.observer.sequencer.timing.tolerance_levels
        if self._rig.config.detect_stalls and is_stage_stalled(image, previous_image, tolerance):
            raise StallError(pose, previous_pose)

    def _verify_return(self, pose: Pose, visit: str, observation: Observation, anchor: Anchor) -> FrameVerifier:
        observation, registration = self.wait_for_anchor(anchor, observation)
        if not registration.matches:
            self._realign_camera(pose, visit, anchor)
            observation, registration = self.wait_for_anchor(anchor, next(self.observer.observe_scene())[0])
        self._log_registration(pose, registration)
        if registration.matches:
            return self.create_verifier(pose, observation, anchor)
        if pose in self.unconfirmed_poses and pose not in self._store.index.surveys:
            # A disturbance can have affected the check's frame, and no data depends on it.
            return self.create_verifier(pose, observation, None)
        raise DeviceError(
            f"The scene at {pose} no longer matches {self._store.resolve_path(anchor.path)}: "
            f"{registration.describe_failures()}. No frame of it was kept. Restore the object, the light and the "
            "focus and resume, or recalibrate with `labrig resume --condition NAME`."
        )

    def _realign_camera(self, pose: Pose, visit: str, anchor: Anchor) -> None:
        self._store.log_event(RealignEvent(**vars(pose)))
        if self._rig.has_manual_stage:
            self._stream.show_pattern(self._grey_pattern)
            run_alignment(self._stream, anchor.grey)
        else:
            self._rig.halt_stage()  # The next move then homes first, which corrects lost steps.
            self.move_to_pose(pose, f"{visit} again")

    def _log_registration(self, pose: Pose, registration: Registration) -> None:
        self._store.log_event(
            RegistrationEvent(
                **vars(pose),
                shift_px=registration.shift_px,
                drift=registration.brightness_drift,
                changed=registration.changed_fraction,
                textured=registration.is_textured,
                matches=registration.matches,
                projection_shift_px=registration.projection_shift_px,
                sharpness_change=registration.sharpness_change,
            )
        )
