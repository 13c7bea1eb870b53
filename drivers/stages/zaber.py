"""Zaber stages, through the vendor's library in native units.

Devices are never identified, because that would look them up in Zaber's online database.
"""

import re
import time
from contextlib import suppress
from typing import Self
from urllib.parse import urlsplit

from pydantic import Field, model_validator
from zaber_motion import MotionLibException, RequestTimeoutException
from zaber_motion.ascii import Connection, Response

from labrig.core.errors import DeviceError
from labrig.drivers.stages.base import AxisPositions, MotorStage
from labrig.drivers.stages.serial_transport import create_link_error, create_open_error
from labrig.drivers.stages.settings import POSE_FIELDS, SerialStageSettings

REPLY_TIMEOUT_S, REQUEST_ATTEMPT_COUNT, POLL_INTERVAL_S = 0.6, 3, 0.05
SPEED_UNITS_PER_MICROSTEP_PER_S = 1.6384
ARRIVAL_TOLERANCE = 0.01  # In pose units.
REPORTED_SETTINGS = ("limit.min", "limit.max")
FAULT_PREFIX, NOT_HOMED_FLAG = "F", "WH"
WARNING_FLAGS = {
    "FS": "it stalled",
    "FD": "its driver is disabled",
    "FE": "it hit a limit",
    "WR": "it has no reference position, as after a reboot",
    "WL": "it triggered a limit sensor unexpectedly",
    "WM": "it was displaced while stationary",
    "NC": "it was moved with its knob",
    NOT_HOMED_FLAG: "it is not homed",
}
# Positioning an axis by hand sets these, and only its next move clears them.
MANUAL_POSITIONING_FLAGS = {"WM", "NC"}


class ZaberSettings(SerialStageSettings):
    device: int = Field(default=1, ge=1, le=99)

    @model_validator(mode="after")
    def _validate_addresses(self) -> Self:
        for name, axis in self.axes.items():
            if not re.fullmatch(r"([1-9][0-9]?/)?[1-9]", str(axis.axis)):
                raise ValueError(f'{name}.axis must be an axis number from 1 to 9, or "DEVICE/AXIS" on a chain')
            if "scale" not in axis.model_fields_set:
                raise ValueError(f"{name}.scale is required: the microsteps in one degree or millimetre")
        if len(set(self.addresses.values())) < len(self.axes):
            raise ValueError("angle, zoom and distance must each have a different axis")
        return self

    @property
    def addresses(self) -> dict[str, tuple[int, int]]:
        """The device number and the axis number of each axis."""
        parts = {name: str(axis.axis).rpartition("/") for name, axis in self.axes.items()}
        return {name: (int(device or self.device), int(axis)) for name, (device, _, axis) in parts.items()}


class ZaberStage(MotorStage):
    Settings = ZaberSettings
    public_keys = (
        *MotorStage.public_keys,
        *ZaberSettings.model_fields,
        *(f"{name} {setting}" for name in POSE_FIELDS for setting in REPORTED_SETTINGS),
    )
    options: ZaberSettings

    def __init__(self, options: ZaberSettings) -> None:
        self._addresses = options.addresses
        self._accepted_flags: dict[str, set[str]] = {name: set() for name in self._addresses}
        self._connection = _open_connection(options.port, options.baud)
        super().__init__(options)

    def _connect_controller(self) -> dict[str, str]:
        if any(self._is_busy(name) for name in self._addresses):
            self._halt_motion()
            raise DeviceError("stage: it was moving when labrig connected, and has been stopped. Try again.")
        return {
            f"{name} {setting}": self._send_request(name, f"get {setting}").data
            for name in self._addresses
            for setting in REPORTED_SETTINGS
        }

    def _disconnect_controller(self) -> None:
        with suppress(MotionLibException):
            self._connection.close()

    def _home_axes(self) -> None:
        for name in self._addresses:
            self._send_request(name, "warnings clear")
            self._raise_if_stopped()
            if self.options.home:
                self._send_request(name, "home")
            else:
                self._send_request(name, f"set pos {round(self._origin[name])}")
                self._accepted_flags[name] = {NOT_HOMED_FLAG} | (self._read_flags(name) & MANUAL_POSITIONING_FLAGS)
            self._wait_until_idle(name, time.monotonic() + self.options.home_timeout_s, "stage.home_timeout_s")

    def _read_position(self) -> AxisPositions:
        position: AxisPositions = {}
        for name in self._addresses:
            self._verify_flags(name)
            reply = self._send_request(name, "get pos")
            if reply.status != "IDLE" or not re.fullmatch(r"-?\d+", reply.data):
                raise DeviceError(f"stage: {name} is moving, or gave no position. Check its knob, then resume.")
            position[name] = int(reply.data)
        return position

    def _move_axes(self, target: AxisPositions, duration_s: float) -> None:
        axes = self.options.axes
        for name, position in target.items():
            speed = SPEED_UNITS_PER_MICROSTEP_PER_S * axes[name].speed * abs(axes[name].scale)
            self._send_request(name, f"set maxspeed {max(1, round(speed))}")
            self._raise_if_stopped()
            self._send_request(name, f"move abs {round(position)}")
            self._accepted_flags[name] -= MANUAL_POSITIONING_FLAGS
        deadline = self._compute_deadline(duration_s)
        while busy_names := [name for name in target if self._is_busy(name)]:
            for name in target:  # A fault on one axis must halt the others.
                self._verify_flags(name)
            self._sleep_before_poll(busy_names[0], deadline, f"stage.{busy_names[0]}.speed")
        for name, actual in self._read_position().items():
            self._verify_arrival(name, actual, target[name], max(1, ARRIVAL_TOLERANCE * abs(axes[name].scale)))

    def _interrupt_motion(self) -> None:
        for device, axis in self._addresses.values():
            with suppress(MotionLibException):
                self._connection.generic_command_no_response("stop", device, axis)

    def _halt_motion(self) -> None:
        """Every axis is sent a stop before any reply is awaited. An axis that is still busy is sent another."""
        self._interrupt_motion()
        for name in self._addresses:
            if self._is_busy(name):
                self._send_request(name, "stop")

    def _wait_until_idle(self, name: str, deadline: float, timeout_key: str) -> None:
        while self._is_busy(name):
            self._sleep_before_poll(name, deadline, timeout_key)
        self._raise_if_stopped()
        self._verify_flags(name)

    def _sleep_before_poll(self, name: str, deadline: float, timeout_key: str) -> None:
        self._raise_if_stopped()
        if time.monotonic() > deadline:
            raise DeviceError(f"stage: {name} did not arrive in time. Check it and {timeout_key}, then resume.")
        time.sleep(POLL_INTERVAL_S)

    def _is_busy(self, name: str) -> bool:
        return self._send_request(name, "").status == "BUSY"

    def _read_flags(self, name: str) -> set[str]:
        """A reply carries only the highest-priority flag, and WH outranks WL, WM and NC. `warnings` lists them all."""
        return set(self._send_request(name, "warnings").data.split()[1:])

    def _verify_flags(self, name: str) -> None:
        flags = self._read_flags(name) - self._accepted_flags[name]
        faults = [flag for flag in WARNING_FLAGS if flag in flags] or [f for f in flags if f.startswith(FAULT_PREFIX)]
        if faults:
            cause = WARNING_FLAGS.get(faults[0], "see Zaber's warning flags")
            raise DeviceError(
                f"stage: {name} reports {faults[0]}: {cause}. Clear the cause; `labrig resume` will home it."
            )

    def _send_request(self, name: str, command: str) -> Response:
        """Every command is idempotent, so one whose reply is lost or corrupt is repeated."""
        device, axis = self._addresses[name]
        for _ in range(REQUEST_ATTEMPT_COUNT):
            try:
                reply = self._connection.generic_command(
                    command, device, axis, check_errors=False, timeout=round(1000 * REPLY_TIMEOUT_S)
                )
            except RequestTimeoutException:
                continue
            except MotionLibException as error:
                raise create_link_error(self.options.port, error.message) from error
            if reply.reply_flag == "OK":
                return reply
            if command.startswith("move"):
                self._verify_flags(name)
            raise DeviceError(f"stage: {name} refused {command!r} with {reply.data}. Check [stage.{name}].")
        raise DeviceError(
            f"stage: no Zaber device {device} answers on {self.options.port}. Check the cable, the power, stage.port "
            "and stage.device."
        )


def _open_connection(port: str, baud: int) -> Connection:
    try:
        if (url := urlsplit(port)).scheme == "socket":
            return Connection.open_tcp(url.hostname or "", url.port or Connection.TCP_PORT_CHAIN)
        return Connection.open_serial_port(port, baud, direct=True)  # Not through Zaber Launcher's service.
    except (MotionLibException, ValueError) as error:
        raise create_open_error(port, error) from error
