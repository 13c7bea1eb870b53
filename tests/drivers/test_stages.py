"""What every motorised stage driver does, against emulators over real bytes."""

import signal
import threading
from contextlib import closing

import pytest

from labrig.core.errors import DeviceError
from labrig.core.pose import Pose
from tests.drivers.stage_support import (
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
)

each_protocol = pytest.mark.parametrize("controller", ["grbl", "zaber"])


@pytest.mark.parametrize(
    ("controller", "pty"), [("grbl", False), ("zaber", False), ("grblhal", True), ("fluidnc", True)]
)
def test_first_move_homes_and_reaches_the_pose(controller, pty):
    with open_stage(controller, pty=pty) as (emulator, stage):
        assert not is_moving(emulator) and stage.position is None
        stage.move_to(Pose(-12.5))
        assert get_angle(emulator) == pytest.approx(-12.5, abs=0.01) and not is_moving(emulator)


@each_protocol
def test_backlash_is_always_on_one_side(controller):
    with open_stage(controller, {"backlash": 1}) as (emulator, stage):
        emulator.motors[0].backlash = 500 if controller == "zaber" else 0.5
        errors = []
        for angle_deg in (10, -20, 10, 30, 10, 10):
            stage.move_to(Pose(angle_deg))
            errors.append(get_angle(emulator) - angle_deg)
    assert errors == pytest.approx([0] * 6, abs=0.01)


@each_protocol
def test_pose_outside_the_limits_sends_nothing(controller):
    with open_stage(controller, {"backlash": 1}) as (emulator, stage):
        for pose in (Pose(46), Pose(-44.5), Pose(float("nan")), Pose(0, 5)):
            with pytest.raises(DeviceError, match="poses: "):
                stage.move_to(pose)
    assert not any(command in emulator.received for command in (b"$H", b"G1", b"home", b"move"))


@each_protocol
@pytest.mark.parametrize("is_homing", [False, True])
def test_ctrl_c_halts_the_stage_and_homing_recovers(controller, is_homing, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    with open_stage(controller, {"speed": SLOW_SPEED}) as (emulator, stage):
        homing_speed = emulator.homing_speed
        if is_homing:
            emulator.homing_speed = SLOW_SPEED
        else:
            stage.home()
        with (
            run_during_motion(emulator, lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)),
            pytest.raises(KeyboardInterrupt),
        ):
            stage.move_to(Pose(0))
        assert not is_moving(emulator)
        emulator.homing_speed = homing_speed
        stage.home()
        assert stage.position["angle"] == pytest.approx(get_angle(emulator), abs=0.01)


@each_protocol
@pytest.mark.parametrize("is_homing", [False, True])
def test_stop_from_another_thread_aborts_the_motion(controller, is_homing):
    with open_stage(controller, {"speed": SLOW_SPEED}) as (emulator, stage):
        if is_homing:
            emulator.homing_speed = SLOW_SPEED
        else:
            stage.home()
        with run_during_motion(emulator, stage.stop), pytest.raises(DeviceError, match="halted"):
            stage.move_to(Pose(0))
        assert not is_moving(emulator) and stage.position is None


@pytest.mark.parametrize(
    ("controller", "inject_fault", "message"),
    [
        ("grbl", lambda emulator: emulator.reboot(), "rebooted"),
        ("grbl", lambda emulator: emulator.raise_alarm(2), "soft limits"),
        ("zaber", lambda emulator: emulator.reboot(), "WR"),
        ("zaber", lambda emulator: emulator.set_warning("FS"), "stalled"),
    ],
)
def test_fault_halts_the_stage_and_blocks_later_moves(controller, inject_fault, message):
    with open_stage(controller, {"speed": SLOW_SPEED}) as (emulator, stage):
        stage.home()
        with run_during_motion(emulator, lambda: inject_fault(emulator)), pytest.raises(DeviceError, match=message):
            stage.move_to(Pose(0))
        assert stage.position is None and not is_moving(emulator)
        with pytest.raises(DeviceError, match="unknown"):
            stage.move_to(Pose(0))
        assert b"$X" not in emulator.received


@each_protocol
@pytest.mark.parametrize("is_unplugged", [False, True])
def test_lost_link_ends_the_move(controller, is_unplugged, monkeypatch):
    def cut_link():
        set_response_timeout(monkeypatch, SHORT_TIMEOUT_S)
        if is_unplugged:
            emulator.unplug()
        emulator.is_silent = True

    with open_stage(controller, {"speed": SLOW_SPEED}) as (emulator, stage):
        stage.home()
        monkeypatch.setattr("labrig.drivers.stages.zaber.REPLY_TIMEOUT_S", 1)  # For the request in flight.
        with run_during_motion(emulator, cut_link), pytest.raises(DeviceError, match="Check the cable"):
            stage.move_to(Pose(0))
        assert stage.position is None


@each_protocol
def test_reboot_between_moves_is_detected_before_moving(controller):
    with open_stage(controller) as (emulator, stage):
        stage.move_to(Pose(0))
        emulator.reboot()
        with pytest.raises(DeviceError, match="reboot"):
            stage.move_to(Pose(30))
        assert get_angle(emulator) == pytest.approx(0, abs=0.01)


@each_protocol
def test_unreported_displacement_between_moves_is_detected(controller):
    with open_stage(controller) as (emulator, stage):
        stage.move_to(Pose(0))
        with emulator.lock:
            emulator.motors[0].position = emulator.motors[0].target = 0
        with pytest.raises(DeviceError, match="its last move ended at"):
            stage.move_to(Pose(30))
        assert get_angle(emulator) == pytest.approx(0, abs=0.01)


@each_protocol
def test_garbage_on_the_line_is_ignored(controller):
    def send_garbage():
        emulator.send(b"\xff\x00<Idle|MPos:\r\n@01 1 okay\r\n\xfe\r\n")
        emulator.motors[0].speed = 1e9

    with open_stage(controller, {"speed": SLOW_SPEED}) as (emulator, stage):
        stage.home()
        with run_during_motion(emulator, send_garbage):
            stage.move_to(Pose(0))
        assert get_angle(emulator) == pytest.approx(0, abs=0.01)


@each_protocol
def test_without_homing_the_operator_confirms_zero_and_any_unlock(controller, monkeypatch):
    prompts = []
    monkeypatch.setattr("builtins.input", lambda prompt: prompts.append(prompt) or "")
    with open_stage(controller, home=False, settings={20: 0}) as (emulator, stage):
        stage.move_to(Pose(10))
        assert get_angle(emulator) == pytest.approx(10, abs=0.01)
    assert "zero" in prompts[0] and ("unlock" in prompts[-1]) == (controller == "grbl")


@each_protocol
def test_stage_that_is_moving_on_connection_is_halted(controller):
    with create_emulator(controller) as emulator:
        with emulator.lock:
            emulator.state, emulator.motors[0].target, emulator.motors[0].speed = "Run", 100, SLOW_SPEED
        with pytest.raises(DeviceError, match="was moving"):
            connect_stage(emulator)
        assert not is_moving(emulator)
        with closing(connect_stage(emulator)) as stage:
            stage.move_to(Pose(5))


@each_protocol
def test_silent_or_missing_port_error_names_the_port(controller, monkeypatch, tmp_path):
    set_response_timeout(monkeypatch, SHORT_TIMEOUT_S)
    with create_emulator(controller) as emulator:
        emulator.is_silent = True
        with pytest.raises(DeviceError, match=f"answers on {emulator.port}"):
            connect_stage(emulator)
        with pytest.raises(DeviceError, match=r"stage\.port: cannot open"):
            connect_stage(emulator, port=str(tmp_path / "missing"))


@each_protocol
def test_busy_port_error_names_the_cause(controller):
    with open_stage(controller) as (emulator, _), pytest.raises(DeviceError, match="other program"):
        connect_stage(emulator)
