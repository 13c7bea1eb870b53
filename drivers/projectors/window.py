"""A projector as a fullscreen pyglet window.

The window runs in a child process. There it has the main thread, which macOS and Windows require, and it handles
desktop events while labrig computes. It goes black and closes when its stdin closes, so also if this process is killed.
"""

import json
import os
import queue
import struct
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from labrig.core.errors import DeviceError
from labrig.core.images import Image, fit_to_screen
from labrig.core.settings import Settings

IMAGE_HEADER = struct.Struct("<II")  # Height and width.
STARTUP_TIMEOUT_S, FLIP_TIMEOUT_S = 30.0, 5.0
CLOSED_REPLY = {"error": "its window has closed. Check the display's cable, then run `labrig resume`."}

type Reply = dict[str, Any]


class ProjectorSettings(Settings):
    screen: str = ""  # A name, WIDTHxHEIGHT or WIDTHxHEIGHT+X+Y. Optional if there is only one screen.
    display: str = ""  # The X display. The default is $DISPLAY.


class Window:
    def __init__(self, display: str = "", **request: object) -> None:
        self._process = subprocess.Popen(
            # -P: a module in the user's working directory must not shadow one of ours.
            [sys.executable, "-P", "-m", "labrig.drivers.projectors.window_process", json.dumps(request)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **({"DISPLAY": display} if display else {})},
            start_new_session=True,  # The terminal's signals go to this process only, which then blanks the window.
        )
        self._requests: queue.SimpleQueue[tuple[bytes, Future[Reply]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve_requests, daemon=True).start()
        try:
            self.settings = self._send_request(b"", STARTUP_TIMEOUT_S)  # The first reply is unsolicited.
        except BaseException:
            self.close()
            raise

    def show(self, image: Image) -> None:
        screen_image = fit_to_screen(image, *self.settings["size"])
        self._send_request(IMAGE_HEADER.pack(*screen_image.shape[:2]) + screen_image.data, FLIP_TIMEOUT_S)

    def close(self) -> None:
        self._requests.put(None)
        try:
            self._process.wait(FLIP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _send_request(self, message: bytes, timeout_s: float) -> Reply:
        pending_reply: Future[Reply] = Future()
        self._requests.put((message, pending_reply))
        try:
            reply = pending_reply.result(timeout_s)
        except TimeoutError:
            reply = {"error": f"its window did not respond in {timeout_s:g} s. Check the display, then resume."}
        if "error" in reply:
            raise DeviceError(f"projector: {reply['error']}")
        return reply

    def _serve_requests(self) -> None:
        """Pipe I/O has its own thread, so that a signal cannot truncate a message and a full pipe can time out."""
        assert self._process.stdin and self._process.stdout
        with suppress(OSError), self._process.stdout as stdout, self._process.stdin as stdin:
            while request := self._requests.get():
                message, pending_reply = request
                with suppress(OSError):  # The missing reply reports the failure.
                    stdin.write(message)
                    stdin.flush()
                line = stdout.readline()
                pending_reply.set_result(json.loads(line) if line else CLOSED_REPLY)


class PygletProjector(Window):
    Settings = ProjectorSettings
    public_keys = ("screen", "display", "name", "geometry")

    def __init__(self, options: ProjectorSettings) -> None:
        super().__init__(options.display, screen=options.screen)


def list_screens() -> list[dict[str, str]]:
    window = Window(list_screens=True)
    window.close()
    return window.settings["screens"]
