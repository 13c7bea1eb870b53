"""A two-axis Zaber controller."""

import re

from labrig.drivers.emulators.base import Emulator, Motor

TRAVEL, HOMING_SPEED = 180_000, 400_000
SPEED_UNITS_PER_MICROSTEP_PER_S = 1.6384
FLAG_PRIORITY = ("FD", "FS", "FE", "WR", "WH", "WL", "WM", "NC")  # A reply carries only the first that is set.
FLAGS_CLEARED_BY_REQUEST, FLAGS_CLEARED_BY_MOTION = {"FS", "FE", "WL"}, {"WM", "NC"}
_COMMAND = re.compile(
    r"/(?P<body>[01] (?P<axis>\d)(?P<message_id> \d\d)? ?(?P<command>[^:]*))(:(?P<checksum>[0-9A-F]{2}))?"
)


class ZaberEmulator(Emulator):
    """Device 1. Each axis spans 0 to 180,000 microsteps and starts in the middle, with no reference."""

    def __init__(self, pty: bool = False) -> None:
        super().__init__([Motor(TRAVEL / 2), Motor(TRAVEL / 2)], pty)
        self.homing_speed: float = HOMING_SPEED
        self.dropped_reply_count = 0  # The next commands are executed, but this many replies are lost.
        self._line_buffer = b""
        self.reboot()

    def reboot(self) -> None:
        with self.lock:
            for motor in self.motors:
                motor.position = motor.target = 0
            self._flags: list[set[str]] = [{"WR"} for _ in self.motors]
            self._active_commands = [""] * len(self.motors)
            self._max_speeds = [float(HOMING_SPEED)] * len(self.motors)

    def set_warning(self, flag: str, axis_index: int = 0) -> None:
        with self.lock:
            self.motors[axis_index].halt()
            self._flags[axis_index].add(flag)

    def _handle_connection(self) -> None:
        self._line_buffer = b""

    def _handle_input(self, data: bytes) -> None:
        *lines, self._line_buffer = (self._line_buffer + data).split(b"\n")
        for line in lines:
            match = _COMMAND.fullmatch(line.decode("latin-1").strip())
            if not match or (match["checksum"] and (sum(match["body"].encode()) + int(match["checksum"], 16)) % 256):
                continue
            reply = self._create_reply(max(0, int(match["axis"]) - 1), match["command"])
            if self.dropped_reply_count:
                self.dropped_reply_count -= 1
            else:
                self.send_lines(f"@01 {match['axis']}{match['message_id'] or ''} {reply}")

    def _create_reply(self, index: int, command: str) -> str:
        if index >= len(self.motors):
            return "RJ IDLE -- BADAXIS"
        data = self._execute_command(index, command)
        status = "BUSY" if self.motors[index].is_moving else "IDLE"
        return f"{'RJ' if data.startswith('BAD') else 'OK'} {status} {self._get_top_flag(index)} {data}"

    def _get_top_flag(self, index: int) -> str:
        return next((flag for flag in FLAG_PRIORITY if flag in self._flags[index]), "--")

    def _execute_command(self, index: int, command: str) -> str:
        motor, flags = self.motors[index], self._flags[index]
        settings = {"pos": round(motor.position), "limit.min": 0, "limit.max": TRAVEL, "comm.packet.size.max": 80}
        match command.split():
            case []:
                pass
            case ["get", name] if name in settings:
                return str(settings[name])
            case ["set", "maxspeed", number] if number.isdecimal():
                self._max_speeds[index] = int(number) / SPEED_UNITS_PER_MICROSTEP_PER_S
            case ["set", "pos", number] if number.isdecimal():
                motor.position = motor.target = int(number)
                flags.discard("WR")
                flags.add("WH")
            case ["warnings"] | ["warnings", "clear"]:
                flag_list = " ".join([f"{len(flags):02d}", *sorted(flags)])
                if command.endswith("clear"):
                    flags -= FLAGS_CLEARED_BY_REQUEST
                return flag_list
            case ["home"]:
                self._start_motion(index, "home", motor.position - motor.shaft, self.homing_speed)
            case ["move", "abs", number]:
                if "WR" in flags or not number.isdecimal() or int(number) > TRAVEL:
                    return "BADDATA"
                self._start_motion(index, "move", int(number), self._max_speeds[index])
            case ["stop"]:
                motor.halt()
                self._active_commands[index] = "stop"
            case _:
                return "BADCOMMAND"
        return "0"

    def _start_motion(self, index: int, command: str, target: float, speed: float) -> None:
        self.motors[index].target, self.motors[index].speed, self._active_commands[index] = target, speed, command
        self._flags[index] -= FLAGS_CLEARED_BY_MOTION

    def _update_state(self) -> None:
        for index, motor in enumerate(self.motors):
            if self._active_commands[index] and not motor.is_moving:
                if self._active_commands[index] == "home":
                    motor.position = motor.target = 0
                    self._flags[index] -= {"WR", "WH"}
                self._active_commands[index] = ""
                self.send_lines(f"!01 {index + 1} IDLE {self._get_top_flag(index)}")
