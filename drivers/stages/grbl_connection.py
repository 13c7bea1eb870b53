"""The link to a GRBL controller: booting, acknowledged commands, status reports and halting."""

import math
import re
import time
from collections.abc import Callable, Iterator

from labrig.core.errors import DeviceError
from labrig.drivers.stages import grbl_protocol as protocol
from labrig.drivers.stages.grbl_protocol import Status, is_banner, parse_numeric_settings, parse_status
from labrig.drivers.stages.serial_transport import SerialTransport

BOOT_TIMEOUT_S = 2.5
LOGGED_BOOT_TIMEOUT_S = 60.0  # FluidNC logs its boot, and prints its banner only after WiFi has connected or failed.
BOOT_LOG_PREFIXES = ("[MSG:INFO", "rst:0x")
RESPONSE_TIMEOUT_S = 2.0  # Over grblHAL's longest auto-report interval.
DECELERATION_TIMEOUT_S, RESET_TIMEOUT_S = 3.0, 2.0
POLL_INTERVAL_S = 0.2  # GRBL's documented limit is 5 Hz.
HANDSHAKE_ATTEMPT_COUNT = 3
WORK_OFFSET_REPORT_COUNT = 31  # The work offset is in at least every 30th report.


class CommandRejectedError(DeviceError):
    """The controller answered a line with `error:N`."""


class GrblConnection:
    """Only `interrupt_motion` may be called while another method runs."""

    def __init__(self, port: str, baud: int) -> None:
        self.firmware = protocol.GRBL
        self.motion_settings: dict[str, str] = {}
        self.version = self.build_options = ""
        self._transport = SerialTransport(port, baud)
        self._work_offset: list[float] | None = None
        self._last_poll_time = 0.0
        self._is_homing = self._is_interrupted = self._has_alarm = False

    def connect(self) -> None:
        # A controller that did not reboot may hold a queued move, half a line or a feed override. A reset drops them.
        if not self._wait_for_boot() and self.halt_motion():
            raise DeviceError("stage: it was moving when labrig connected, and has been stopped. Try again.")
        self._perform_handshake()

    def synchronize(self) -> None:
        """Leave the controller in Idle or Alarm, with no reply outstanding, whatever a fault or a halt left behind."""
        status = self._poll_status(raises_on_fault=False)
        # Alarm needs a reset too: a limit alarm discards one that arrives as it is raised, and then refuses commands.
        if self._is_interrupted or not status or status.state != "Idle":
            self.halt_motion()
        self._perform_handshake()

    def close(self) -> None:
        self._transport.close()

    def send_command(self, command: str) -> list[str]:
        """Send a line, and return the lines that precede its `ok`."""
        return self._send_line(command, time.monotonic() + RESPONSE_TIMEOUT_S)

    def read_setting(self, name: str) -> str | None:
        """Return a numeric setting, or None if the controller does not have it."""
        return parse_numeric_settings(self._send_optional_command(name)).get(name)

    def run_homing_cycle(self, timeout_s: float) -> None:
        self._is_homing = True
        self._send_line("$H", time.monotonic() + timeout_s)
        self._is_homing = False

    def wait_for_motion(self, deadline: float) -> None:
        """A dwell's `ok` follows the queued motion. Polling meanwhile detects a cut link and a lost `ok`."""
        last_moving_time = last_report_time = time.monotonic()

        def poll_controller(line: str | None) -> None:
            nonlocal last_moving_time, last_report_time
            if line and (status := parse_status(line)):
                last_report_time = time.monotonic()
                if status.state != "Idle":
                    last_moving_time = last_report_time
                elif last_report_time > last_moving_time + 2 * RESPONSE_TIMEOUT_S:
                    raise DeviceError("stage: the move was not acknowledged. Check for a noisy cable, then resume.")
            if time.monotonic() > self._last_poll_time + POLL_INTERVAL_S:
                if line is None and self._last_poll_time > last_report_time + RESPONSE_TIMEOUT_S:
                    raise self._create_timeout_error()
                self._request_status()

        self._send_line("G4 P0.01", deadline, poll_controller)

    def read_machine_status(self) -> Status:
        """Return a current report, in machine coordinates."""
        for _ in range(WORK_OFFSET_REPORT_COUNT):
            if not (status := self._poll_status(raises_on_fault=True)):
                raise self._create_timeout_error()
            if not status.is_in_work_coordinates:
                return status
            if self._work_offset:
                position = [value + offset for value, offset in zip(status.position, self._work_offset, strict=False)]
                return Status(status.state, position, False, self._work_offset)
        raise DeviceError("stage: the controller reports no machine position. Set $10=1.")

    def interrupt_motion(self) -> None:
        """Start a halt without reading, and make the command in progress raise."""
        self._is_interrupted = True
        self._transport.send_bytes(protocol.SOFT_RESET if self._is_homing else protocol.FEED_HOLD)

    def halt_motion(self) -> bool:
        """Decelerate, and reset to drop the queued motion. Returns whether a report showed motion."""
        try:
            # Homing ignores a feed hold. An alarm has stopped the motors, and may have silenced the controller.
            was_moving = self._is_homing or (not self._has_alarm and self._hold_until_stationary())
        finally:
            self._transport.send_bytes(protocol.SOFT_RESET)
        self._is_homing = self._is_interrupted = self._has_alarm = False
        for line in self._receive_lines(RESET_TIMEOUT_S):
            if is_banner(line):
                break
        return was_moving

    def _hold_until_stationary(self) -> bool:
        self._transport.send_bytes(protocol.FEED_HOLD)
        deadline, states = time.monotonic() + DECELERATION_TIMEOUT_S, []
        while time.monotonic() < deadline and (status := self._poll_status(False, deadline)):
            # One Idle report may predate the move, if the controller reports by itself.
            may_be_stale = status.state == "Idle" and "Idle" not in states
            states.append(status.state)
            if status.state == "Home" or not (may_be_stale or status.state in protocol.MOVING_STATES):
                break
        return any(state in protocol.MOVING_STATES for state in states)

    def _wait_for_boot(self) -> bool:
        """Return whether a banner arrived. Opening the port reboots an Arduino, and usually not an ESP32."""
        start_time, timeout_s = time.monotonic(), BOOT_TIMEOUT_S
        while True:
            line = self._receive_line(min(start_time + timeout_s, time.monotonic() + POLL_INTERVAL_S), False) or ""
            if line.startswith(BOOT_LOG_PREFIXES):
                timeout_s = LOGGED_BOOT_TIMEOUT_S
            elif is_banner(line) or parse_status(line) or time.monotonic() > start_time + timeout_s:
                return is_banner(line)
            if time.monotonic() > max(start_time, self._last_poll_time) + BOOT_TIMEOUT_S:
                self._request_status()  # FluidNC's banner is configurable, and may not be recognised.

    def _perform_handshake(self) -> None:
        """Identify the firmware and read its settings.

        Replies are matched by content, not by `ok`, so those that a fault or a reset left behind are skipped.
        """
        version_line = self._request_version()
        self._transport.send_bytes(b"$$\n")
        lines, has_settings = [], False
        for line in self._receive_lines(2 * RESPONSE_TIMEOUT_S):
            lines.append(line)
            has_settings |= line.startswith("$")
            if has_settings and line == "ok":
                break
        else:
            raise self._create_timeout_error()
        self.version = "".join(re.findall(r"^\[VER:(?:.*FluidNC )?([\w.-]*)", version_line))
        self.build_options = "".join(re.findall(r"^\[OPT:([^,\]]*)", "\n".join(lines), re.M)[:1])
        # `$I+` and `$+` also work on a grblHAL build that imitates GRBL.
        if "FluidNC" in version_line:
            self.firmware = protocol.FLUIDNC
        elif "[FIRMWARE:grblHAL]" in self._send_optional_command("$I+"):
            self.firmware = protocol.GRBLHAL
            lines += self._send_optional_command("$+")
        settings = parse_numeric_settings(lines)
        self.motion_settings = {name: value for name, value in settings.items() if name in protocol.MOTION_SETTINGS}

    def _request_version(self) -> str:
        """The request is repeated, because a reset that is still in progress discards it."""
        for _ in range(HANDSHAKE_ATTEMPT_COUNT):
            self._transport.send_bytes(b"$I\n")
            for line in self._receive_lines(RESPONSE_TIMEOUT_S):
                if line.startswith("[VER:"):
                    return line
        raise self._create_timeout_error()

    def _send_optional_command(self, command: str) -> list[str]:
        try:
            return self.send_command(command)
        except CommandRejectedError:
            return []

    def _send_line(self, command: str, deadline: float, poll: Callable[[str | None], None] | None = None) -> list[str]:
        self._raise_if_interrupted()
        self._transport.send_bytes(f"{command}\n".encode())  # GRBL would acknowledge a CR as a second, empty line.
        lines: list[str] = []
        while True:
            is_expired = time.monotonic() > deadline
            line = self._receive_line(time.monotonic() + POLL_INTERVAL_S / 4, raises_on_fault=True)
            self._raise_if_interrupted()
            if line == "ok":
                return lines
            if line and (error := re.fullmatch(r"error:(\d+)", line)):
                cause = self.firmware.describe_error(int(error[1]))
                raise CommandRejectedError(f"stage: the controller refused {command!r} with {cause}.")
            if line and not parse_status(line):
                lines.append(line)
            if is_expired and (line is None or time.monotonic() > deadline + RESPONSE_TIMEOUT_S):
                advice = "stage.home_timeout_s" if self._is_homing else "the cable, and for a feed hold"
                raise DeviceError(f"stage: {command!r} was not acknowledged in time. Check {advice}, then resume.")
            if poll:
                poll(line)

    def _poll_status(self, raises_on_fault: bool, deadline: float = math.inf) -> Status | None:
        """Return a report that arrived after this call began, or None on a timeout."""
        time.sleep(max(0.0, self._last_poll_time + POLL_INTERVAL_S - time.monotonic()))
        for pending_line in self._transport.receive_pending_lines():
            self._process_line(pending_line, raises_on_fault)
        deadline = min(deadline, time.monotonic() + RESPONSE_TIMEOUT_S)
        while time.monotonic() < deadline:
            self._request_status()
            for line in self._receive_lines(POLL_INTERVAL_S, raises_on_fault):
                if status := parse_status(line):
                    return status
        return None

    def _request_status(self) -> None:
        self._last_poll_time = time.monotonic()
        self._transport.send_bytes(protocol.STATUS_QUERY)

    def _receive_lines(self, timeout_s: float, raises_on_fault: bool = False) -> Iterator[str]:
        deadline = time.monotonic() + timeout_s
        while (line := self._receive_line(deadline, raises_on_fault)) is not None:
            yield line
            if time.monotonic() > deadline + RESPONSE_TIMEOUT_S:  # The input may never pause.
                return

    def _receive_line(self, deadline: float, raises_on_fault: bool) -> str | None:
        if (line := self._transport.receive_line(deadline)) is not None:
            self._process_line(line, raises_on_fault)
        return line

    def _process_line(self, line: str, raises_on_fault: bool) -> None:
        if status := parse_status(line):
            self._work_offset = status.work_offset or self._work_offset
        elif raises_on_fault and (alarm := re.search(r"ALARM:(\d+)", line)):
            self._has_alarm = True
            self._raise_if_interrupted()
            raise self.create_alarm_error(int(alarm[1]))
        elif raises_on_fault and is_banner(line):
            raise DeviceError("stage: the controller rebooted and lost its position. Check its power, then resume.")

    def _raise_if_interrupted(self) -> None:
        if self._is_interrupted:
            raise DeviceError("stage: it was halted, so its position is unknown. Run `labrig resume`, which homes it.")

    def create_alarm_error(self, code: int) -> DeviceError:
        return DeviceError(f"stage: {self.firmware.describe_alarm(code)}. Then `labrig resume` homes the stage again.")

    def _create_timeout_error(self) -> DeviceError:
        return DeviceError(
            f"stage: no GRBL controller answers on {self._transport.port_name}. Check the cable, the power, "
            "stage.port and stage.baud."
        )
