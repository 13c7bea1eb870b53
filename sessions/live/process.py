"""Runs the live page's server in a child process, so that it does not share the interpreter lock with capture."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from labrig.core.errors import InputError
lazy from labrig.sessions.live.server import WatchServer
lazy from labrig.sessions.live.view import SessionView

LINGER_S = 1.5  # After the run ends, an open page has this long to fetch its final state.
NICENESS = 10


class WatchProcess:
    def __init__(self, directory: Path) -> None:
        command = [sys.executable, "-P", "-m", __name__]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert self._process.stdout
        self.show_session(directory)
        self.url = self._process.stdout.readline().strip()
        if not self.url:
            self.close()
            raise InputError("--watch: the live page's server did not start. Continue without it.")

    def show_session(self, directory: Path) -> None:
        with suppress(OSError):  # The run does not depend on the server.
            print(json.dumps(str(directory)), file=self._process.stdin, flush=True)

    def close(self) -> None:
        self._process.communicate()


def serve_sessions() -> None:
    """Serve the last directory that was read from stdin, until stdin is closed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    server = WatchServer(json.loads(sys.stdin.readline()))
    print(server.url, flush=True)
    if sys.platform != "win32":
        os.nice(NICENESS)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    for line in sys.stdin:
        server.view = SessionView(json.loads(line))
    time.sleep(LINGER_S)


if __name__ == "__main__":
    serve_sessions()
