"""The base of the stage emulators: a pty or loopback socket, motors with finite speed, and fault injection."""

import os
import select
import socket
import threading
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Self
lazy import tty  # Windows does not have it.

TICK_S, READ_SIZE_BYTES = 0.002, 4096


class Motor:
    """`position` is the controller's step count, and `shaft` the true position. They differ after a stall.

    `load` follows `shaft` within `backlash`.
    """

    def __init__(self, shaft: float, backlash: float = 0.0) -> None:
        self.position = self.target = 0.0
        self.shaft = self.load = shaft
        self.backlash, self.speed, self.is_stalled = backlash, 1.0, False

    @property
    def is_moving(self) -> bool:
        return self.position != self.target

    def advance(self, elapsed_s: float) -> None:
        distance, max_step = self.target - self.position, self.speed * elapsed_s
        step = max(-max_step, min(max_step, distance))
        self.position = self.target if abs(distance) <= max_step else self.position + step
        if not self.is_stalled:
            self.shaft += step
            self.load = min(max(self.load, self.shaft), self.shaft + self.backlash)

    def halt(self) -> None:
        self.target = self.position


class Emulator(ABC):
    """Use as a context manager, and give `port` to the driver. `received` records every byte of input."""

    def __init__(self, motors: list[Motor], pty: bool = False) -> None:
        self.motors, self.received = motors, bytearray()
        self.is_silent = False  # Simulates a cut cable while the port stays open.
        self.lock = threading.RLock()
        self._is_running = True
        self._listener: socket.socket | None = None
        self._client: socket.socket | None = None
        self._pty: tuple[int, int] | None = None
        if pty:
            self._pty = os.openpty()
            tty.setraw(self._pty[1])
            os.set_blocking(self._pty[0], False)  # Like a UART, it drops the output that nobody reads.
            self.port = os.ttyname(self._pty[1])
        else:
            self._listener = socket.create_server(("127.0.0.1", 0))
            self.port = f"socket://127.0.0.1:{self._listener.getsockname()[1]}"
        self._thread = threading.Thread(target=self._run_loop, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_running = False
        self._thread.join()
        self.unplug()
        if self._listener:
            self._listener.close()

    def unplug(self) -> None:
        with self.lock:
            if self._client:
                self._client.close()
            for descriptor in self._pty or ():
                os.close(descriptor)
            self._client = self._pty = None

    def send(self, data: bytes) -> None:
        with self.lock, suppress(OSError):
            if self._client and not self.is_silent:
                self._client.sendall(data)
            elif self._pty and not self.is_silent:
                os.write(self._pty[0], data)

    def send_lines(self, *lines: str) -> None:
        self.send("".join(f"{line}\r\n" for line in lines).encode())

    def _run_loop(self) -> None:
        last_time = time.monotonic()
        while self._is_running:
            time.sleep(TICK_S)
            with self.lock:
                now = time.monotonic()
                for motor in self.motors:
                    motor.advance(now - last_time)
                last_time = now
                if (data := self._read_input()) and not self.is_silent:
                    self.received += data
                    self._handle_input(data)
                self._update_state()

    def _read_input(self) -> bytes:
        if self._pty:
            return os.read(self._pty[0], READ_SIZE_BYTES) if select.select([self._pty[0]], [], [], 0)[0] else b""
        endpoint = self._client or self._listener
        if not endpoint or not select.select([endpoint], [], [], 0)[0]:
            return b""
        if self._client is None:
            self._client = endpoint.accept()[0]
            self._client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._handle_connection()
            return b""
        with suppress(OSError):
            if data := endpoint.recv(READ_SIZE_BYTES):
                return data
        self.unplug()
        return b""

    @abstractmethod
    def reboot(self) -> None: ...

    @abstractmethod
    def _handle_connection(self) -> None: ...

    @abstractmethod
    def _handle_input(self, data: bytes) -> None: ...

    @abstractmethod
    def _update_state(self) -> None: ...
