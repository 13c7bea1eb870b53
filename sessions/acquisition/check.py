"""The check that starts every session. It reports all results together, and keeps no frame if any is a problem."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from labrig.calibration.registration import Registration
from labrig.core.errors import DeviceError
from labrig.core.pose import Pose, sort_by_travel
from labrig.drivers.base import ExposureControl, has_capability
from labrig.drivers.rig.opening import wrap_device_errors
from labrig.drivers.rig.rig import Rig
from labrig.sessions.acquisition.anchors import Anchor
from labrig.sessions.acquisition.controller import CaptureController
from labrig.sessions.acquisition.diagnostics import Diagnostics, run_diagnostics
from labrig.sessions.acquisition.findings import has_problem, make_check_result
from labrig.sessions.acquisition.navigator import PoseNavigator
from labrig.sessions.acquisition.recording import save_frame
from labrig.sessions.acquisition.rig_metadata import describe_rig
from labrig.sessions.acquisition.scene import Observation
from labrig.sessions.acquisition.stream import TimestampedFrame
from labrig.sessions.acquisition.timing import FlashError
from labrig.sessions.storage.directory import create_session
from labrig.sessions.storage.events import CheckEvent, CheckResult, FindingsEvent
from labrig.sessions.storage.files import PATTERN_PREFIX
from labrig.sessions.storage.records import CHECK_TOPIC, Unit

CHECK_KEY = CHECK_TOPIC  # The unit's key and topic, and its frames' purpose.
STANDALONE_PATTERN_SHAPE = (256, 256)
MAX_DIAGNOSTICS_RUNS = 5
FLASH_PROBLEM = "flash"

type GreyFrames = Mapping[Pose, Sequence[TimestampedFrame]]
type FrameCheck = Callable[[GreyFrames], list[CheckResult]]


def check_rig(
    controller: CaptureController,
    poses: Sequence[Pose],
    check_frames: FrameCheck | None = None,
    surveys_poses: bool = False,
    visit: str = "check",
) -> list[CheckResult]:
    """Log the results and, if there is no problem, the timing, the exposure and a grey frame of each pose.

    A session needs no `surveys_poses`, because its first batch at each pose includes the survey. `visit` seeds the
    mock stage's positioning error, so a caller that stays at the checked pose passes the name of its own visit.
    """
    navigator = controller.navigator
    navigator.move_to_pose(poses[0], visit)
    diagnostics = _run_confirmed_diagnostics(controller, poses[0])
    navigator.set_measurements(diagnostics.timing, diagnostics.tolerance)
    results, observations = list(diagnostics.results), {}
    try:
        for pose in [poses[0], *sort_by_travel(poses[1:], poses[0])]:
            verifier = navigator.move_and_verify(pose, visit)
            observations[pose] = verifier.baseline
            if surveys_poses:
                controller.survey_pose(pose, verifier)
        if len(poses) > 1 and not controller.rig.has_manual_stage:
            results.append(_check_repeatability(navigator, poses, observations[poses[0]]))
        if surveys_poses:
            results += _summarize_surveys(controller, poses)
    except DeviceError as error:
        results.append(CheckResult("poses", "not every pose passed", "problem", str(error)))
    grey_frames = {pose: [observation.grey, observation.grey_after] for pose, observation in observations.items()}
    if check_frames and grey_frames:
        results += check_frames(grey_frames)
    if has_problem(results):
        controller.store.log_event(FindingsEvent(findings=tuple(results)))
    else:
        navigator.unconfirmed_poses = grey_frames.keys() - controller.store.index.grey_frames.keys()
        _commit_check(controller, grey_frames, results)
    return results


def check_rig_standalone(rig: Rig, poses: Sequence[Pose], check_frames: FrameCheck | None = None) -> list[CheckResult]:
    """Run the same check outside any session."""
    rig.check_poses(poses)
    with TemporaryDirectory() as directory, create_session(Path(directory), describe_rig(rig, "sweep", "")) as store:
        controller = CaptureController(rig, store, STANDALONE_PATTERN_SHAPE)
        controller.planned_poses = poses
        with closing(controller.stream):
            return check_rig(controller, poses, check_frames, surveys_poses=True)


def _run_confirmed_diagnostics(controller: CaptureController, pose: Pose) -> Diagnostics:
    """A passing disturbance can cause a problem, so one counts only if two consecutive runs find it."""
    may_adjust_exposure = not controller.store.index.units
    previous_problems: set[str] = set()
    for _ in range(MAX_DIAGNOSTICS_RUNS - 1):
        try:
            diagnostics = run_diagnostics(controller.stream, pose, may_adjust_exposure)
        except FlashError:
            if FLASH_PROBLEM in previous_problems:
                raise
            previous_problems = {FLASH_PROBLEM}
            continue
        problems = {result.name for result in diagnostics.results if result.level == "problem"}
        if problems <= previous_problems:
            return diagnostics
        previous_problems = problems
    return run_diagnostics(controller.stream, pose, may_adjust_exposure)


def _check_repeatability(navigator: PoseNavigator, poses: Sequence[Pose], first: Observation) -> CheckResult:
    """A disturbance can have affected `first`, so a second return must confirm a mismatch."""

    def return_to_first_pose(visit: str, reference: Observation) -> tuple[Observation, Registration]:
        baseline = navigator.move_and_verify(poses[0], visit).baseline
        return navigator.wait_for_anchor(Anchor.from_observation(reference), baseline)

    observation, registration = return_to_first_pose("return", first)
    if not registration.matches:
        navigator.move_and_verify(sort_by_travel(poses[1:], poses[0])[0], "depart")
        _, registration = return_to_first_pose("second return", observation)
    advice = f"On a return, {registration.describe_failures()}. Set the backlash, and let the lamp warm up."
    return make_check_result("pose repeatability", str(registration), advice, is_problem=not registration.matches)


def _summarize_surveys(controller: CaptureController, poses: Sequence[Pose]) -> list[CheckResult]:
    controller.pose_log.finish_measurement(poses)
    index = controller.store.index
    errors_deg = [
        abs(event.measured_angle_deg - event.angle_deg)
        for event in index.measured_poses.values()
        if event.measured_angle_deg is not None
    ]
    verified = f"within {max(errors_deg, default=0):.2f}° at {len(errors_deg)} of {len(poses)} poses"
    angle_result = make_check_result(
        "measured angle",
        verified if errors_deg else "unverified",
        "Measuring needs a camera that orbits, a scene with depth, and three or more angles that span about 30°.",
        is_warning=len(errors_deg) < len(poses) and len({pose.angle_deg for pose in poses}) > 1,
    )
    return [*(*event.findings for event in index.get_events(FindingsEvent)), angle_result]


def _commit_check(controller: CaptureController, grey_frames: GreyFrames, results: Sequence[CheckResult]) -> None:
    store, camera = controller.store, controller.rig.camera
    grey_path = store.save_image(PATTERN_PREFIX, controller.grey_pattern)
    records = tuple(
        save_frame(store, frames[0], pose, "calibration", CHECK_KEY, "", grey_path)
        for pose, frames in grey_frames.items()
    )
    with wrap_device_errors("camera"):
        exposure = camera.get_exposure() if has_capability(camera, ExposureControl) else None
    timing = controller.navigator.observer.sequencer.timing
    event = CheckEvent(timing=timing, exposure=exposure, findings=tuple(results), measures_poses=True)
    store.commit_units([Unit(key=CHECK_KEY, topic=CHECK_KEY, frames=records)], event)
