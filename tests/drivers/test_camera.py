"""The OpenCV camera, on a real video stream and on a fake of each device backend."""

import itertools
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import labrig
from labrig.core.errors import DeviceError
from labrig.drivers.base import ExposureControl, has_capability
from labrig.drivers.cameras import opencv
from labrig.drivers.cameras.exposure import POWER_OF_TWO_STEPS_MS, REFRESH_STEPS_MS, ExposureStepper
from labrig.drivers.cameras.opencv import CameraSettings, OpenCVCamera
from labrig.drivers.emulators.video import VideoServer
from labrig.drivers.rig.config import MOCK_DEVICES
from labrig.sessions.acquisition.check import check_rig_standalone
from tests.drivers.fake_capture import FAKE_CAPTURES, INITIAL_FOCUS
from tests.support import SMALL_SIZE

CONTROLLABLE_BACKENDS = ("v4l2", "dshow", "msmf")


@pytest.fixture
def server():
    frame_indices = itertools.count()

    def read_frame():
        time.sleep(0.02)
        server.frame_index = next(frame_indices)
        return np.full((48, 64, 3), (server.frame_index % 256, 40, 200), np.uint8)

    with VideoServer(read_frame) as server:
        yield server


@pytest.fixture
def capture(backend, monkeypatch):
    fake = FAKE_CAPTURES[backend]()
    monkeypatch.setattr(cv2, "VideoCapture", fake.open)
    monkeypatch.setattr(opencv, "monotonic", lambda: fake.webcam.clock_s)
    return fake


@pytest.fixture
def open_camera(backend, capture):
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(closing(OpenCVCamera(CameraSettings(backend=backend, **options))))


def get_warning_keys(camera):
    return [warning.partition(":")[0] for warning in camera.warnings]


def test_slow_reader_gets_the_latest_rgb_frame(server):
    with closing(OpenCVCamera(CameraSettings(device=server.url))) as camera:
        first_index = server.frame_index
        while server.frame_index < first_index + 40:
            time.sleep(0.05)
        red, green, blue = camera.read()[0, 0].tolist()
        assert camera.warnings == []
    assert red > first_index + 30 and (green, blue) == pytest.approx((40, 200), abs=3)


def test_stream_reports_the_settings_that_it_cannot_apply(server):
    with closing(OpenCVCamera(CameraSettings(device=server.url, size=(640, 480), fourcc="H264", gain=3))) as camera:
        assert get_warning_keys(camera) == ["camera.fourcc", "camera", "camera.size"]
        assert not has_capability(camera, ExposureControl)
        with pytest.raises(DeviceError, match="requested zoom 120, but the camera refused"):
            camera.set_zoom(120)


def test_disconnect_raises_device_error(server):
    with closing(OpenCVCamera(CameraSettings(device=server.url))) as camera:
        server.is_unplugged = True
        with pytest.raises(DeviceError, match="frames have stopped"):
            [camera.read() for _ in range(100)]


def test_missing_device_error_names_the_key(tmp_path):
    with pytest.raises(DeviceError, match=r"camera\.device"):
        OpenCVCamera(CameraSettings(device=str(tmp_path / "none")))


@pytest.mark.parametrize("scheme", ["rtsp", "http", "rstp"])
def test_failed_stream_prints_no_credentials(scheme, capfd):
    with socket.socket() as reserved_socket:  # It is bound but does not listen, so it refuses the connection.
        reserved_socket.bind(("127.0.0.1", 0))
        url = f"{scheme}://user:hunter2@127.0.0.1:{reserved_socket.getsockname()[1]}/live?token=hunter2"
        with pytest.raises(DeviceError) as failure:
            OpenCVCamera(CameraSettings(device=url))
    assert "hunter2" not in "".join([*capfd.readouterr(), str(failure.value)])


def test_quoted_index_and_upper_case_backend_are_accepted():
    assert CameraSettings(device="1", backend="DSHOW") == CameraSettings(device=1, backend="dshow")


@pytest.mark.parametrize(("backend", "exposure_ms"), [("v4l2", 16.7), ("dshow", 15.625), ("msmf", 15.625)])
def test_format_and_manual_controls_reach_the_device(capture, open_camera, exposure_ms):
    camera, webcam = open_camera(focus=30, gain=5), capture.webcam
    assert (webcam.fourcc, webcam.size, webcam.fps) == ("MJPG", (1280, 720), 30)
    assert not any(control.is_automatic for control in webcam.controls.values())
    assert [webcam.controls[name].value for name in ("WB_TEMPERATURE", "FOCUS", "GAIN")] == [5000, 30, 5]
    assert camera.get_exposure() == capture.get_exposure_ms() == exposure_ms
    assert camera.settings.items() >= {"exposure_ms": exposure_ms, "white_balance_k": 5000, "focus": 30}.items()
    assert camera.warnings == []


@pytest.mark.parametrize(("backend", "is_locked"), [("v4l2", True), ("dshow", True), ("msmf", False)])
def test_default_focus_does_not_move_the_lens(capture, open_camera, is_locked):
    camera, focus = open_camera(), capture.webcam.controls["FOCUS"]
    assert (focus.value, focus.is_automatic) == (INITIAL_FOCUS, not is_locked)
    assert get_warning_keys(camera) == ([] if is_locked else ["camera.focus"])
    assert camera.settings.get("focus") == (INITIAL_FOCUS if is_locked else None)


@pytest.mark.parametrize("backend", CONTROLLABLE_BACKENDS)
@pytest.mark.parametrize("factor", [0.6, 0.95, 1.05, 4])
def test_exposure_changes_at_each_request_until_the_range_ends(capture, open_camera, factor):
    camera, control = open_camera(exposure_ms=1 if factor < 1 else 20), capture.webcam.controls["EXPOSURE"]
    initial_ms = camera.get_exposure()
    while control.minimum < control.value < control.maximum:
        previous_ms = camera.get_exposure()
        camera.set_exposure(previous_ms * factor)
        assert np.sign(camera.get_exposure() - previous_ms) == np.sign(factor - 1)
        assert camera.get_exposure() == capture.get_exposure_ms()
    limit_ms = camera.get_exposure()
    camera.set_exposure(limit_ms * factor)
    assert camera.get_exposure() == capture.get_exposure_ms() == limit_ms
    camera.set_exposure(initial_ms)
    assert capture.get_exposure_ms() == initial_ms


@pytest.mark.parametrize("backend", ["v4l2"])
def test_exposure_changes_on_a_device_that_rounds_to_powers_of_two(capture, open_camera):
    capture.exposure_values = (19, 39, 78, 156, 312)
    camera = open_camera()
    camera.set_exposure(0.9 * camera.get_exposure())
    assert camera.get_exposure() == capture.get_exposure_ms() == 7.8


@pytest.mark.parametrize("backend", ["dshow"])
@pytest.mark.parametrize("exposure_ms", [0.5, 125])
def test_check_corrects_a_power_of_two_exposure(capture, backend, exposure_ms):
    """The frames come from the mock bench, at the exposure that the fake webcam holds."""
    camera = {"driver": "opencv", "backend": backend, "exposure_ms": exposure_ms}
    with labrig.open_rig({**MOCK_DEVICES, **SMALL_SIZE, "camera": camera, "mock": SMALL_SIZE}) as rig:

        def read_bench_frame():
            rig.bench.exposure = capture.get_exposure_ms() / 15.625
            return rig.bench.read()

        rig.clock, rig.camera.read = rig.bench.clock, read_bench_frame
        results = {result.name: result for result in check_rig_standalone(rig, [labrig.Pose()])}
    assert results["exposure"].level == "ok" and "exposure changed" in results["exposure"].value
    assert capture.get_exposure_ms() in (7.8125, 15.625)


@given(st.sampled_from([REFRESH_STEPS_MS, POWER_OF_TWO_STEPS_MS]), st.floats(0.3, 200), st.floats(1e-3, 1e4))
def test_exposure_step_follows_the_request_and_is_reversible(steps_ms, initial_ms, requested_ms):
    stepper = ExposureStepper(lambda exposure_ms: exposure_ms, initial_ms, steps_ms)
    stepper.set_exposure(requested_ms)
    assert np.sign(stepper.applied_ms - initial_ms) == np.sign(round(requested_ms - initial_ms, 6))
    stepper.set_exposure(initial_ms)
    assert stepper.applied_ms == initial_ms


@pytest.mark.parametrize("backend", ["dshow", "msmf"])
def test_refused_exposure_is_reported_and_the_device_is_still_locked(capture, open_camera):
    camera = open_camera(exposure_ms=900, focus=30)
    assert get_warning_keys(camera) == ["camera.exposure_ms"]
    assert camera.get_exposure() == capture.get_exposure_ms()
    assert not capture.webcam.controls["EXPOSURE"].is_automatic


@pytest.mark.parametrize("backend", CONTROLLABLE_BACKENDS)
def test_device_without_controls_has_no_exposure_capability(capture, open_camera):
    capture.webcam.controls.clear()  # As an HDMI capture stick.
    camera = open_camera()
    assert not has_capability(camera, ExposureControl)
    assert get_warning_keys(camera)[:2] == ["camera.exposure_ms", "camera.white_balance_k"]


@pytest.mark.parametrize("backend", CONTROLLABLE_BACKENDS)
def test_control_out_of_range_is_reported(capture, open_camera):
    camera = open_camera(white_balance_k=9000, focus=30)
    assert get_warning_keys(camera) == ["camera.white_balance_k"]
    camera.set_zoom(149.6)
    assert capture.webcam.controls["ZOOM"].value == 150
    with pytest.raises(DeviceError, match="zoom_controls: requested zoom 500"):
        camera.set_zoom(500)


@pytest.mark.parametrize("backend", FAKE_CAPTURES)
def test_other_size_and_rate_are_reported(capture, open_camera):
    camera = open_camera(size=(1920, 1080), fps=60)
    for _ in range(opencv.RATE_WINDOW_FRAME_COUNT):
        camera.read()
    assert "requested 1920x1080, but frames are 640x480" in camera.warnings[-2]
    assert "requested 60, but the camera delivers 30 frames" in camera.warnings[-1]


@pytest.mark.parametrize("backend", ["v4l2", "dshow"])
def test_other_format_is_reported(open_camera):
    assert "requested H264, but the format is YUY2" in open_camera(fourcc="H264").warnings[0]


@pytest.mark.parametrize("backend", ["avfoundation"])
def test_macos_permission_is_requested_on_the_main_thread(capture, open_camera):
    capture.webcam.is_authorized = False
    with ThreadPoolExecutor(1) as executor, pytest.raises(DeviceError, match="opened on the main thread"):
        executor.submit(open_camera).result()
    with pytest.raises(DeviceError, match="allow it and run the command again"):
        open_camera()
    assert capture.webcam.has_prompted
    capture.webcam.is_authorized = True
    camera = open_camera()
    assert camera.read().shape == (720, 1280, 3)
    assert "avfoundation backend cannot set exposure_ms" in camera.warnings[0]
