"""The rig check, and faults that stop a run."""

import math
import re
import time
import tomllib

import numpy as np
import pytest

import labrig
from labrig.core.progress import Progress
from labrig.drivers.rig.config import MOCK_DEVICES
from labrig.sessions.acquisition import stream
from labrig.sessions.acquisition.check import check_rig_standalone
from tests.support import SMALL_SIZE, make_textures, open_small_rig


def get_check_results(rig, poses=(labrig.Pose(),)):
    return {result.name: result for result in check_rig_standalone(rig, poses, None)}


def run_check(poses=(labrig.Pose(),), **physics):
    with open_small_rig(**physics) as rig:
        return get_check_results(rig, poses)


def test_default_bench_passes_and_its_latency_is_measured():
    actual = run_check(labrig.PAPER_POSES[:3], lag_ms=250)
    assert {result.level for result in actual.values()} == {"ok"} and "pose repeatability" in actual
    assert actual["measured angle"].value.endswith("at 3 of 3 poses")
    assert 250 <= int(actual["latency"].value.split()[0]) <= 310


@pytest.mark.parametrize(
    ("physics", "name", "level"),
    [
        ({"auto_gain": True}, "automatic gain", "problem"),
        ({"profile": "consumer"}, "automatic gain", "warning"),
        ({"limited_range": True}, "projector response", "warning"),
        ({"flicker": 0.05}, "flicker", "warning"),
        ({"noise": 5}, "noise", "warning"),
    ],
)
def test_check_detects_each_misconfiguration(physics, name, level):
    assert run_check(**physics)[name].level == level


def test_small_lit_area_is_a_warning():
    with open_small_rig() as rig:
        show = rig.projector.show
        rig.projector.show = lambda image: show(np.pad(image, [(len(image) // 2,) * 2] * 2 + [(0, 0)]))
        assert [f.level for f in check_rig_standalone(rig, [labrig.Pose()], None) if f.name == "field of view"] == [
            "warning"
        ]


@pytest.mark.parametrize("exposure", [0.05, 12])
def test_wrong_exposure_is_corrected(exposure):
    result = run_check(exposure=exposure)["exposure"]
    assert result.level == "ok" and "exposure changed" in result.value


def test_failed_check_collects_no_frames(tmp_path):
    with open_small_rig(auto_gain=True) as rig, pytest.raises(labrig.DeviceError, match="automatic"):
        labrig.sweep(rig, make_textures(2), [0], tmp_path)
    session = labrig.open_session(tmp_path)
    (findings,) = (event["findings"] for event in session.events if event["kind"] == "findings")
    assert not session.frames and "automatic gain" in [row["name"] for row in findings if row["level"] == "problem"]


def test_wrong_screen_is_detected(tmp_path):
    with open_small_rig() as rig, pytest.raises(labrig.DeviceError, match="does not see the projector"):
        rig.projector.show = lambda image: None
        labrig.sweep(rig, make_textures(2), [0], tmp_path)


def freeze_camera(rig):
    frame = rig.camera.read()
    rig.camera.read = lambda: rig.clock.sleep(1 / 30) or frame


def hang_camera(rig):
    rig.camera.has_deadline, rig.camera.read = False, lambda: time.sleep(3)


def stall_stage(rig):
    rig.stage.move_to = lambda pose: None


@pytest.mark.parametrize(
    ("fault", "message"),
    [(freeze_camera, "repeats one frame"), (hang_camera, "have stopped"), (stall_stage, "nothing moved")],
)
def test_fault_halts_the_bench_and_keeps_completed_batches(tmp_path, monkeypatch, fault, message):
    monkeypatch.setattr(stream, "READ_TIMEOUT_S", 0.3)
    with open_small_rig() as rig:
        stops, patterns_shown, show = [], [], rig.projector.show
        rig.stage.stop, rig.projector.show = (
            lambda: stops.append(1),
            lambda image: (patterns_shown.append(image), show(image)),
        )
        with pytest.raises(labrig.DeviceError, match=message):
            labrig.sweep(rig, make_textures(1), [0, 15], tmp_path, on_frame=lambda *_: fault(rig))
        assert stops and not patterns_shown[-1].any()
    assert [frame.angle_deg for frame in labrig.open_session(tmp_path).frames if frame.name] == [0]
    assert [frame.angle_deg for frame in labrig.resume(tmp_path).frames if frame.name] == [0, 15]


@pytest.mark.parametrize("initial_exposure", [1 / 16, 8])
@pytest.mark.parametrize("reports_applied_value", [True, False])
def test_exposure_is_corrected_in_powers_of_two(initial_exposure, reports_applied_value):
    with open_small_rig(exposure=initial_exposure) as rig:
        requested = [initial_exposure]

        def set_exposure(value):
            requested.append(value)
            rig.bench.exposure = 2 ** round(math.log2(value))

        rig.camera.set_exposure = set_exposure
        if not reports_applied_value:
            rig.camera.get_exposure = lambda: requested[-1]
        assert get_check_results(rig)["exposure"].level == "ok" and rig.bench.exposure in (0.25, 0.5, 1)


def test_driver_warnings_are_shown_by_a_sweep(tmp_path):
    progress, messages = Progress(), []
    progress.show_message = messages.append
    with open_small_rig() as rig:
        rig.camera.warnings = ["camera.size: requested 1280x720, but frames are 640x480."]
        labrig.sweep(rig, make_textures(1), [0], tmp_path, progress=progress)
    assert messages == ["camera: camera.size: requested 1280x720, but frames are 640x480."]


def open_distorted_rig(convert_frame, convert_pattern=lambda image: image, **keys):
    rig = labrig.open_rig({**MOCK_DEVICES, **SMALL_SIZE, "mock": {"size": (96, 96)}, **keys})
    rig.camera.read = lambda: convert_frame(rig.bench.read())
    rig.projector.show = lambda image: rig.bench.show(convert_pattern(image))
    return rig


def parse_rig_keys(advice, device):
    return tomllib.loads("\n".join(re.findall(rf"{device}_\w+ = [\w\"]+", advice)))


@pytest.mark.parametrize(
    ("device", "convert_image", "name", "cause"),
    [
        ("camera", lambda image: image[..., ::-1], "colour", "BGR"),
        ("camera", np.fliplr, "orientation", "mirrored"),
        ("camera", lambda image: np.rot90(image, 2), "orientation", "upside down"),
        ("camera", np.rot90, "orientation", "rotated"),
        ("projector", lambda image: np.rot90(image, 2), "orientation", "upside down"),
        ("projector", lambda image: np.rot90(np.fliplr(image)), "orientation", "mirrored"),
    ],
)
def test_wrong_convention_is_refused_with_keys_that_correct_it(device, convert_image, name, cause):
    converters = (convert_image,) if device == "camera" else (lambda image: image, convert_image)
    with open_distorted_rig(*converters) as rig:
        result = get_check_results(rig)[name]
    assert result.level == "problem" and cause in result.value
    with open_distorted_rig(*converters, **parse_rig_keys(result.advice, device)) as rig:
        actual = stream.FrameStream(rig).capture_after_delay(make_textures(1)[0], 0.5)[0].image
    with open_distorted_rig(lambda image: image) as rig:
        expected = stream.FrameStream(rig).capture_after_delay(make_textures(1)[0], 0.5)[0].image
    assert np.array_equal(actual, expected)


def test_monochrome_camera_is_refused():
    with open_distorted_rig(lambda image: image[..., [1, 1, 1]]) as rig:
        result = get_check_results(rig)["colour"]
    assert result.level == "problem" and "monochrome" in result.value
