"""A GRBL controller, with grblHAL's and FluidNC's differences."""

import math
import re
import time
from collections import deque
from collections.abc import Mapping

from labrig.drivers.emulators.base import Emulator, Motor
from labrig.drivers.emulators.grbl_firmware import (
    FIRMWARE_PROFILES,
    FLUIDNC_BOOT_LOG,
    FLUIDNC_SETTING_NUMBERS,
    PULL_OFF,
    STEPS_PER_UNIT,
    TRAVEL,
    create_default_settings,
)

HOMING_SPEED, WORK_OFFSET, MM_PER_INCH = 400.0, 5.0, 25.4
MAX_LINE_LENGTH, WORK_OFFSET_REPORT_INTERVAL = 79, 10
DECELERATION_S = 0.02
CRITICAL_ALARMS = (1, 2)  # Until a reset, GRBL is then silent, and grblHAL refuses all but queries.
QUERY_COMMANDS = ("$I", "$I+", "$$", "$+")
HOMING_REQUIRED_BIT = 4  # In grblHAL's $22.


class GrblEmulator(Emulator):
    """Machine coordinates span -180 to 0, with the switches at 0. Each shaft starts in the middle, at -90.

    `homing_axes` is the cycle that is compiled into GRBL, or set in FluidNC's config.yaml. grblHAL's is $44 to $46.
    Opening a socket reboots the controller, which then takes `boot_s`. With None, it keeps running, as on a pty.
    """

    def __init__(
        self,
        firmware: str = "grbl",
        pty: bool = False,
        settings: Mapping[int, float | str] | None = None,
        homing_axes: str = "XYZ",
        boot_s: float | None = 0.05,
    ) -> None:
        self.firmware, self.profile = firmware, FIRMWARE_PROFILES[firmware]
        self.letters = self.switch_axes = self.profile.letters  # `switch_axes` are those that have a limit switch.
        super().__init__([Motor(-TRAVEL / 2) for _ in self.letters], pty)
        self.settings = {**create_default_settings(firmware), **(settings or {})}
        self.homing_speed, self.are_motors_energised = HOMING_SPEED, False
        self.discards_next_reset = False  # As the firmware does while it raises a critical alarm.
        self._homing_axes, self._boot_s = homing_axes, boot_s
        self._boot_end_time: float | None = None
        self._last_report_time = self._hold_time = 0.0
        self._power_up()

    def reboot(self) -> None:
        with self.lock:
            self._power_up()
            self._send_banner()

    def start_boot(self, duration_s: float) -> None:
        """Ignore all input for `duration_s`, then print the banner."""
        with self.lock:
            self._power_up()
            self._boot_end_time = time.monotonic() + duration_s
            if self.firmware == "fluidnc":
                self.send_lines(*FLUIDNC_BOOT_LOG)

    def raise_alarm(self, code: int) -> None:
        with self.lock:
            self._clear_queue()
            self.state, self._needs_reset = "Alarm", code in CRITICAL_ALARMS
            self.send_lines(f"ALARM:{code}", *(["[MSG:Reset to continue]"] if self._needs_reset else []))

    def _get_setting(self, number: int) -> float:
        return float(self.settings.get(number, 0))

    def _get_homing_letters(self) -> list[str]:
        if self.firmware != "grblhal":
            return list(self._homing_axes)
        masks = [int(self._get_setting(number)) for number in (44, 45, 46)]
        return [letter for index, letter in enumerate(self.letters) if any(mask & (1 << index) for mask in masks)]

    def _power_up(self) -> None:
        for motor in self.motors:
            motor.position = 0.0
        self._clear_queue()
        self.state, self._needs_reset, self._report_count = "Alarm" if self._get_setting(22) else "Idle", False, 0

    def _clear_queue(self) -> None:
        for motor in self.motors:
            motor.halt()
        self._lines: deque[str] = deque()
        self._line_buffer = self._latched_error = ""
        self._is_dwelling = self._is_inverse_time = self.are_motors_energised = False

    def _send_banner(self) -> None:
        self._report_count = 0
        self.send_lines("", self.profile.banner, *(["[MSG:'$H'|'$X' to unlock]"] if self.state == "Alarm" else []))

    def _handle_connection(self) -> None:
        if self._boot_s is not None:
            self.start_boot(self._boot_s)

    def _handle_input(self, data: bytes) -> None:
        if self._boot_end_time:
            return
        for character in (data if self.firmware == "grbl" else data.replace(b"\r\n", b"\n")).decode("latin-1"):
            if character == "\x18":
                self._reset()
            elif self._needs_reset and self.firmware != "grblhal":
                continue
            elif character == "?":
                if not self._get_setting(481) and (self.state != "Home" or self.firmware == "fluidnc"):
                    self._send_status()
            elif character == "!":
                if self.state in ("Run", "Idle"):
                    self.state, self._hold_time = "Hold:1" if self.state == "Run" else "Hold:0", time.monotonic()
            elif character in "\r\n":
                self._lines.append(self._line_buffer)
                self._line_buffer = ""
            else:
                self._line_buffer += character

    def _reset(self) -> None:
        if self.discards_next_reset:
            self.discards_next_reset = False
            return
        if self.state == "Home":
            self.raise_alarm(6)
            self.send_lines("ok")
        elif self.state in ("Run", "Hold:1"):
            self.raise_alarm(3)
        self._clear_queue()
        self.state, self._needs_reset = "Alarm" if self.state == "Alarm" else "Idle", False
        self._send_banner()

    def _send_status(self) -> None:
        is_machine_position = int(self._get_setting(10)) & 1
        offset = 0 if is_machine_position else WORK_OFFSET
        position = self._format_position([motor.position - offset for motor in self.motors])
        fields = [self.state, f"{'M' if is_machine_position else 'W'}Pos:{position}", "FS:0,0"]
        if self._report_count % WORK_OFFSET_REPORT_INTERVAL == 0:
            fields.append(f"WCO:{self._format_position([WORK_OFFSET] * len(self.motors))}")
        self._report_count += 1
        self._last_report_time = time.monotonic()
        self.send_lines(f"<{'|'.join(fields)}>")

    def _format_position(self, values: list[float]) -> str:
        return ",".join(
            f"{value / MM_PER_INCH:.4f}" if self._get_setting(13) and letter in "XYZ" else f"{value:.3f}"
            for letter, value in zip(self.letters, values, strict=True)
        )

    def _update_state(self) -> None:
        now = time.monotonic()
        if self._boot_end_time:
            if now < self._boot_end_time:
                return
            self._boot_end_time = None
            self._send_banner()
        if self.state == "Hold:1" and now > self._hold_time + DECELERATION_S:
            self.state = "Hold:0"
            for motor in self.motors:
                motor.halt()
        if self.state in ("Run", "Home") and not any(motor.is_moving for motor in self.motors):
            self._finish_motion()
        if self._is_dwelling and self.state == "Idle":
            self._is_dwelling = False
            self.send_lines("ok")
        while self._lines and not self._is_dwelling and not self.state.startswith(("Home", "Hold")):
            if response := self._execute_command(self._lines.popleft().upper().replace(" ", "")):
                self.send_lines(response)
        if (report_interval_ms := self._get_setting(481)) and now > self._last_report_time + report_interval_ms / 1000:
            self._send_status()

    def _finish_motion(self) -> None:
        if self.state == "Home":
            for letter in self._get_homing_letters():
                motor = self.motors[self.letters.index(letter)]
                motor.position = motor.target = -PULL_OFF
            self.send_lines("ok")
        self.state, self.are_motors_energised = "Idle", self._get_setting(1) == 255

    def _execute_command(self, line: str) -> str | None:
        if len(line) > MAX_LINE_LENGTH:
            return "error:11"
        if self._needs_reset and line not in QUERY_COMMANDS:
            return "error:79"
        if not line or line[0] == "$":
            self._latched_error = ""
            return self._execute_system_command(line) if line else "ok"
        response = self._latched_error or ("error:9" if self.state == "Alarm" else self._execute_gcode(line))
        if self.firmware == "grblhal" and response and response != "ok":
            self._latched_error = response
        return response

    def _execute_system_command(self, line: str) -> str | None:
        is_grblhal, is_fluidnc = self.firmware == "grblhal", self.firmware == "fluidnc"
        name, _, value = line.partition("=")
        if line == "$H":
            return self._start_homing()
        if line == "$I" or (line == "$I+" and is_grblhal):
            self.send_lines(*self.profile.build_info)
        elif line == "$$" or (line == "$+" and is_grblhal):
            numbers = [number for number in self.settings if not (is_fluidnc and number < 10)]
            self.send_lines(*(f"${number}={self.settings[number]}" for number in numbers))
        elif line == "$X":
            if is_grblhal and int(self._get_setting(22)) & HOMING_REQUIRED_BIT:
                return "error:46"
            self.state = "Idle"
            self.send_lines("[MSG:Caution: Unlocked]")
        elif is_fluidnc and (match := re.fullmatch(r"\$/AXES/([A-Z])/HOMING/CYCLE", line)):
            self.send_lines(f"{line.lower()}={int(match[1] in self._homing_axes)}")
        elif is_fluidnc and name in FLUIDNC_SETTING_NUMBERS:
            if value:
                self.settings[FLUIDNC_SETTING_NUMBERS[name]] = int(value)
            else:
                self.send_lines(f"{name.lower()}={self.settings[FLUIDNC_SETTING_NUMBERS[name]]}")
        elif not is_fluidnc and re.fullmatch(r"\$\d+=\d+", line):
            self.settings[int(name[1:])] = int(value)
        else:
            return "error:3"
        return "ok"

    def _start_homing(self) -> str | None:
        if not self._get_setting(22):
            return "error:5"
        if set(self._get_homing_letters()) - set(self.switch_axes):
            self.raise_alarm(9)
            self.send_lines("ok")
            self._send_banner()
            return None
        self.state = "Home"
        for letter in self._get_homing_letters():
            motor = self.motors[self.letters.index(letter)]
            motor.target, motor.speed = motor.position - PULL_OFF - motor.shaft, self.homing_speed
        return None

    def _execute_gcode(self, line: str) -> str | None:
        if not re.fullmatch(r"([A-Z]-?\d+(\.\d+)?)+", line):
            return "error:1"
        words = [(letter, float(number)) for letter, number in re.findall(r"([A-Z])([-\d.]+)", line)]
        codes, values = {number for letter, number in words if letter == "G"}, dict(words)
        if codes - {1, 4, 21, 53, 90, 93, 94} or set(values) - set(f"GFP{self.letters}"):
            return "error:20"
        if codes & {93, 94}:
            self._is_inverse_time = 93 in codes
        if 4 in codes:
            self._is_dwelling = True
            return None
        if 1 not in codes:
            return "ok"
        if not values.get("F"):
            return "error:22"
        offset = 0 if 53 in codes else WORK_OFFSET
        targets = {letter: values[letter] + offset for letter in self.letters if letter in values}
        return self._start_move(targets, values["F"])

    def _start_move(self, targets: Mapping[str, float], feed_rate: float) -> str | None:
        if self._get_setting(20) and not all(-TRAVEL <= targets.get(letter, 0) <= 0 for letter in "XYZ"):
            self.raise_alarm(2)
            return None
        motors = {letter: self.motors[self.letters.index(letter)] for letter in targets}
        for letter, motor in motors.items():
            motor.target = round(targets[letter] * STEPS_PER_UNIT) / STEPS_PER_UNIT
        distances = {letter: abs(motor.target - motor.position) for letter, motor in motors.items()}
        linear_length = math.hypot(*(distances.get(letter, 0) for letter in "XYZ"))
        # With grblHAL's $701, a feed rate in units a minute covers the linear axes only.
        length = linear_length if self._get_setting(701) and linear_length else math.hypot(*distances.values())
        duration_s = 60 * (1 if self._is_inverse_time else length) / feed_rate
        for letter, motor in motors.items():
            motor.speed = distances[letter] / (duration_s or 1)
        self.state = "Run"
        return "ok"
