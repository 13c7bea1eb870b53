"""The Basler driver on pylon's camera emulator. No other transport layer is opened."""

from contextlib import closing

import cv2
import numpy as np
import pytest

import labrig
from labrig.core.errors import DeviceError
from labrig.drivers.cameras import basler
from labrig.drivers.cameras.basler import BaslerCamera, BaslerSettings
from labrig.drivers.rig.config import MOCK_DEVICES
from tests.drivers.linear_light import assert_sweep_matches_mock_camera, linearize_image
from tests.support import SMALL_SIZE, make_textures

pylon = pytest.importorskip("pypylon.pylon")

SIZE = SMALL_SIZE["size"]


@pytest.fixture(autouse=True)
def _emulate_one_camera(monkeypatch):
    monkeypatch.setenv("PYLON_CAMEMU", "1")


def open_camera(**options):
    return closing(BaslerCamera(BaslerSettings(**{"transport": "emulator", "size": SIZE, **options})))


def serve_image(camera, image, path):
    """The emulator loads its file when a grab starts, and converts it to the pixel format itself."""
    device = camera._camera
    device.StopGrabbing()
    cv2.imwrite(path, linearize_image(image, 16)[..., ::-1])
    device.TestImageSelector.Value, device.ImageFileMode.Value, device.ImageFilename.Value = "Off", "On", str(path)
    device.StartGrabbing(pylon.GrabStrategy_LatestImageOnly)


@pytest.mark.parametrize("pixel_format", [name for name in basler.PIXEL_FORMATS if name not in ("RGB8", "BGR8")])
def test_pixel_format_gives_the_srgb_image(pixel_format, tmp_path):
    is_monochrome = pixel_format.startswith("Mono")
    image = np.full((*SIZE[::-1], 3), 128, np.uint8)
    image[:36, :48] = 200 if is_monochrome else (230, 140, 90)
    with open_camera(pixel_format=pixel_format.lower()) as camera:
        serve_image(camera, image, tmp_path / "scene.png")
        frame = camera.read()
    assert frame.dtype == np.uint8 and frame.shape == image.shape
    for region in (np.s_[:34, :46], np.s_[38:], np.s_[:, 50:]):  # Demosaicing blends the pixels at an edge.
        np.testing.assert_allclose(frame[region], image[region], atol=1 if "8" in pixel_format else 0)


def test_defaults_select_linear_12_bit_colour_in_a_centred_region():
    with open_camera() as camera:
        assert (camera.settings["pixel_format"], camera.warnings) == ("BayerRG12", [])
        assert (camera._camera.OffsetX.Value, camera._camera.OffsetY.Value) == (2000, 2012)
        for name, value in {"ExposureAuto": "Continuous", "TriggerMode": "On", "Gamma": 0.45}.items():
            getattr(camera._camera, name).Value = value
        camera._camera.StopGrabbing()
        camera._configure_camera()
        device = camera._camera
        assert (device.ExposureAuto.Value, device.TriggerMode.Value, device.Gamma.Value) == ("Off", "Off", 1)


def test_exposure_moves_in_whole_refresh_periods():
    with open_camera() as camera:
        camera.set_exposure(1.1 * camera.get_exposure())
        assert camera.get_exposure() == camera._camera.ExposureTime.Value / 1000 == pytest.approx(1000 / 30, abs=0.01)


def test_values_out_of_range_are_reported():
    with open_camera(size=(5000, 64), gain=60, fps=9000) as camera:
        assert [text.partition(":")[0] for text in camera.warnings] == ["camera.size", "camera.gain", "camera.fps"]


def test_unknown_pixel_format_error_lists_the_formats():
    with pytest.raises(DeviceError, match=r"camera\.pixel_format: 'YUV422'.*BayerRG12"):
        open_camera(pixel_format="YUV422")


def test_camera_is_listed_and_selected_by_serial_number(monkeypatch):
    monkeypatch.setenv("PYLON_CAMEMU", "2")
    assert list(basler.list_cameras()) == ["0815-0000", "0815-0001"]
    with pytest.raises(DeviceError, match=r"camera\.serial: there are several.*0815-0000, 0815-0001"):
        open_camera()
    with open_camera(serial="0815-0001") as camera:
        assert camera.settings["serial"] == "0815-0001"


def test_default_transport_is_not_the_network(monkeypatch):
    transports = []
    monkeypatch.delenv("PYLON_CAMEMU")
    monkeypatch.setattr(basler, "enumerate_devices", lambda transport: transports.append(transport) or [])
    assert basler.list_cameras() == {}
    with pytest.raises(DeviceError, match="no Basler camera on the usb transport"):
        BaslerCamera(BaslerSettings())
    assert transports == ["usb", "usb"]


def test_incomplete_frames_are_skipped_up_to_a_limit():
    with open_camera(fps=200, exposure_ms=1) as camera:
        camera._camera.ForceFailedBufferCount.Value = 3
        camera._camera.ForceFailedBuffer.Execute()
        assert all(camera.read().any() for _ in range(5))
        camera._camera.ForceFailedBufferCount.Value = 1000
        camera._camera.ForceFailedBuffer.Execute()
        with pytest.raises(DeviceError, match="frames were incomplete"):
            [camera.read() for _ in range(10)]


def test_stopped_stream_times_out():
    with open_camera(timeout_s=0.1) as camera:
        camera._camera.TriggerMode.Value = "On"
        with pytest.raises(DeviceError, match="frames have stopped"):
            [camera.read() for _ in range(10)]


def test_sweep_pairs_each_pattern_with_its_frame(tmp_path):
    """Each frame of the mock bench passes through the emulator as 12-bit Bayer data."""
    camera = {"driver": "basler", "transport": "emulator", "size": SIZE, "fps": 1000, "exposure_ms": 1}
    patterns = make_textures(3)
    physics = {**SMALL_SIZE, "fps": 8}  # Each frame restarts the grab, so fewer frames are faster.
    with labrig.open_rig({**MOCK_DEVICES, **SMALL_SIZE, "camera": camera, "mock": physics}) as rig:
        rig.clock, read_frame = rig.bench.clock, rig.camera.read

        def read_bench_frame():
            serve_image(rig.camera, rig.bench.read(), tmp_path / "scene.png")
            return read_frame()

        rig.camera.read = read_bench_frame
        session = labrig.sweep(rig, patterns, [0, 15], tmp_path / "out")
    assert_sweep_matches_mock_camera(session, patterns, [0, 15])
    assert session.metadata.devices["camera"]["pixel_format"] == "BayerRG12"
