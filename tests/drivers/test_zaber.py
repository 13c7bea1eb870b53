"""The Zaber driver, through the vendor's library, against the emulator."""

import pytest

from labrig.core.config import validate_settings
from labrig.core.errors import DeviceError, InputError
from labrig.core.pose import Pose
from labrig.drivers.stages.zaber import ZaberSettings
from tests.drivers.stage_support import (
    SLOW_SPEED,
    ZABER_ANGLE,
    configure_timeouts,  # noqa: F401
    get_angle,
    is_moving,
    open_stage,
    run_during_motion,
    set_response_timeout,
    wait_until,
)


@pytest.fixture(autouse=True)
def _confirm_prompts(monkeypatch):
    monkeypatch.setattr("builtins.input", lambda _: "")


def test_commands_of_a_first_move():
    with open_stage("zaber", {"speed": 1000}) as (emulator, stage):
        stage.move_to(Pose(15))
    commands = [line.removeprefix("/1 1 ")[3:-3] for line in emulator.received.decode().splitlines()]
    commands = [command for command in commands if command not in ("", "warnings") and not command.startswith("get")]
    assert commands == ["warnings clear", "home", "set maxspeed 1638400", "move abs 105000"]


@pytest.mark.parametrize("flag", ["WL", "WM", "NC"])
def test_not_homed_flag_does_not_hide_a_displacement(flag):
    with open_stage("zaber", home=False) as (emulator, stage):
        stage.move_to(Pose(10))
        emulator.set_warning(flag)
        with pytest.raises(DeviceError, match=f"reports {flag}"):
            stage.move_to(Pose(20))
        assert get_angle(emulator) == pytest.approx(10, abs=0.01)


def test_operator_may_set_zero_with_the_knob():
    with open_stage("zaber", home=False) as (emulator, stage):
        emulator.set_warning("NC")
        stage.move_to(Pose(10))
        assert get_angle(emulator) == pytest.approx(10, abs=0.01)


def test_stall_on_one_axis_halts_the_other():
    def stall_zoom_axis():
        wait_until(lambda: emulator.motors[1].is_moving)
        emulator.set_warning("FS", axis_index=1)

    zoom = {**ZABER_ANGLE, "axis": 2, "speed": SLOW_SPEED}
    with open_stage("zaber", {"speed": SLOW_SPEED}, zoom=zoom) as (emulator, stage):
        stage.home()
        with run_during_motion(emulator, stall_zoom_axis), pytest.raises(DeviceError, match="zoom reports FS"):
            stage.move_to(Pose(0, 0))
        assert not is_moving(emulator)


def test_command_with_a_lost_reply_is_repeated(monkeypatch):
    with open_stage("zaber") as (emulator, stage):
        set_response_timeout(monkeypatch, 1)
        emulator.dropped_reply_count = 1
        stage.move_to(Pose(10))
        assert emulator.received.count(b"warnings clear") >= 2


def test_rejected_command_names_the_reason():
    with pytest.raises(DeviceError, match="BADAXIS"), open_stage("zaber", {"axis": 3}):
        pass


def test_two_spellings_of_one_address_are_refused():
    table = {"port": "COM3", "angle": ZABER_ANGLE, "zoom": {**ZABER_ANGLE, "axis": "1/1"}}
    with pytest.raises(InputError, match="different axis"):
        validate_settings(ZaberSettings, table, "stage")
