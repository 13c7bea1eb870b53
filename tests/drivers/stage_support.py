"""Opens the stage drivers on emulators.

No test depends on how fast the machine is. Timeouts are long unless a test waits for one, and a motion that a test
interrupts is too slow to finish.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from labrig.drivers.emulators.grbl import GrblEmulator
from labrig.drivers.emulators.zaber import ZaberEmulator
from labrig.drivers.stages import base, grbl_connection, zaber
from labrig.drivers.stages.grbl import GrblSettings, GrblStage
from labrig.drivers.stages.zaber import ZaberSettings, ZaberStage

LONG_TIMEOUT_S, SHORT_TIMEOUT_S = 30, 0.1
FAST_SPEED, SLOW_SPEED = 2000, 0.01
GRBL_FIRMWARES = ["grbl", "grblhal", "fluidnc"]
GRBL_ANGLE = {"axis": "X", "zero": -90, "limits": (-45, 45), "speed": FAST_SPEED}
ZABER_ANGLE = {**GRBL_ANGLE, "axis": 1, "scale": 1000, "zero": 90_000}


@pytest.fixture(autouse=True)
def configure_timeouts(monkeypatch):
    set_response_timeout(monkeypatch, LONG_TIMEOUT_S)
    monkeypatch.setattr(base, "MOVE_TIMEOUT_MARGIN_S", LONG_TIMEOUT_S)
    monkeypatch.setattr(grbl_connection, "DECELERATION_TIMEOUT_S", LONG_TIMEOUT_S)
    monkeypatch.setattr(grbl_connection, "BOOT_TIMEOUT_S", 0)
    monkeypatch.setattr(grbl_connection, "POLL_INTERVAL_S", 0.005)
    monkeypatch.setattr(zaber, "POLL_INTERVAL_S", 0.005)


def set_response_timeout(monkeypatch, timeout_s):
    monkeypatch.setattr(grbl_connection, "RESPONSE_TIMEOUT_S", timeout_s)
    monkeypatch.setattr(grbl_connection, "RESET_TIMEOUT_S", timeout_s)
    monkeypatch.setattr(zaber, "REPLY_TIMEOUT_S", timeout_s)


def create_emulator(controller, pty=True, **options):
    emulator = ZaberEmulator(pty) if controller == "zaber" else GrblEmulator(controller, pty, **options)
    emulator.homing_speed *= 10
    return emulator


def connect_stage(emulator, angle=None, **options):
    options = {"port": emulator.port, "settle_s": 0, **options}
    if isinstance(emulator, ZaberEmulator):
        return ZaberStage(ZaberSettings(angle={**ZABER_ANGLE, **(angle or {})}, **options))
    return GrblStage(GrblSettings(angle={**GRBL_ANGLE, **(angle or {})}, **options))


@contextmanager
def open_stage(controller="grbl", angle=None, pty=True, settings=None, **options):
    emulator = create_emulator(controller, pty, settings=settings)
    with emulator, closing(connect_stage(emulator, angle, **options)) as stage:
        yield emulator, stage


def get_angle(emulator, axis_index=0):
    load = emulator.motors[axis_index].load
    return load / 1000 - 90 if isinstance(emulator, ZaberEmulator) else load + 90


def is_moving(emulator):
    with emulator.lock:
        return any(motor.is_moving for motor in emulator.motors)


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def run_during_motion(emulator, action):
    """Call `action` on another thread, as soon as a motor moves."""

    def wait_and_run():
        wait_until(lambda: is_moving(emulator))
        action()

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(wait_and_run)
        yield
        future.result()
