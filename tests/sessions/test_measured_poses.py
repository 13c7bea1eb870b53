"""The pose that the fringes measure. `tests.benchmarks.angles` runs the ten scans."""

import re
import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest

import labrig
from labrig import Pose
from labrig.calibration.reconstruction import reconstruct_scene
from labrig.drivers.emulators.grbl import GrblEmulator
from labrig.drivers.rig.config import MOCK_DEVICES
from tests.benchmarks.angles import set_true_angles
from tests.support import SMALL_SIZE, TINY_CLASSIFIER, create_tiny_plan, make_textures, needs_data

PATTERNS = make_textures(1)


def open_rig(mock=None, **keys):
    return labrig.open_rig({**MOCK_DEVICES, **SMALL_SIZE, "mock": {**SMALL_SIZE, **(mock or {})}, **keys})


def get_measured_angles(records):
    return {record.angle_deg: record.measured_angle_deg for record in records}


def project_orbit(points, angle_deg, focal_length, rng, elevation_deg=20):
    """A camera unlike the mock's: off-centre, with strong distortion and noisy tracks."""
    rotation = cv2.Rodrigues(np.radians([elevation_deg, 0, 0]))[0] @ cv2.Rodrigues(np.radians([0, angle_deg, 0]))[0]
    local = points @ rotation.T + [0.05, 0, focal_length]
    image = focal_length * local[:, :2] / local[:, 2:]
    distorted = image * (1 - 0.03 * (image**2).sum(axis=1, keepdims=True)) + [0.03, -0.02]
    return np.column_stack([distorted + rng.normal(0, 0.001, image.shape), np.ones(len(points))])


@pytest.mark.parametrize(("focal_length", "elevation_deg"), [(2, 20), (4, 70), (12, 0)])
def test_angles_do_not_depend_on_the_lens_or_the_commanded_angles(focal_length, elevation_deg):
    rng = np.random.default_rng(0)
    points, true_angles = rng.uniform(-0.6, 0.6, (300, 3)), {0: 0, -30: 21, 30: -21, 15: -10.5}
    views = {
        Pose(key): project_orbit(points, angle, focal_length, rng, elevation_deg) for key, angle in true_angles.items()
    }
    reconstruction = reconstruct_scene(views)
    measured = [reconstruction.locate_view(view).angle_deg.value for view in views.values()]
    assert measured == pytest.approx(list(true_angles.values()), abs=0.15)


def test_two_views_of_a_plane_give_no_angle():
    rng = np.random.default_rng(0)
    points = rng.uniform(-0.6, 0.6, (300, 3)) * [1, 1, 0]
    assert reconstruct_scene({Pose(angle): project_orbit(points, angle, 4, rng) for angle in (0, 15)}) is None


@needs_data
def test_nearly_flat_scene_raises_no_false_alarm(tmp_path):
    true_angles = {-30: -30.18, -15: -14.91, 0: 0}
    with labrig.mock_rig("hammer", profile="consumer") as rig:
        set_true_angles(rig, true_angles.get)
        session = labrig.sweep(rig, PATTERNS, [-30, -15, (0, -5)], tmp_path)
    measured_angles = get_measured_angles(session.frames)
    assert measured_angles.keys() == true_angles.keys()
    assert all(measured_angles[key] in (None, pytest.approx(angle, abs=0.2)) for key, angle in true_angles.items())


def test_sweep_records_angle_zoom_and_distance(tmp_path):
    with open_rig({"profile": "consumer"}, focal_mm=35, radius_mm=500) as rig:
        set_true_angles(rig, {-20: -19.4, 0: 0, 20: 20.5}.get)
        session = labrig.sweep(rig, PATTERNS, [-20, 0, (0, 5, 40), 20], tmp_path)
    assert get_measured_angles(session.frames) == pytest.approx({-20: -19.4, 0: 0, 20: 20.5}, abs=0.2)
    zoomed = next(frame for frame in session.frames if frame.zoom_mm)
    assert zoomed.measured_zoom_mm == pytest.approx(5, abs=0.3) and zoomed.measured_distance_mm == pytest.approx(
        40, abs=4
    )


def open_scaled_rig(travel_ratio):
    rig = open_rig()
    set_true_angles(rig, lambda angle: travel_ratio * angle)
    return rig


@pytest.fixture(scope="module")
def scaled_session(tmp_path_factory):
    plan = create_tiny_plan(
        methods="anypose", targets="none", poses=[0], scoring_poses=[-20, 20], anypose={"steps": 1, "rounds": 0}
    )
    with open_scaled_rig(1.03) as rig:
        return labrig.run_session(rig, plan, tmp_path_factory.mktemp("scaled"))


def test_session_measures_its_scoring_poses(scaled_session):
    assert get_measured_angles(scaled_session.results) == pytest.approx({-20: -20.6, 0: 0, 20: 20.6}, abs=0.2)


@pytest.mark.parametrize("run_condition", [labrig.replay, labrig.resume])
def test_condition_measures_its_own_angles(tmp_path, scaled_session, run_condition):
    directory = shutil.copytree(scaled_session.path, tmp_path / "session")
    with open_scaled_rig(0.97) as rig:
        run_condition(directory, rig, condition="later", trust=[TINY_CLASSIFIER])
    results = labrig.open_session(directory).conditions["later"]
    assert get_measured_angles(results) == pytest.approx({-20: -19.4, 0: 0, 20: 19.4}, abs=0.2)


def test_extension_measures_its_new_pose(tmp_path, scaled_session):
    directory = shutil.copytree(scaled_session.path, tmp_path / "session")
    labrig.extend(directory, poses=[10], trust=[TINY_CLASSIFIER])
    with open_scaled_rig(1.03) as rig:
        session = labrig.resume(directory, rig, trust=[TINY_CLASSIFIER])
    assert get_measured_angles(session.results) == pytest.approx({-20: -20.6, 0: 0, 10: 10.3, 20: 20.6}, abs=0.2)


@pytest.mark.parametrize(
    ("get_true_angle", "poses", "message"),
    [
        (lambda angle: min(angle, 16), [0, 15, 30], "No single scale"),
        (lambda angle: min(angle, 16), [0, 20, 30], "nothing moved"),
        (lambda angle: angle + 2 * (angle > 0), [-20, 0, 20], r"at 2[12]\.\d° when sent to 20°"),
        (lambda angle: -angle, [0, 15], "runs backwards"),
    ],
    ids=["jam", "stall", "offset", "reversed"],
)
def test_wrong_angle_is_refused_and_its_frames_are_redone(tmp_path, get_true_angle, poses, message):
    with open_rig() as rig, pytest.raises(labrig.DeviceError, match=message):
        set_true_angles(rig, get_true_angle)
        labrig.sweep(rig, PATTERNS, poses, tmp_path)
    assert {frame.angle_deg for frame in labrig.open_session(tmp_path).frames} == {0}
    assert set(get_measured_angles(labrig.resume(tmp_path).frames)) == set(poses)


def test_advised_scale_corrects_the_stage(tmp_path):
    def open_geared_rig(emulator, scale):
        angle = {"axis": "X", "zero": -90, "limits": [-25, 25], "speed": 400, "scale": scale}
        rig = open_rig(stage={"driver": "grbl", "port": emulator.port, "settle_s": 0, "angle": angle})
        move = rig.stage.move_to
        rig.stage.move_to = lambda pose: (move(pose), rig.bench.set_pose(Pose(0.35 * (emulator.motors[0].load + 90))))
        return rig

    with GrblEmulator() as emulator:
        with open_geared_rig(emulator, 2) as rig, pytest.raises(labrig.DeviceError, match="travels") as refusal:
            labrig.sweep(rig, PATTERNS, [-24, 0, 24], tmp_path)
        with open_geared_rig(emulator, float(re.search(r"scale = (\S+)", str(refusal.value))[1])) as rig:
            session = labrig.resume(tmp_path, rig)
    assert get_measured_angles(session.frames) == pytest.approx({-24: -24, 0: 0, 24: 24}, abs=0.3)


@pytest.mark.parametrize(("moves", "poses"), [("camera", [0, (0, 5), 15]), ("object", [-15, 0, (0, 5), 15])])
def test_unmeasurable_angle_is_unverified_and_zoom_is_still_measured(tmp_path, moves, poses):
    with open_rig(moves=moves, focal_mm=35) as rig:
        frames = labrig.sweep(rig, PATTERNS, poses, tmp_path).frames
    assert set(get_measured_angles(frames).values()) == {None}
    assert next(frame.measured_zoom_mm for frame in frames if frame.zoom_mm) == pytest.approx(5, abs=0.2)


def test_short_zoom_travel_is_refused(tmp_path):
    with open_rig(focal_mm=35) as rig, pytest.raises(labrig.DeviceError, match=r"the zoom was \+2\.\d mm"):
        rig.stage.move_to = lambda pose: rig.bench.set_pose(replace(pose, zoom_mm=pose.zoom_mm / 2))
        labrig.sweep(rig, PATTERNS, [0, (0, 5)], tmp_path)


def test_operator_is_guided_to_each_angle(tmp_path, monkeypatch):
    """The operator sets each angle 20% short, and the tripod's distance varies."""
    angles_deg = []

    def follow_instruction(text):
        if correction := re.search(r"move it (\S+)° to its (\w+)", text):
            angles_deg.append(angles_deg[-1] + float(correction[1]) * (1 if correction[2] == "right" else -1))
        else:
            angles_deg.append(0.8 * float(re.search(r"to (\S+)°", text)[1]))
        rig.bench.set_pose(Pose(angles_deg[-1], distance_mm=10 * (len(angles_deg) % 3)))
        return ""

    monkeypatch.setattr("builtins.input", follow_instruction)
    with open_rig(stage={"driver": "manual"}) as rig:
        session = labrig.sweep(rig, PATTERNS, [-25, 0, 25], tmp_path)
    assert angles_deg[-1] == pytest.approx(25, abs=0.5)
    assert get_measured_angles(session.frames) == pytest.approx({-25: -25, 0: 0, 25: 25}, abs=0.5)
