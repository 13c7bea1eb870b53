"""Lines of text over a serial port or a socket."""

import time
from collections import deque

import serial

from labrig.core.errors import DeviceError

MAX_LINE_BYTES = READ_SIZE_BYTES = 4096
READ_TIMEOUT_S, WRITE_TIMEOUT_S = 0.002, 2.0


def create_open_error(port: str, cause: object) -> DeviceError:
    return DeviceError(
        f"stage.port: cannot open {port} ({cause}). Check the cable, close any other program that uses the port, "
        "and see `labrig devices`."
    )


def create_link_error(port: str, cause: object) -> DeviceError:
    return DeviceError(f"stage: the link to {port} is lost ({cause}). Check the cable and the power.")


class SerialTransport:
    def __init__(self, port: str, baud: int) -> None:
        self.port_name = port
        self._lines: deque[str] = deque()
        self._partial_line = b""
        try:
            self._port = serial.serial_for_url(
                port, baud, timeout=READ_TIMEOUT_S, write_timeout=WRITE_TIMEOUT_S, exclusive=True
            )
        except (OSError, ValueError) as error:
            raise create_open_error(port, error) from error

    def send_bytes(self, data: bytes) -> None:
        try:
            self._port.write(data)
        except OSError as error:
            raise create_link_error(self.port_name, error) from error

    def receive_line(self, deadline: float) -> str | None:
        """Return the next line, or None if none is complete by `deadline`, on the monotonic clock."""
        is_expired = False
        while not (self._lines or is_expired):
            is_expired = time.monotonic() >= deadline  # One more read follows, in case this process was suspended.
            self._read_chunk()
        return self._lines.popleft() if self._lines else None

    def receive_pending_lines(self) -> list[str]:
        """Return every line that has already arrived."""
        while self._read_chunk():
            pass
        lines, self._lines = list(self._lines), deque()
        return lines

    def close(self) -> None:
        self._port.close()

    def _read_chunk(self) -> bool:
        """Return whether more input is waiting."""
        try:
            data = self._port.read(READ_SIZE_BYTES)
            has_more_input = bool(data and self._port.in_waiting)
        except OSError as error:
            raise create_link_error(self.port_name, error) from error
        *lines, self._partial_line = (self._partial_line[-MAX_LINE_BYTES:] + data).split(b"\n")
        self._lines.extend(line.decode("ascii", "replace").strip() for line in lines)
        return has_more_input
