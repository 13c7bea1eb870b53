"""Publishes a run's progress and its latest images in the session directory."""

import base64
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from labrig.core.images import Image, crop_and_resize, encode_image
from labrig.core.progress import Progress, Step
from labrig.core.time_estimate import TimeEstimator
from labrig.sessions.acquisition.stream import FrameStream
from labrig.sessions.live.status import GRID_FILE, STATUS_FILE, LiveStatus, write_live_file
from labrig.sessions.storage.store import SessionStore
lazy from labrig.sessions.live.grid import create_grid

POLL_INTERVAL_S = 0.25
HEARTBEAT_INTERVAL_S = 1.0
MAX_PREVIEW_LENGTH, PREVIEW_QUALITY = 480, 85


@contextmanager
def publish_live_status(store: SessionStore, progress: Progress, stream: FrameStream | None) -> Iterator[Progress]:
    """Yield a Progress that forwards to `progress`. A thread writes the files, so capture never waits for them."""
    publisher, is_finished = _LivePublisher(store, progress, stream), threading.Event()
    thread = threading.Thread(target=publisher.publish_until, args=(is_finished,), daemon=True)
    progress.enter_session(store.root)
    thread.start()
    try:
        yield publisher
    finally:
        is_finished.set()
        thread.join()
        with suppress(OSError):
            (store.root / STATUS_FILE).unlink(missing_ok=True)
            if store.index.status == "complete":
                (store.root / GRID_FILE).unlink(missing_ok=True)


class _LivePublisher(Progress):
    def __init__(self, store: SessionStore, progress: Progress, stream: FrameStream | None) -> None:
        self._store, self._progress, self._stream = store, progress, stream
        self._estimator = TimeEstimator()

    def enter_session(self, directory: Path) -> None:
        self._progress.enter_session(directory)

    def start(self, steps: Sequence[Step]) -> None:
        estimator = TimeEstimator()
        estimator.start(steps)
        self._estimator = estimator
        self._progress.start(steps)

    def update(self, step_key: str, fraction: float) -> None:
        self._estimator.update(step_key, fraction)
        self._progress.update(step_key, fraction)

    def finish_phase(self, phase: str) -> None:
        self._estimator.finish_phase(phase)
        self._progress.finish_phase(phase)

    def show_message(self, text: str) -> None:
        self._progress.show_message(text)

    def show_records(self, records: Sequence[Any]) -> None:
        write_live_file(self._store, GRID_FILE, create_grid(records))

    def publish_until(self, is_finished: threading.Event) -> None:
        status, published_image = LiveStatus(heartbeat=0), None
        while True:
            pattern, image = (self._stream.latest_pattern, self._stream.latest_image) if self._stream else (None, None)
            has_new_image = image is not published_image
            if has_new_image and pattern is not None and image is not None:
                status.pattern_jpeg, status.frame_jpeg = _encode_preview(pattern), _encode_preview(image)
            if has_new_image or time.time() > status.heartbeat + HEARTBEAT_INTERVAL_S:
                self._write_status(status)
            published_image = image
            if is_finished.wait(POLL_INTERVAL_S):
                return

    def _write_status(self, status: LiveStatus) -> None:
        if step := self._estimator.get_current_step():
            status.phase, status.step = step.phase, step.label
            status.fraction = self._estimator.get_total_fraction()
        status.heartbeat, status.seconds_left = time.time(), self._estimator.estimate_seconds_left()
        write_live_file(self._store, STATUS_FILE, status)


def _encode_preview(image: Image) -> str:
    scale = min(1.0, MAX_PREVIEW_LENGTH / max(image.shape))
    preview = crop_and_resize(image, max(1, round(image.shape[1] * scale)), max(1, round(image.shape[0] * scale)))
    return base64.b64encode(encode_image(preview, ".jpg", PREVIEW_QUALITY)).decode()
