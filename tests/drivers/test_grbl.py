"""The GRBL driver, on the behaviours in which GRBL, grblHAL and FluidNC differ."""

import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from labrig.core.errors import DeviceError
from labrig.core.pose import Pose
from labrig.drivers.emulators import grbl as grbl_emulator
from labrig.drivers.stages import grbl_connection
from labrig.drivers.stages.grbl_protocol import parse_status
from labrig.drivers.stages.serial_transport import SerialTransport
from tests.drivers.stage_support import (
    GRBL_ANGLE,
    GRBL_FIRMWARES,
    LONG_TIMEOUT_S,
    SHORT_TIMEOUT_S,
    SLOW_SPEED,
    configure_timeouts,  # noqa: F401
    connect_stage,
    create_emulator,
    get_angle,
    is_moving,
    open_stage,
    run_during_motion,
    set_response_timeout,
    wait_until,
)

each_firmware = pytest.mark.parametrize("firmware", GRBL_FIRMWARES)


def test_bytes_of_a_first_move():
    with open_stage(angle={"speed": 740}) as (emulator, stage):
        stage.move_to(Pose(15))
        sent = bytes(emulator.received).replace(b"?", b"")
    assert sent.startswith(b"!\x18$I\n")
    assert sent.endswith(b"$$\n$I+\n$1=255\n$H\nG21 G90 G93\nG53 G1 X-75.0000 F600.00000\nG4 P0.01\n")


@pytest.mark.parametrize(("firmware", "settings"), [("grbl", {10: 0}), ("grblhal", {10: 0, 13: 1})])
def test_reports_in_work_coordinates_or_inches(firmware, settings):
    with open_stage(firmware, settings=settings) as (emulator, stage):
        stage.move_to(Pose(20))
        assert get_angle(emulator) == pytest.approx(20, abs=0.01)


def test_rotary_axis_keeps_its_speed_beside_a_linear_axis():
    zoom = {**GRBL_ANGLE, "zero": -2}
    with open_stage("grblhal", {"axis": "A", "zero": -31, "speed": 300}, settings={46: 8, 701: 1}, zoom=zoom) as opened:
        emulator, stage = opened
        stage.move_to(Pose(0, 0))  # From home at -1, A moves by 30 and X by 1.
        assert (emulator.motors[3].speed, emulator.motors[0].speed) == pytest.approx((300, 10))


@pytest.mark.parametrize(
    ("firmware", "letter", "remedy"),
    [
        ("grbl", "Y", "HOMING_CYCLE"),
        ("grblhal", "A", r"Add 8 to one of \$44"),
        ("fluidnc", "A", "axes/a/homing"),
    ],
)
def test_axis_that_the_homing_cycle_leaves_out_is_never_moved(firmware, letter, remedy):
    with (
        create_emulator(firmware, homing_axes="X") as emulator,
        pytest.raises(DeviceError, match=f"leaves out {letter}.*{remedy}"),
        closing(connect_stage(emulator, {"axis": letter})) as stage,
    ):
        stage.move_to(Pose(0))
    assert b"G1" not in emulator.received


def test_missing_axis_is_refused_on_connection():
    with create_emulator("grbl") as emulator, pytest.raises(DeviceError, match="has no axis A"):
        connect_stage(emulator, {"axis": "A"})


@pytest.mark.parametrize(
    ("firmware", "remedy"), [("grbl", "HOMING_CYCLE_0"), ("grblhal", r"\$44=1"), ("fluidnc", r"config\.yaml")]
)
def test_one_axis_rig_on_stock_firmware_gets_a_remedy_that_works(firmware, remedy):
    with open_stage(firmware) as (emulator, stage):
        emulator.switch_axes = "X"
        with pytest.raises(DeviceError, match=f"did not find the switch.*{remedy}"):
            stage.move_to(Pose(0))
        assert b"G1" not in emulator.received
    with create_emulator(firmware, homing_axes="X", settings={44: 1, 45: 0}) as emulator:
        emulator.switch_axes = "X"
        with closing(connect_stage(emulator)) as stage:
            stage.move_to(Pose(7))
        assert get_angle(emulator) == pytest.approx(7, abs=0.01)


def test_halt_ignores_stale_auto_reports(monkeypatch):
    monkeypatch.setattr(grbl_emulator, "DECELERATION_S", 0.1)
    with open_stage("grblhal", {"speed": SLOW_SPEED}, settings={481: 20}) as (emulator, stage):
        stage.home()

        def queue_stale_reports_and_stop():
            emulator.send_lines(*["<Idle|MPos:-1.000,-1.000,-1.000,0.000|FS:0,0>"] * 20)
            stage.stop()

        with run_during_motion(emulator, queue_stale_reports_and_stop), pytest.raises(DeviceError, match="halted"):
            stage.move_to(Pose(0))
        assert not is_moving(emulator) and emulator.state == "Idle"  # A reset in motion gives ALARM:3.


def test_position_is_not_read_from_a_queued_auto_report():
    with open_stage("grblhal", settings={481: 10}) as (emulator, stage):
        for angle_deg in (10, -10):
            emulator.send_lines(*["<Idle|MPos:-1.000,-1.000,-1.000,0.000|FS:0,0>"] * 20)
            stage.move_to(Pose(angle_deg))
            assert get_angle(emulator) == pytest.approx(angle_deg, abs=0.01)


@pytest.mark.parametrize(("firmware", "earlier_input"), [("grbl", b"!"), ("fluidnc", b"G53 G1 X-50 F6000")])
def test_controller_left_in_hold_or_with_half_a_line_connects_without_moving(firmware, earlier_input):
    with create_emulator(firmware) as emulator:
        emulator.state = "Idle"
        with open(emulator.port, "wb", buffering=0) as port:  # noqa: PTH123
            port.write(earlier_input)
        wait_until(lambda: emulator.received == earlier_input)
        with closing(connect_stage(emulator)) as stage:
            assert get_angle(emulator) == 0 and not is_moving(emulator)
            stage.move_to(Pose(5))
        assert get_angle(emulator) == pytest.approx(5, abs=0.01)


def test_controller_silenced_by_a_limit_alarm_is_reset_on_connection(monkeypatch):
    monkeypatch.setattr(grbl_connection, "DECELERATION_TIMEOUT_S", SHORT_TIMEOUT_S)
    with create_emulator("grbl") as emulator:
        emulator.raise_alarm(1)
        with closing(connect_stage(emulator)) as stage:
            stage.move_to(Pose(5))
        assert get_angle(emulator) == pytest.approx(5, abs=0.01)


def test_homing_recovers_from_a_limit_alarm_that_discarded_the_reset(monkeypatch):
    with open_stage("grblhal", {"zero": -200}) as (emulator, stage):
        stage.home()
        monkeypatch.setattr(grbl_connection, "RESET_TIMEOUT_S", SHORT_TIMEOUT_S)
        emulator.discards_next_reset = True
        with pytest.raises(DeviceError, match="soft limits"):
            stage.move_to(Pose(0))
        stage.home()
        stage.move_to(Pose(30))
        assert emulator.motors[0].load == pytest.approx(-170, abs=0.01)


def test_slow_booting_fluidnc_is_awaited(monkeypatch):
    def open_port_and_boot(*arguments):
        transport = SerialTransport(*arguments)
        emulator.start_boot(math.inf)
        wait_until(lambda: transport._port.in_waiting)
        return transport

    monkeypatch.setattr(grbl_connection, "SerialTransport", open_port_and_boot)
    with create_emulator("fluidnc") as emulator, ThreadPoolExecutor(1) as executor:
        connection = executor.submit(connect_stage, emulator)
        wait_until(lambda: emulator.received.count(b"?") >= 5)  # BOOT_TIMEOUT_S has long passed.
        received_during_boot = set(emulator.received)
        emulator.start_boot(0)
        with closing(connection.result()) as stage:
            stage.move_to(Pose(5))
        assert received_during_boot == set(b"?") and stage.settings["firmware"] == "FluidNC v3.7.8"


@pytest.mark.parametrize(
    ("firmware", "code", "cause"),
    [
        ("grbl", 10, "see the alarm codes of GRBL"),
        ("grblhal", 10, "emergency stop"),
        ("grblhal", 14, "spindle"),
        ("fluidnc", 10, "spindle"),
        ("fluidnc", 11, "pin was active"),
        ("fluidnc", 14, "homing is required"),
    ],
)
def test_alarm_is_explained_from_its_firmware_table(firmware, code, cause):
    with open_stage(firmware) as (emulator, stage):
        stage.home()
        emulator.raise_alarm(code)
        with pytest.raises(DeviceError, match=f"ALARM:{code}: .*{cause}"):
            stage.move_to(Pose(0))


def test_grblhal_that_requires_homing_says_so(monkeypatch):
    monkeypatch.setattr("builtins.input", lambda _: "")
    with (
        open_stage("grblhal", home=False, settings={22: 5}) as (_, stage),
        pytest.raises(DeviceError, match=r"error:46.*home = true"),
    ):
        stage.move_to(Pose(0))


@each_firmware
def test_motors_stay_energised_until_the_stage_closes(firmware):
    with open_stage(firmware) as (emulator, stage):
        assert emulator.settings[1] == 25
        stage.move_to(Pose(5))
        assert emulator.are_motors_energised
    assert emulator.settings[1] == 25 and not emulator.are_motors_energised


@pytest.mark.parametrize(("idle_delay", "hold_motors"), [(25, False), (255, True)])
def test_idle_delay_is_not_written_unless_needed(idle_delay, hold_motors):
    with open_stage(settings={1: idle_delay}, hold_motors=hold_motors) as (emulator, stage):
        stage.move_to(Pose(5))
    assert b"$1=" not in emulator.received


def test_lost_acknowledgement_ends_the_move(monkeypatch):
    def drop_acknowledgement():
        wait_until(lambda: b"G4" in emulator.received)
        with emulator.lock:
            emulator.is_silent = True
            emulator.motors[0].halt()
            emulator._update_state()
            emulator.is_silent = False
        set_response_timeout(monkeypatch, SHORT_TIMEOUT_S)

    with open_stage(angle={"speed": SLOW_SPEED}) as (emulator, stage):
        stage.home()
        with run_during_motion(emulator, drop_acknowledgement), pytest.raises(DeviceError, match="cable"):
            stage.move_to(Pose(0))
        set_response_timeout(monkeypatch, LONG_TIMEOUT_S)


@given(st.lists(st.floats(-999, 999).map(lambda x: round(x, 3)), min_size=1, max_size=6), st.text(max_size=30))
def test_status_round_trips(position, suffix):
    line = f"<Hold:1|MPos:{','.join(f'{value:.3f}' for value in position)}|FS:0,0|WCO:1.000,2.000>"
    status = parse_status(line)
    assert (status.state, status.position, status.work_offset) == ("Hold:1", position, [1, 2])
    assert parse_status(line[:-1] + suffix.replace(">", "")) is None
