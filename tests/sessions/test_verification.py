"""No wrong frame is kept. `tests.benchmarks.faults` runs the same injector over 10,000 frames."""

import numpy as np
import pytest

import labrig
from labrig.calibration.agreement import FrameDifference
from labrig.sessions.acquisition import diagnostics, scene
from labrig.sessions.acquisition.sequencer import FrameSequencer
from labrig.sessions.acquisition.stream import FrameStream
from labrig.sessions.acquisition.timing import measure_timing
from labrig.sessions.scoring.trials import create_trial
from labrig.sessions.storage.records import PatternRecord
from tests.benchmarks.faults import KINDS, Disturbance, FaultInjector, Oracle, make_patterns, open_rig, run_trial
from tests.support import make_textures, open_small_rig

SIZE = (96, 72)
PATTERNS = make_patterns(6)


@pytest.fixture(scope="module")
def oracle():
    return Oracle(PATTERNS, SIZE)


def run_disturbed_sweep(
    directory, kind, duration_s, trigger_pattern=PATTERNS[3], trigger_count=1, delay_s=0.0, **physics
):
    """A disturbance starts each of the first `trigger_count` times that `trigger_pattern` is shown."""
    with open_rig(SIZE, **physics) as rig:
        injector = FaultInjector(rig)

        def start_disturbance(image):
            if np.array_equal(image, trigger_pattern) and len(injector.disturbances) < trigger_count:
                injector.disturbances.append(Disturbance(kind, injector.time_s + delay_s, duration_s))

        injector.on_show = start_disturbance
        return labrig.sweep(rig, PATTERNS, [0], directory)


def count_retakes(session):
    return sum(event["frame_count"] for event in session.events if event["kind"] == "retake")


@pytest.mark.parametrize(
    ("kind", "duration_s", "trigger_count"),
    [
        ("hand", 0.25, 1),
        ("faint shadow", 3, 1),  # Through both captures of the pattern.
        ("message", 0.3, 2),  # The same disturbance in each capture.
        ("blank", 1, 2),
        ("latency rise", 1, 1),
    ],
)
def test_disturbed_frames_are_retaken(tmp_path, oracle, kind, duration_s, trigger_count):
    session = run_disturbed_sweep(tmp_path, kind, duration_s, trigger_count=trigger_count)
    assert oracle.find_wrong_frames(session) == [] and count_retakes(session) > 0
    assert sum(bool(frame.name) for frame in session.frames) == len(PATTERNS)


def test_faint_shadow_is_detected_through_jpeg_and_banding(tmp_path):
    session = run_disturbed_sweep(tmp_path, "faint shadow", 0.5, profile="consumer")
    assert Oracle(PATTERNS, SIZE, profile="consumer").find_wrong_frames(session) == [] and count_retakes(session) > 0


def test_oracle_finds_the_frames_that_verification_would_reject(tmp_path, oracle, monkeypatch):
    monkeypatch.setattr(diagnostics, "measure_tolerance", lambda *_: FrameDifference(9, 9, 9, 20, 9))
    session = run_disturbed_sweep(tmp_path, "faint shadow", 0.25)
    assert "3" in {frame.name for frame in oracle.find_wrong_frames(session)}


def test_disturbance_on_arrival_does_not_become_the_scene(tmp_path, oracle):
    with open_rig(SIZE) as rig:
        injector = FaultInjector(rig)

        def move_and_disturb(pose):
            rig.bench.move_to(pose)
            if pose.angle_deg:
                injector.disturbances.append(Disturbance("hand", injector.time_s, 3))

        rig.stage.move_to = move_and_disturb
        session = labrig.sweep(rig, PATTERNS[:1], [0, 15], tmp_path)
    assert oracle.find_wrong_frames(session) == [] and count_retakes(session) > 0


def test_disturbances_during_the_check_do_not_change_the_tolerance():
    def measure_tolerance(disturbances):
        with open_rig(SIZE) as rig:
            sequencer = FrameSequencer(stream := FrameStream(rig), measure_timing(stream))
            injector = FaultInjector(rig, disturbances)
            first_round = scene.measure_noise_round(sequencer)
            return scene.measure_tolerance(sequencer, first_round, rig.clock.now()), injector.time_s

    expected, clean_s = measure_tolerance([])
    disturbances = [Disturbance("moving hand", 0, 1), Disturbance("shadow", 4, 0.7), Disturbance("frozen camera", 5, 3)]
    actual, disturbed_s = measure_tolerance(disturbances)
    assert actual == pytest.approx(expected, rel=0.2) and disturbed_s > clean_s


def test_random_disturbances_leave_no_wrong_frame(oracle):
    counts = run_trial(1, oracle, PATTERNS, SIZE, frame_count=24, mean_gap_s=5, kinds=KINDS)
    assert (counts["frames"], counts["wrong frames"]) == (24, 0) and counts["retaken frames"] > 0


@pytest.mark.parametrize(
    "physics",
    [{"lag_ms": 0}, {"lag_ms": 400, "jitter_ms": 30, "drop_rate": 0.1}, {"profile": "consumer"}],
    ids=str,
)
def test_clean_bench_needs_no_retake(physics):
    counts = run_trial(0, Oracle(PATTERNS, SIZE, **physics), PATTERNS, SIZE, 12, mean_gap_s=0, **physics)
    assert (counts["frames"], counts["wrong frames"], counts["retaken frames"]) == (12, 0, 0)


@pytest.mark.parametrize("later_ms", [0, 133, 500])
def test_lasting_latency_change_causes_no_wrong_pairing(tmp_path, oracle, later_ms):
    with open_rig(SIZE) as rig:

        def show_and_change_lag(image):
            if np.array_equal(image, PATTERNS[3]):
                rig.bench.settings = rig.bench.settings.model_copy(update={"lag_ms": later_ms})
            rig.bench.show(image)

        rig.projector.show = show_and_change_lag
        session = labrig.sweep(rig, PATTERNS, [0], tmp_path)
    assert oracle.find_wrong_frames(session) == [] and session.status == "complete"


def test_lasting_change_stops_the_run_and_names_the_limit(tmp_path):
    with pytest.raises(labrig.DeviceError, match=r"of the pixels changed \(limit 0.4%\). None of it was kept"):
        run_disturbed_sweep(tmp_path, "hand", 1000)
    assert not any(frame.name for frame in labrig.open_session(tmp_path).frames)


def test_each_scored_frame_has_independent_averages(tmp_path):
    with open_small_rig() as rig:
        session = labrig.sweep(rig, [np.full((64, 64, 3), 128, np.uint8)], [0], tmp_path)
    (frame,) = (frame for frame in session.frames if frame.name)
    trial = create_trial(session.store, PatternRecord(method="grey", pattern=frame.pattern), frame)
    assert (len(trial.frame_averages), len({*trial.frame_averages, *trial.reference_averages})) == (2, 6)
    raw_noise = np.std(session.image(trial.frame) - session.image(trial.reference).astype(float))
    averaged_noise = np.std(np.subtract(*map(session.store.load_average, trial.frame_averages)))
    assert averaged_noise == pytest.approx(raw_noise / 5**0.5, rel=0.1)


def test_each_aspect_ratio_has_its_own_grey_reference(tmp_path):
    patterns = [np.full((height, 64, 3), 128, np.uint8) for height in (64, 32, 64)]
    with open_small_rig() as rig:
        session = labrig.sweep(rig, patterns, [0], tmp_path)
    frames = [frame for frame in session.frames if frame.name]
    errors = [np.abs(session.image(row.path) - session.image(row.references[0]).astype(int)).mean() for row in frames]
    assert len(frames) == 3 and max(errors) < 1.3


@pytest.mark.parametrize(
    ("exposure", "message"), [(8, "exposure at 15°"), (0.67, "brightness changed by -2")], ids=["clipping", "fading"]
)
def test_later_poses_of_a_sweep_are_checked(tmp_path, exposure, message):
    with open_small_rig() as rig, pytest.raises(labrig.DeviceError, match=message):
        labrig.sweep(rig, make_textures(1), [0, 15], tmp_path, on_frame=lambda *_: rig.camera.set_exposure(exposure))
    assert [frame.angle_deg for frame in labrig.open_session(tmp_path).frames if frame.name] == [0]


@pytest.mark.parametrize("fault", ["focus", "projection shifted"])
def test_return_detects_what_grey_cannot_show(tmp_path, fault):
    def interrupt(*_):
        raise KeyboardInterrupt

    with open_small_rig() as rig, pytest.raises(KeyboardInterrupt):
        labrig.sweep(rig, make_textures(1), [0, 15], tmp_path, on_frame=interrupt)
    with open_small_rig(defocus=2 if fault == "focus" else 1) as rig, pytest.raises(labrig.DeviceError, match=fault):
        if fault != "focus":
            rig.projector.show = lambda image: rig.bench.show(np.roll(image, len(image) // 80, axis=1))
        labrig.resume(tmp_path, rig)
