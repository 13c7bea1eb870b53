"""Shows patterns and reads frames, with timestamps and a timeout on every read."""

import itertools
import queue
import threading
from concurrent.futures import Future
from dataclasses import dataclass

import cv2
import numpy as np

from labrig.core.errors import DeviceError
from labrig.core.images import Image
from labrig.drivers.base import TimesOutReads, has_capability
from labrig.drivers.rig.opening import wrap_device_errors
from labrig.drivers.rig.rig import Rig

READ_TIMEOUT_S = 5.0
MIN_DISCARDED_FRAME_COUNT = 8  # More than a camera driver queues.
ROTATIONS = {90: cv2.ROTATE_90_CLOCKWISE, 180: cv2.ROTATE_180, 270: cv2.ROTATE_90_COUNTERCLOCKWISE}


@dataclass(frozen=True)
class TimestampedFrame:
    image: Image
    full_image: Image | None
    flip_time: float  # When its pattern was shown, on the rig's clock.
    arrival_time: float


def orient_image(image: Image, is_mirrored: bool, rotation_deg: int) -> Image:
    """Flip left to right, and then rotate clockwise."""
    flipped = cv2.flip(image, 1) if is_mirrored else image
    return cv2.rotate(flipped, ROTATIONS[rotation_deg]) if rotation_deg else flipped


class FrameStream:
    def __init__(self, rig: Rig, keeps_full_images: bool = False) -> None:
        self.rig = rig
        self.flip_time = rig.clock.now()
        self.latest_pattern: Image | None = None  # The live page's thread reads these two.
        self.latest_image: Image | None = None
        self._keeps_full_images = keeps_full_images
        self._read_requests: queue.SimpleQueue[Future | None] | None = None

    def show_pattern(self, pattern: Image) -> None:
        config = self.rig.config
        with wrap_device_errors("projector"):
            self.rig.projector.show(orient_image(pattern, config.projector_mirrored, config.projector_rotation_deg))
        self.flip_time, self.latest_pattern = self.rig.clock.now(), pattern

    def read_frame(self) -> TimestampedFrame:
        camera, config = self.rig.camera, self.rig.config
        with wrap_device_errors("camera"):
            times_out = has_capability(camera, TimesOutReads) and camera.has_deadline
            image = camera.read() if times_out else self._read_with_timeout()
        arrival_time = self.rig.clock.now()
        if not (isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] == (3,) and image.size):
            raise DeviceError("camera: read() must return uint8 RGB, height x width x 3. Correct the driver.")
        image = orient_image(image, config.camera_mirrored, config.camera_rotation_deg)
        if config.camera_channels == "bgr":
            image = cv2.cvtColor(image, cv2.COLOR_BGR2RGB)
        full_image = image.copy() if self._keeps_full_images else None
        self.latest_image = self.rig.convert_frame(image)
        return TimestampedFrame(self.latest_image, full_image, self.flip_time, arrival_time)

    def capture_after_delay(self, pattern: Image, delay_s: float, frame_count: int = 1) -> list[TimestampedFrame]:
        self.show_pattern(pattern)
        for index in itertools.count():
            if self.read_frame().arrival_time - self.flip_time >= delay_s and index >= MIN_DISCARDED_FRAME_COUNT:
                break
        return [self.read_frame() for _ in range(frame_count)]

    def close(self) -> None:
        if self._read_requests:
            self._read_requests.put(None)
        self._read_requests = None

    def _read_with_timeout(self) -> Image:
        """Read on a daemon thread, because a pool's thread would block the program's exit while a read hangs."""
        if self._read_requests is None:
            self._read_requests = queue.SimpleQueue()
            threading.Thread(target=self._serve_reads, args=(self._read_requests,), daemon=True).start()
        request: Future[Image] = Future()
        self._read_requests.put(request)
        try:
            return request.result(READ_TIMEOUT_S)
        except TimeoutError:
            raise DeviceError(
                f"camera: its frames have stopped for {READ_TIMEOUT_S:g} s. Check its cable, then run `labrig resume`."
            ) from None

    def _serve_reads(self, requests: queue.SimpleQueue[Future | None]) -> None:
        while request := requests.get():
            try:
                request.set_result(self.rig.camera.read())
            except BaseException as error:
                request.set_exception(error)
