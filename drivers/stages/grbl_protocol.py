"""The messages of GRBL 1.1, grblHAL and FluidNC, and the codes in which they differ."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

AXIS_LETTERS = "XYZABC"
FIRST_ROTARY_INDEX = AXIS_LETTERS.index("A")
STATUS_QUERY, FEED_HOLD, SOFT_RESET = b"?", b"!", b"\x18"
MOVING_STATES = ("Run", "Jog", "Home", "Hold:1", "Door:2", "Door:3")

IDLE_DELAY, REPORT_INCHES, HOMING_DIRECTIONS, HOMING_PULL_OFF, ROTARY_AXES = "$1", "$13", "$23", "$27", "$376"
HOMING_CYCLES = tuple(f"${number}" for number in range(44, 50))
STEPS_PER_UNIT, MAX_RATE, ACCELERATION, MAX_TRAVEL = 100, 110, 120, 130  # An axis adds its index to these.
# `$$` also prints grblHAL's network passwords, so every other setting is discarded as it is read.
MOTION_SETTINGS = (
    *(f"${number}" for number in (*range(7), *range(10, 14), *range(20, 28), *range(100, 140), 376, 481, 701)),
    *HOMING_CYCLES,
)

_NUMBERS = r"-?\d+(?:\.\d+)?(?:,-?\d+(?:\.\d+)?)*"
_STATUS = re.compile(rf"<([A-Za-z]+(?::\d+)?)\|([MW])Pos:({_NUMBERS})(\|[ -;=?-~]*)?>")
_BANNER = re.compile(r"Grbl(HAL)? \d")
_SETTING = re.compile(r"(\$[\w/]+)=(-?\d+(?:\.\d+)?)")


@dataclass(frozen=True)
class Status:
    state: str
    position: list[float]
    is_in_work_coordinates: bool
    work_offset: list[float] | None


@dataclass(frozen=True)
class Firmware:
    name: str
    alarms: Mapping[int, str]
    errors: Mapping[int, str]
    idle_delay_setting: str = IDLE_DELAY

    def describe_alarm(self, code: int) -> str:
        return f"ALARM:{code}: {self.alarms.get(code, f'see the alarm codes of {self.name}')}"

    def describe_error(self, code: int) -> str:
        return f"error:{code}: {self.errors.get(code, f'see the error codes of {self.name}')}"


_COMMON_ALARMS = {
    1: "a limit switch was hit",
    2: "the move exceeds the soft limits. Check zero, scale and limits",
    3: "the controller was reset while moving",
    6: "homing was interrupted by a reset",
    7: "homing was interrupted by the safety door",
    8: "homing could not clear the switch. Check its wiring and the pull-off distance",
}
_COMMON_ERRORS = {
    5: "homing is disabled. Enable it ($22), or set home = false in the rig",
    8: "the controller is not idle",
    9: "the controller is locked by an alarm",
    13: "the safety door is open",
    15: "the move exceeds the travel",
}
GRBL = Firmware(
    "GRBL",
    _COMMON_ALARMS
    | {
        9: "homing did not find the switch. Stock GRBL homes Z, then X and Y, and needs a switch on all three. For "
        "one axis, define HOMING_CYCLE_0 as (1<<X_AXIS) in config.h, remove HOMING_CYCLE_1 and flash it again, or "
        "set home = false in the rig"
    },
    _COMMON_ERRORS,
)
GRBLHAL = Firmware(
    "grblHAL",
    _COMMON_ALARMS
    | {
        9: "homing did not find the switch. $44 to $49 must list only the axes that have one: for X alone, set "
        "$44=1 and $45=0",
        10: "the emergency stop is pressed",
        11: "homing is required",
        12: "a limit switch is engaged",
        14: "the spindle did not reach its speed",
        15: "homing did not find the second switch of a ganged axis",
        16: "the self-test failed",
        17: "a motor driver reports a fault",
        18: "the homing configuration is invalid",
    },
    _COMMON_ERRORS
    | {
        45: "a limit switch is engaged",
        46: "homing is required ($22). Set home = true in the rig",
        49: "the self-test failed",
        50: "the emergency stop is pressed",
        51: "a motor driver reports a fault",
        79: "a limit switch, the emergency stop or a motor fault has locked the controller",
    },
)
FLUIDNC = Firmware(
    "FluidNC",
    _COMMON_ALARMS
    | {
        9: "homing did not find the switch. In config.yaml, give a homing cycle only to the axes that have one",
        10: "spindle control failed",
        11: "a control or limit pin was active at start-up",
        12: "a switch was active before homing, and its end of the axis is ambiguous",
        13: "a hard stop occurred",
        14: "homing is required",
        15: "the controller has just started",
    },
    _COMMON_ERRORS
    | {
        5: "no axis has a homing cycle. Add one to config.yaml, or set home = false in the rig",
        18: "no axis has a homing cycle. Add one to config.yaml, or set home = false in the rig",
        40: "a control pin is active",
        152: "config.yaml is invalid",
    },
    idle_delay_setting="$/stepping/idle_ms",
)


def parse_status(line: str) -> Status | None:
    if not (match := _STATUS.fullmatch(line)):
        return None
    offset = re.search(rf"\|WCO:({_NUMBERS})", match[4] or "")
    return Status(match[1], _parse_floats(match[3]), match[2] == "W", _parse_floats(offset[1]) if offset else None)


def parse_numeric_settings(lines: list[str]) -> dict[str, str]:
    return {match[1]: match[2] for line in lines if (match := _SETTING.fullmatch(line))}


def is_banner(line: str) -> bool:
    return bool(_BANNER.search(line))


def _parse_floats(text: str) -> list[float]:
    return [float(number) for number in text.split(",")]
