"""The Micro-Manager drivers on the real core, with its demo adapter and with devices written in Python."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import labrig
from labrig.core.errors import DeviceError
from labrig.core.pose import Pose
from labrig.drivers import micromanager
from labrig.drivers.cameras.micromanager import MicroManagerCamera
from labrig.drivers.rig.config import MOCK_DEVICES
from labrig.drivers.stages import base
from labrig.drivers.stages import micromanager as stage_module
from labrig.drivers.stages.micromanager import MicroManagerStage
from tests.drivers.desktop import wait_until
from tests.drivers.linear_light import LINEAR_VALUES, assert_sweep_matches_mock_camera
from tests.support import SMALL_SIZE, make_textures
lazy from tests.drivers import micromanager_devices as devices

ADAPTER_DIRECTORY = pytest.importorskip("mm_test_adapters").device_adapter_path()
micromanager.import_pymmcore_plus()  # Collection resolves `devices`, whose import would set the root logger to DEBUG.
DEMO_CONFIGURATION = """\
Device,Camera,DemoCamera,DCam
Device,XY,DemoCamera,DXYStage
Device,Z,DemoCamera,DStage
Property,Core,Initialize,1
Property,Core,Camera,Camera
Property,Core,XYStage,XY
Property,Camera,OnCameraCCDXSize,96
Property,Camera,OnCameraCCDYSize,72
"""
ARM_AXIS = {"axis": "Arm", "limits": [-20, 20], "scale": 10, "speed": 400}


@pytest.fixture(autouse=True)
def _require_unloaded_cores():
    yield
    assert not micromanager._cores, "A core was left loaded."


@pytest.fixture
def write_config(tmp_path):
    def write(text=DEMO_CONFIGURATION, **camera_properties):
        lines = [f"Property,Camera,{name},{value}\n" for name, value in camera_properties.items()]
        (tmp_path / "bench.cfg").write_text("".join([text, *lines]))
        return {"config": str(tmp_path / "bench.cfg"), "adapter_directory": ADAPTER_DIRECTORY}

    return write


@pytest.fixture
def arm_stage(write_config):
    with open_stage(write_config(devices.CONFIGURATION), angle=ARM_AXIS) as stage:
        yield stage


def open_camera(core_options, **options):
    return closing(MicroManagerCamera(MicroManagerCamera.Settings(**core_options, **options)))


def open_stage(core_options, **options):
    return closing(MicroManagerStage(MicroManagerStage.Settings(**core_options, settle_s=0, **options)))


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
def test_monochrome_frame_is_scaled_by_its_bit_depth_and_encoded(write_config, bit_depth):
    with open_camera(write_config(PixelType="8bit" if bit_depth == 8 else "16bit", BitDepth=bit_depth)) as camera:
        frame, linear = camera.read(), camera._core.getImage() / (2**bit_depth - 1)
        assert camera.settings["bit_depth"] == bit_depth and "monochrome" in camera.warnings[0]
    expected = np.interp(linear, LINEAR_VALUES, np.arange(256))
    assert frame.shape == (72, 96, 3) and frame.std() > 10
    assert np.abs(frame - expected[..., None]).max() < 0.55


@pytest.mark.parametrize(("pixel_type", "encoding"), [("32bitRGB", "srgb"), ("64bitRGB", "linear")])
def test_colour_frame_is_in_rgb_order(write_config, pixel_type, encoding):
    with open_camera(write_config(PixelType=pixel_type, Mode="Color Test Pattern")) as camera:
        frame, native_frame = camera.read(), camera._core.getImage(fix=False)
        assert (camera.settings["encoding"], camera.warnings) == (encoding, [])
    bgra = native_frame.view(f"u{native_frame.itemsize // 4}").reshape(72, 96, 4)
    assert (frame[..., 0] != frame[..., 2]).any()
    rgb = bgra[..., 2::-1]
    expected = rgb if encoding == "srgb" else np.interp(rgb / 65535, LINEAR_VALUES, np.arange(256))
    np.testing.assert_allclose(frame, expected, atol=0.55)


def test_exposure_changes_the_device_and_the_frame(write_config):
    with open_camera(write_config(), exposure_ms=2) as camera:
        initial_level = camera.read().mean()
        camera.set_exposure(4)
        assert camera.get_exposure() == camera._core.getExposure() == 4
        assert camera.read().mean() > 1.2 * initial_level


@pytest.mark.parametrize(
    ("properties", "options", "message"),
    [
        ({}, {"device": "Z"}, "camera.device: the configuration has no camera 'Z'. Set it to one of: Camera"),
        ({}, {"bit_depth": 12}, "camera.bit_depth: it is 12, but frames have 8 bits"),
        ({"PixelType": "32bit"}, {}, "Select a monochrome, Bayer or RGB format"),
        ({"PixelType": "32bitRGB"}, {"bayer": "RGGB"}, "already RGB"),
        ({"Missing": 1}, {}, "camera.config: Micro-Manager cannot load bench.cfg .*Missing"),
    ],
)
def test_unusable_camera_is_refused_on_opening(write_config, properties, options, message):
    with pytest.raises(DeviceError, match=message):
        open_camera(write_config(**properties), **options)


def test_missing_configuration_error_names_the_key(tmp_path):
    with pytest.raises(DeviceError, match=r"stage\.config: there is no file"):
        open_stage({"config": str(tmp_path / "none.cfg")}, angle=ARM_AXIS)


def test_demo_xy_stage_shares_the_core_and_keeps_its_unused_axis(write_config):
    core_options = write_config()
    with open_stage(core_options, angle={**ARM_AXIS, "axis": "XY/Y", "scale": -10, "zero": 30}) as stage:
        with open_camera(core_options) as camera:
            assert camera._core is stage._core
            camera._core.setXYPosition("XY", 45, 0)
            camera._core.waitForDevice("XY")
        stage.move_to(Pose(15))
        assert stage._core.getXYPosition("XY") == pytest.approx([45, -120], abs=0.02)


def test_demo_stage_without_homing_needs_a_confirmed_zero(write_config, monkeypatch):
    axis, prompts = {**ARM_AXIS, "axis": "Z"}, []
    with open_stage(write_config(), angle=axis) as stage:
        with pytest.raises(DeviceError, match=r"cannot home Z.*stage\.home = false"):
            stage.move_to(Pose(5))
        assert stage._core.getPosition("Z") == 0
    monkeypatch.setattr(base, "confirm_action", prompts.append)
    with open_stage(write_config(), angle=axis, home=False) as stage:
        stage._core.setPosition("Z", 200)
        stage.move_to(Pose(5))
        assert (stage._core.getPosition("Z"), len(prompts)) == (250, 1)
        with pytest.raises(DeviceError, match="refused a move"):  # The adapter's own limit is 300.
            stage.move_to(Pose(20))


def test_unknown_axis_error_lists_the_axes(write_config):
    with pytest.raises(DeviceError, match=r"stage\.angle\.axis.*'XY'.*Z, XY/X, XY/Y"):
        open_stage(write_config(), angle={**ARM_AXIS, "axis": "XY"})


def test_stage_homes_first_and_stays_within_its_limits(arm_stage):
    with pytest.raises(DeviceError, match=r"outside stage\.angle\.limits"):
        arm_stage.move_to(Pose(21))
    assert devices.stage.commands == []
    arm_stage.move_to(Pose(20))
    assert devices.stage.commands == ["home", 200]


def test_move_is_segmented_and_paced_at_its_speed(write_config, monkeypatch):
    clock = SimpleNamespace(now_s=time.monotonic())
    clock.monotonic, clock.sleep = lambda: clock.now_s, lambda seconds: setattr(clock, "now_s", clock.now_s + seconds)
    for module in (base, stage_module):
        monkeypatch.setattr(module, "time", clock)
    with open_stage(write_config(devices.CONFIGURATION), angle={**ARM_AXIS, "speed": 4}) as stage:
        start_s = clock.now_s
        stage.move_to(Pose(5))
        assert devices.stage.commands == ["home", *range(-20, 60, 10)]
        assert clock.now_s - start_s == pytest.approx(8 / 4, abs=0.1)
        devices.stage.on_move = lambda: setattr(devices.stage, "is_busy", True)
        with pytest.raises(DeviceError, match="did not arrive in time"):
            stage.move_to(Pose(0))
        assert devices.stage.commands[-2:] == [40, "stop"]


@pytest.mark.parametrize(
    ("attribute", "value", "message"),
    [
        ("is_stalled", True, "stopped at 50, not 100"),
        ("position", 0.0, "It was moved"),
        ("position", np.nan, "reports the position"),
        ("is_busy", True, "it is moving"),
    ],
)
def test_fault_halts_the_stage_until_it_is_homed(arm_stage, attribute, value, message):
    arm_stage.move_to(Pose(5))
    setattr(devices.stage, attribute, value)
    with pytest.raises(DeviceError, match=message):
        arm_stage.move_to(Pose(10))
    assert devices.stage.commands[-1] == "stop" and arm_stage.position is None
    devices.stage.is_stalled = devices.stage.is_busy = False
    with pytest.raises(DeviceError, match="position is unknown"):
        arm_stage.move_to(Pose(0))
    arm_stage.home()
    arm_stage.move_to(Pose(10))
    assert devices.stage.commands[-2:] == ["home", 100]


def test_stop_from_another_thread_ends_the_move(arm_stage):
    arm_stage.home()
    devices.stage.on_move = lambda: setattr(devices.stage, "is_busy", True)
    with ThreadPoolExecutor(1) as executor:
        move = executor.submit(arm_stage.move_to, Pose(20))
        wait_until(lambda: devices.stage.is_busy)
        arm_stage.stop()
        assert "stop" in devices.stage.commands
        with pytest.raises(DeviceError, match="halted"):
            move.result()


def test_configurations_are_listed_without_loading_a_device(write_config, tmp_path, monkeypatch):
    config_path = write_config(DEMO_CONFIGURATION.replace("DemoCamera", "MissingAdapter"))["config"]
    (tmp_path / "setup.cfg").write_text("[metadata]\n")
    monkeypatch.chdir(tmp_path)
    configurations = micromanager.list_configurations()
    assert configurations[config_path] == 'Camera "Camera", XYStage "XY"'
    assert "setup.cfg" not in {Path(path).name for path in configurations}


def test_import_leaves_the_root_logger_unchanged():
    program = f"import logging, {micromanager.__name__} as m; m.import_pymmcore_plus(); print(logging.root.level)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "30\n"


def test_sweep_pairs_each_pattern_with_its_frame_and_pose(write_config, tmp_path, monkeypatch):
    """The mock bench's frames pass through the core as 12-bit Bayer data, and a Micro-Manager stage sets its pose."""
    table = {"driver": "micromanager", **write_config(devices.CONFIGURATION)}
    tables = {
        "camera": {**table, "bayer": "GRBG", "bit_depth": 12},
        "stage": {**table, "angle": ARM_AXIS, "settle_s": 0},
    }
    patterns = make_textures(3)
    with labrig.open_rig({**MOCK_DEVICES, **SMALL_SIZE, **tables, "mock": SMALL_SIZE}) as rig:
        monkeypatch.setattr(devices, "bench", rig.bench)
        rig.clock = rig.bench.clock
        session = labrig.sweep(rig, patterns, [0, 15], tmp_path / "out")
    assert_sweep_matches_mock_camera(session, patterns, [0, 15])
