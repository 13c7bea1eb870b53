import subprocess
import sys

import numpy as np
import pytest

import labrig
from labrig.drivers.base import Clock
from labrig.drivers.emulators.bench import start_emulated_bench
from labrig.drivers.emulators.grbl import GrblEmulator
from labrig.drivers.rig.config import MOCK_DEVICES, create_mock_config
from labrig.drivers.rig.rig import create_mock_bench
from labrig.sessions.acquisition import preview
from tests.support import SMALL_SIZE, TINY_CLASSIFIER, create_tiny_plan, make_textures, open_small_rig


def test_poses_are_visited_in_order_and_frames_are_reported(tmp_path):
    (pattern,), reported, moves = make_textures(1), [], []
    with labrig.open_rig({**MOCK_DEVICES, **SMALL_SIZE}) as rig:
        move = rig.stage.move_to
        rig.stage.move_to = lambda pose: (moves.append(pose.angle_deg), move(pose))
        session = labrig.sweep(
            rig,
            iter([pattern, pattern]),
            [10, -20, 0],
            tmp_path,
            on_frame=lambda *given: reported.append(given),
            full_resolution=True,
        )
    assert moves == sorted(moves) and set(moves) == {-20, 0, 10}
    assert [frame for frame, _ in reported] == [frame for frame in session.frames if frame.name] and len(reported) == 6
    frame, image = reported[0]
    assert np.array_equal(session.image(frame.path), image) and np.array_equal(session.image(frame.pattern), pattern)
    assert (image.shape, session.image(frame.full_path).shape) == ((72, 96, 3), (240, 320, 3))
    assert len(labrig.evaluate(tmp_path, TINY_CLASSIFIER)) == 6


def test_sweep_imports_no_torch(tmp_path):
    script = (
        "import sys, numpy, labrig; labrig.sweep(labrig.mock_rig(), [numpy.ones((8, 8, 3), 'uint8')], [0], sys.argv[1])"
    )
    assert (
        subprocess.run(
            [sys.executable, "-c", f"{script}; sys.exit('torch' in sys.modules)", tmp_path], check=False
        ).returncode
        == 0
    )


@pytest.mark.parametrize(
    ("patterns", "message"), [([], "none"), ([np.zeros((4, 4))], "uint8"), ([None] * 100_001, "limit")]
)
def test_invalid_patterns_leave_no_directory(tmp_path, patterns, message):
    with open_small_rig() as rig, pytest.raises(labrig.InputError, match=message):
        labrig.sweep(rig, patterns, [0, 5], tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_digital_zoom_matches_optical_zoom_and_is_labelled(tmp_path):
    def capture_frame(zoom, zoom_mm):
        with labrig.open_rig({**MOCK_DEVICES, "zoom": zoom, "focal_mm": 35, "digital_margin_mm": 0}) as rig:
            session = labrig.sweep(rig, make_textures(1), [(0, zoom_mm)], tmp_path / f"{zoom}{zoom_mm}")
        assert session.metadata.zoom == zoom
        return session.image(session.frames[-1].path).astype(int)

    real = capture_frame("stage", 5)
    assert np.abs(capture_frame("digital", 5) - real).mean() < 0.4 * np.abs(capture_frame("stage", 0) - real).mean()


def test_manual_stage_prompts_and_realigns(tmp_path, monkeypatch, display):
    monkeypatch.setenv("DISPLAY", display)
    monkeypatch.setattr(preview, "ALIGNMENT_TIMEOUT_S", 0.3)
    description, prompts = {**MOCK_DEVICES, "stage": {"driver": "manual"}}, []

    def simulate_operator(rig, angles):
        monkeypatch.setattr(
            "builtins.input", lambda text: prompts.append(text) or rig.bench.set_pose(labrig.Pose(next(angles))) or ""
        )

    with labrig.open_rig(description) as rig:
        simulate_operator(rig, iter([0, 15]))
        (
            labrig.sweep(rig, make_textures(1), [0, 15], tmp_path).path / labrig.open_session(tmp_path).frames[2].path
        ).unlink()
    with labrig.open_rig(description) as rig:
        simulate_operator(rig, iter([5, 0]))
        session = labrig.resume(tmp_path, rig)
    assert ["15°" in prompts[1], "Line the camera up" in prompts[3], session.status] == [True, True, "complete"]


@pytest.mark.parametrize("is_jammed", [True, False])
def test_camera_detects_lost_steps(tmp_path, is_jammed):
    angle = {"axis": "X", "zero": -90, "limits": [-45, 45], "speed": 400}
    with GrblEmulator() as emulator:
        stage, (motor, *_) = {"driver": "grbl", "port": emulator.port, "settle_s": 0, "angle": angle}, emulator.motors
        with labrig.open_rig({**MOCK_DEVICES, "stage": stage}) as rig:
            move = rig.stage.move_to
            rig.stage.move_to = lambda pose: (move(pose), rig.bench.set_pose(labrig.Pose(motor.load + 90)))
            if is_jammed:
                with pytest.raises(labrig.DeviceError, match="nothing moved"):
                    labrig.sweep(
                        rig, make_textures(1), [0, 15], tmp_path, on_frame=lambda *_: setattr(motor, "is_stalled", True)
                    )
            else:
                labrig.run_session(rig, create_tiny_plan(methods="anypose", poses=[0]), tmp_path, until="check")
                motor.shaft = motor.load = motor.shaft - 4
                assert labrig.resume(tmp_path, rig, until="sample", trust=[TINY_CLASSIFIER]).status == "paused"
                assert emulator.received.count(b"$H") == 2 and motor.load == pytest.approx(-90, abs=0.01)


def test_sweep_runs_through_the_real_drivers(tmp_path):
    bench = create_mock_bench(create_mock_config(size=(160, 120), lag_ms=40), clock=Clock())
    patterns = [np.full((64, 64, 3), level, np.uint8) for level in (200, 60)]
    with start_emulated_bench(bench) as emulated:
        (tmp_path / "rig.toml").write_text(f"size = [160, 120]\n{emulated.rig_toml}")
        with labrig.open_rig(tmp_path / "rig.toml") as rig:
            session = labrig.sweep(rig, patterns, [(20, 5)], tmp_path / "out")
        assert b"X-70.0000 Y-85.0000" in emulated.stage.received
    grey, bright, dark, _ = (session.image(frame.path).mean() for frame in session.frames if frame.role == "score")
    assert dark + 5 < grey < bright - 5


@pytest.mark.slow
def test_session_runs_through_the_real_drivers(tmp_path):
    """A pyglet window under Xvfb lights the scene, OpenCV reads it from a video stream, and GRBL sets its pose."""
    bench = create_mock_bench(create_mock_config(size=(160, 120), lag_ms=40), clock=Clock())
    plan = create_tiny_plan(methods="anypose", targets="none", poses=[0, (20, 5)])
    with start_emulated_bench(bench) as emulated:
        (tmp_path / "rig.toml").write_text(f"size = [160, 120]\n{emulated.rig_toml}")
        with labrig.open_rig(tmp_path / "rig.toml") as rig:
            labrig.run_session(rig, plan, tmp_path / "out", until="sample")
        session = labrig.resume(tmp_path / "out", trust=[TINY_CLASSIFIER])
        assert emulated.stage.received.count(b"$H") == 2 and b"X-70.0000 Y-85.0000" in emulated.stage.received
        emulated.camera.is_frozen = True
        with (
            labrig.open_rig(tmp_path / "rig.toml") as rig,
            pytest.raises(labrig.DeviceError, match="repeats one frame"),
        ):
            labrig.sweep(rig, make_textures(1), [0], tmp_path / "frozen")
    # One frame paired with the wrong fringe would wreck the fit.
    assert [event["psnr"] > 33 for event in session.events if event["kind"] == "fit"] == [True, True]
    assert session.status == "complete" and all(row.simulated for row in session.results)
