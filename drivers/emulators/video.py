"""A network camera on loopback: Motion JPEG over HTTP."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Self

from labrig.core.images import Image, encode_image

JPEG_QUALITY = 95
FROZEN_FRAME_PERIOD_S = 1 / 30
SHUTDOWN_POLL_INTERVAL_S = 0.05


class VideoServer:
    def __init__(self, read_frame: Callable[[], Image]) -> None:
        """`read_frame` blocks, and so sets the frame rate."""
        self.is_frozen = False  # If true, it repeats its last frame, as some disconnected cameras do.
        self.is_unplugged = False
        server, frame_lock = self, threading.Lock()

        class Handler(BaseHTTPRequestHandler):
            disable_nagle_algorithm = True

            def do_GET(self) -> None:
                self.send_response(200)
                self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
                self.end_headers()
                jpeg = b""
                with suppress(OSError):
                    while not server.is_unplugged:
                        if server.is_frozen and jpeg:
                            time.sleep(FROZEN_FRAME_PERIOD_S)
                        else:
                            with frame_lock:
                                frame = read_frame()
                            jpeg = encode_image(frame, ".jpg", JPEG_QUALITY)
                        header = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(jpeg)
                        self.wfile.write(header + jpeg + b"\r\n")

            def log_message(self, *_: object) -> None:
                """Suppress the access log."""

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/camera.mjpg"

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(SHUTDOWN_POLL_INTERVAL_S,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.is_unplugged = True
        self._server.shutdown()
        self._server.server_close()
