"""Stages on GRBL 1.1, grblHAL and FluidNC."""

import math
from contextlib import suppress
from typing import Self

from pydantic import model_validator

from labrig.core.errors import DeviceError
from labrig.drivers.operator import confirm_action
from labrig.drivers.stages import grbl_protocol as protocol
from labrig.drivers.stages.base import AxisPositions, MotorStage
from labrig.drivers.stages.grbl_connection import GrblConnection
from labrig.drivers.stages.grbl_protocol import AXIS_LETTERS, Status
from labrig.drivers.stages.settings import SerialStageSettings

MM_PER_INCH = 25.4
REPORT_RESOLUTION = 0.003  # A report in inches has four decimals.
DEFAULT_STEPS_PER_UNIT = 100
MIN_MOVE_DURATION_S = 0.001
IDLE_DELAY_NEVER = "255"
ORIGIN_AT_HOME_OPTION = "Z"  # HOMING_FORCE_SET_ORIGIN, in `$I`.


class GrblSettings(SerialStageSettings):
    hold_motors: bool = True  # If false, the controller's own idle delay ($1) may release the motors between moves.

    @model_validator(mode="after")
    def _validate_axis_letters(self) -> Self:
        if any(str(axis.axis).upper() not in list(AXIS_LETTERS) for axis in self.axes.values()):
            raise ValueError(f"each axis must be one letter of {AXIS_LETTERS}")
        return self


class GrblStage(MotorStage):
    Settings = GrblSettings
    public_keys = (*MotorStage.public_keys, *GrblSettings.model_fields, *protocol.MOTION_SETTINGS, "firmware")
    options: GrblSettings

    def __init__(self, options: GrblSettings) -> None:
        self._letters = {name: str(axis.axis).upper() for name, axis in options.axes.items()}
        self._last_position: AxisPositions = {}
        self._original_idle_delay: str | None = None  # Set while labrig overrides it.
        self._connection = GrblConnection(options.port, options.baud)
        super().__init__(options)

    def _connect_controller(self) -> dict[str, str]:
        connection = self._connection
        connection.connect()
        self._convert_status(connection.read_machine_status())  # Raises if the controller lacks an axis.
        self._verify_homing_cycle()
        return {"firmware": f"{connection.firmware.name} {connection.version}", **connection.motion_settings}

    def _disconnect_controller(self) -> None:
        try:
            with suppress(DeviceError):
                self._restore_idle_delay()
        finally:
            self._connection.close()

    def _confirm_zero(self) -> None:
        self._restore_idle_delay()  # The operator may need to turn the stage by hand.
        super()._confirm_zero()

    def _home_axes(self) -> None:
        connection = self._connection
        connection.synchronize()
        self._verify_homing_cycle()
        status = connection.read_machine_status()
        if not self.options.home and status.state.startswith("Alarm"):
            confirm_action("The stage's controller is locked by an alarm. Check that it is safe to unlock.")
            connection.send_command("$X")
        self._override_idle_delay()
        self._raise_if_stopped()
        if self.options.home:
            connection.run_homing_cycle(self.options.home_timeout_s)
            self._verify_homed_position(self._convert_status(status))
        else:
            self._origin = self._read_position()
        # In inverse-time mode (G93), F is 1 / minutes. In G94, grblHAL's $701 can exempt a rotary axis from F.
        connection.send_command("G21 G90 G93")

    def _verify_homing_cycle(self) -> None:
        """Raise if the controller's settings show that `$H` would leave out one of the rig's axes."""
        connection = self._connection
        for name, letter in self._letters.items() if self.options.home else ():
            if connection.firmware is protocol.GRBLHAL:
                masks = [int(connection.motion_settings.get(setting, 0)) for setting in protocol.HOMING_CYCLES]
                axis_bit = 1 << self._get_axis_index(name)
                if not any(mask & axis_bit for mask in masks):
                    raise self._create_unhomed_error(name, f"Add {axis_bit} to one of $44 to $49")
            elif connection.firmware is protocol.FLUIDNC:
                setting = f"/axes/{letter.lower()}/homing/cycle"
                if int(connection.read_setting(f"${setting}") or 0) < 1:
                    raise self._create_unhomed_error(name, f"Set {setting} to 1 or more in config.yaml")

    def _verify_homed_position(self, initial_position: AxisPositions) -> None:
        """GRBL's cycle is compiled in. An axis that it leaves out keeps its position, rather than getting home's."""
        connection = self._connection
        if connection.firmware is not protocol.GRBL or ORIGIN_AT_HOME_OPTION in connection.build_options:
            return
        pull_off = float(connection.motion_settings.get(protocol.HOMING_PULL_OFF, 0))
        direction_mask = int(connection.motion_settings.get(protocol.HOMING_DIRECTIONS, 0))
        for name, actual in self._read_position().items():
            homes_negative = direction_mask & (1 << self._get_axis_index(name))
            expected = pull_off - self._get_axis_setting(name, protocol.MAX_TRAVEL, 0) if homes_negative else -pull_off
            if actual == initial_position[name] and abs(actual - expected) > self._get_tolerance(name):
                raise self._create_unhomed_error(name, "Add it to a HOMING_CYCLE in config.h and flash GRBL again")

    def _create_unhomed_error(self, name: str, remedy: str) -> DeviceError:
        return DeviceError(
            f"stage.{name}.axis: the controller's homing cycle leaves out {self._letters[name]}, so its position is "
            f"unknown and its limits protect nothing. {remedy}, or set home = false in the rig."
        )

    def _override_idle_delay(self) -> None:
        """Keep the motors energised between moves. A released motor can slip, and the controller would not know."""
        if not self.options.hold_motors:
            return
        connection, setting = self._connection, self._connection.firmware.idle_delay_setting
        idle_delay = connection.motion_settings.get(setting) or connection.read_setting(setting)
        if idle_delay not in (None, IDLE_DELAY_NEVER):
            self._original_idle_delay = idle_delay
            connection.send_command(f"{setting}={IDLE_DELAY_NEVER}")

    def _restore_idle_delay(self) -> None:
        if self._original_idle_delay is not None:
            self._connection.synchronize()
            self._connection.send_command(f"{self._connection.firmware.idle_delay_setting}={self._original_idle_delay}")
            self._original_idle_delay = None
            self._connection.halt_motion()  # The reset applies the setting.

    def _read_position(self) -> AxisPositions:
        status = self._connection.read_machine_status()
        state, _, alarm_code = status.state.partition(":")
        if state == "Alarm" and alarm_code:
            raise self._connection.create_alarm_error(int(alarm_code))
        if state != "Idle":
            raise DeviceError(f"stage: the controller is in state {status.state}, not Idle. Check it, then resume.")
        self._last_position = self._convert_status(status)
        return self._last_position

    def _convert_status(self, status: Status) -> AxisPositions:
        position = {}
        for name, letter in self._letters.items():
            if (index := self._get_axis_index(name)) >= len(status.position):
                raise DeviceError(f"stage.{name}.axis: the controller has no axis {letter}. Correct the rig file.")
            position[name] = status.position[index] * (MM_PER_INCH if self._is_reported_in_inches(index) else 1)
        return position

    def _is_reported_in_inches(self, index: int) -> bool:
        # grblHAL's $376 marks the rotary axes. FluidNC has no such setting, and never scales A, B or C.
        settings, rotary_index = self._connection.motion_settings, index - protocol.FIRST_ROTARY_INDEX
        is_rotary = rotary_index >= 0 and int(settings.get(protocol.ROTARY_AXES, 0b111)) & (1 << rotary_index)
        return settings.get(protocol.REPORT_INCHES) == "1" and not is_rotary

    def _move_axes(self, target: AxisPositions, duration_s: float) -> None:
        distances = {name: abs(target[name] - self._last_position[name]) for name in target}
        # The axes move together, so the slowest sets the duration, and none exceeds its own speed.
        axis_durations_s = (distances[name] / abs(axis.scale) / axis.speed for name, axis in self.options.axes.items())
        inverse_minutes = 60 / max(MIN_MOVE_DURATION_S, *axis_durations_s)
        axis_words = " ".join(f"{self._letters[name]}{value:.4f}" for name, value in target.items())
        self._connection.send_command(f"G53 G1 {axis_words} F{inverse_minutes:.5f}")
        self._connection.wait_for_motion(self._compute_deadline(duration_s + self._compute_min_duration(distances)))
        for name, actual in self._read_position().items():  # An aborted dwell is acknowledged too.
            self._verify_arrival(name, actual, target[name], self._get_tolerance(name))

    def _compute_min_duration(self, distances: AxisPositions) -> float:
        """Return the shortest duration, in seconds, that the controller's rate and acceleration limits allow."""
        return max(
            60 * distance / self._get_axis_setting(name, protocol.MAX_RATE, math.inf)
            + 2 * math.sqrt(distance / self._get_axis_setting(name, protocol.ACCELERATION, math.inf))
            for name, distance in distances.items()
        )

    def _halt_motion(self) -> None:
        self._connection.halt_motion()

    def _interrupt_motion(self) -> None:
        self._connection.interrupt_motion()

    def _get_axis_index(self, name: str) -> int:
        return AXIS_LETTERS.index(self._letters[name])

    def _get_axis_setting(self, name: str, first_number: int, default: float) -> float:
        setting = f"${first_number + self._get_axis_index(name)}"
        return float(self._connection.motion_settings.get(setting, 0)) or default

    def _get_tolerance(self, name: str) -> float:
        return 1 / self._get_axis_setting(name, protocol.STEPS_PER_UNIT, DEFAULT_STEPS_PER_UNIT) + REPORT_RESOLUTION
