"""The read-only web server of the live page. It listens on loopback only."""

import logging
import socket
from contextlib import suppress
from pathlib import Path

from flask import Flask, Response, abort, send_file
from werkzeug.serving import make_server

from labrig.core.errors import InputError
from labrig.sessions.live.view import SessionView

LOOPBACK_ADDRESS = "127.0.0.1"
DEFAULT_PORT = 8650
IMAGE_CACHE_S = 3600  # A session's images are named by their content.
SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class WatchServer:
    """With `port` None, it takes DEFAULT_PORT if that is free, and otherwise any port."""

    def __init__(self, directory: Path | str, port: int | None = None) -> None:
        self.view = SessionView(directory)
        with _open_socket(port) as listener:
            self.url = f"http://{LOOPBACK_ADDRESS}:{listener.getsockname()[1]}/"
            self._server = make_server(LOOPBACK_ADDRESS, 0, self._create_app(), threaded=True, fd=listener.fileno())

    def serve_forever(self) -> None:
        logging.getLogger("werkzeug").setLevel(logging.WARNING)  # The page polls several times a second.
        self._server.serve_forever()

    def shutdown(self) -> None:
        self._server.shutdown()

    def _create_app(self) -> Flask:
        app = Flask(__name__, static_folder="static")
        app.config["TRUSTED_HOSTS"] = [LOOPBACK_ADDRESS, "localhost"]  # Refusing others prevents DNS rebinding.
        app.add_url_rule("/", "page", lambda: self.view.render_page())
        app.add_url_rule("/sections", "sections", lambda: self.view.render_sections())
        app.add_url_rule("/images/<path:relative_path>", "image", self._send_image)
        app.after_request(_add_security_headers)
        return app

    def _send_image(self, relative_path: str) -> Response:
        with suppress(ValueError, OSError):  # It is missing, or outside the session.
            if (path := self.view.files.require_file(relative_path)).suffix == ".png":
                return send_file(path, "image/png", max_age=IMAGE_CACHE_S)
        return abort(404)


def _add_security_headers(response: Response) -> Response:
    response.headers.update(SECURITY_HEADERS)
    return response


def _open_socket(port: int | None) -> socket.socket:
    try:
        return socket.create_server((LOOPBACK_ADDRESS, DEFAULT_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return socket.create_server((LOOPBACK_ADDRESS, 0))
        raise InputError(
            f"port: cannot listen on {port} ({error.strerror}). Choose another, or leave it out."
        ) from None
