"""Cameras through OpenCV: by index, device path or stream URL."""

import queue
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from time import monotonic
from typing import Any

import cv2

from labrig.core.errors import DeviceError, summarize_error
from labrig.core.images import Image
from labrig.drivers.cameras.opencv_controls import Backend, CameraSettings, CaptureControls

OPEN_TIMEOUT_S, CLOSE_TIMEOUT_S = 10.0, 1.0
MAX_CONSECUTIVE_FAILURES = 10
RATE_WINDOW_FRAME_COUNT = 30
RATE_TOLERANCE = 0.15  # Relative.
STOPPED_MESSAGE = "camera: its frames have stopped. Check its cable, then run `labrig resume`."


class OpenCVCamera:
    """A thread reads the stream continuously, so that `read` returns the latest frame and can time out."""

    Settings = CameraSettings
    public_keys = ("device", "backend", "fourcc")
    has_deadline = True

    def __init__(self, options: CameraSettings) -> None:
        self._options = options
        self._backend = options.backend or _select_backend(options.device)
        self._frame_condition = threading.Condition()
        self._latest_frame: Image | None = None
        self._arrival_times: deque[float] = deque(maxlen=RATE_WINDOW_FRAME_COUNT)
        self._commands: queue.SimpleQueue[tuple[Callable[[], None], Future[None]]] = queue.SimpleQueue()
        self._reader_error: Exception | None = None
        self._is_running = True
        # macOS shows its permission prompt only for the main thread. On Windows, COM binds a capture to its thread.
        capture = self._open_capture() if self._backend == "avfoundation" else None
        self._thread = threading.Thread(target=self._run_reader, args=(capture,), daemon=True)
        self._thread.start()
        try:
            height, width = self._wait_for_frame(options.timeout_s + OPEN_TIMEOUT_S).shape[:2]
        except BaseException as error:
            self.close()
            if isinstance(error, DeviceError):
                raise DeviceError(self._describe_open_failure()) from None
            raise
        self._frame_size = width, height
        self.settings = self._controls.settings
        self.settings |= {"frame_width": width, "frame_height": height}
        if self._controls.exposure is None:  # has_capability treats None as absent.
            self.get_exposure = self.set_exposure = None  # type: ignore[assignment]

    @property
    def warnings(self) -> list[str]:
        """Every requested value that the camera has not applied."""
        options, warnings = self._options, list(self._controls.warnings)
        # A stream has its own size and rate, so the defaults are not a request.
        requested_keys = options.model_fields_set if self._backend == "ffmpeg" else {"size", "fps"}
        if "size" in requested_keys and self._frame_size != options.size:
            warnings.append(
                "camera.size: requested {}x{}, but frames are {}x{}. Set a size that the camera has.".format(
                    *options.size, *self._frame_size
                )
            )
        if "fps" in requested_keys and (fps := self._measure_fps()) > 0 and abs(fps / options.fps - 1) > RATE_TOLERANCE:
            warnings.append(
                f"camera.fps: requested {options.fps:g}, but the camera delivers {fps:.3g} frames a second. "
                "Set a rate that it has at this size and format, and an exposure shorter than one frame."
            )
        return warnings

    def read(self) -> Image:
        return cv2.cvtColor(self._wait_for_frame(self._options.timeout_s), cv2.COLOR_BGR2RGB)

    def get_exposure(self) -> float:
        """Return the exposure that the device has applied, in milliseconds."""
        assert self._controls.exposure
        return self._controls.exposure.applied_ms

    def set_exposure(self, milliseconds: float) -> None:
        exposure = self._controls.exposure
        assert exposure
        self._run_command(lambda: exposure.set_exposure(milliseconds))

    def set_zoom(self, value: float) -> None:
        self._run_command(lambda: self._controls.set_zoom(value))

    def close(self) -> None:
        self._is_running = False
        self._thread.join(CLOSE_TIMEOUT_S)

    def _describe_open_failure(self) -> str:
        cause = f" ({summarize_error(self._reader_error)})" if self._reader_error else ""
        message = (
            f"camera.device: it cannot be opened, or gives no frames{cause}. Check the cable, close any other program "
            "that uses it, allow camera access, and see `labrig devices`."
        )
        if self._backend != "avfoundation":
            return message
        if threading.current_thread() is not threading.main_thread():
            return f"{message} macOS asks for camera access only if the rig is opened on the main thread."
        return f"{message} If macOS now asks for camera access, allow it and run the command again."

    def _measure_fps(self) -> float:
        """DirectShow reports the requested rate as its own, so the reported rate serves only until frames arrive."""
        with self._frame_condition:
            if len(self._arrival_times) < RATE_WINDOW_FRAME_COUNT:
                return float(self.settings["fps"])
            return (RATE_WINDOW_FRAME_COUNT - 1) / (self._arrival_times[-1] - self._arrival_times[0])

    def _wait_for_frame(self, timeout_s: float) -> Image:
        with self._frame_condition:
            self._frame_condition.wait_for(lambda: self._latest_frame is not None or not self._is_running, timeout_s)
            frame, self._latest_frame = self._latest_frame, None
        if frame is None:
            raise DeviceError(STOPPED_MESSAGE) from self._reader_error
        return frame

    def _run_command(self, command: Callable[[], None]) -> None:
        """VideoCapture is not thread-safe, so the reader thread runs `command` between two frames."""
        completion: Future[None] = Future()
        self._commands.put((command, completion))
        try:
            completion.result(self._options.timeout_s)
        except TimeoutError:
            raise DeviceError(STOPPED_MESSAGE) from self._reader_error

    def _open_capture(self) -> Any:
        parameters = []
        if self._backend == "ffmpeg":
            parameters += [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, round(1000 * OPEN_TIMEOUT_S)]
            parameters += [cv2.CAP_PROP_READ_TIMEOUT_MSEC, round(1000 * self._options.timeout_s)]
        return cv2.VideoCapture(self._options.device, getattr(cv2, f"CAP_{self._backend.upper()}"), parameters)

    def _run_reader(self, capture: Any) -> None:
        try:
            capture = capture or self._open_capture()
            if capture.isOpened():
                self._controls = CaptureControls(capture, self._backend, self._options)
                self._read_frames(capture)
        except cv2.error as error:
            self._reader_error = error
        finally:
            if capture:
                capture.release()
            with self._frame_condition:
                self._is_running = False
                self._frame_condition.notify()

    def _read_frames(self, capture: Any) -> None:
        failure_count = 0
        while self._is_running and failure_count < MAX_CONSECUTIVE_FAILURES:
            while not self._commands.empty():
                self._execute_command(*self._commands.get())
            has_frame, frame = capture.read()
            failure_count = 0 if has_frame else failure_count + 1
            if has_frame:
                with self._frame_condition:
                    self._latest_frame = frame
                    self._arrival_times.append(monotonic())
                    self._frame_condition.notify()

    def _execute_command(self, command: Callable[[], None], completion: Future[None]) -> None:
        with self._frame_condition:
            self._latest_frame = None  # It predates the command.
        try:
            command()
        except Exception as error:
            completion.set_exception(error)
        else:
            completion.set_result(None)


def _select_backend(device: int | str) -> Backend:
    if isinstance(device, str) and not device.startswith("/dev/"):
        return "ffmpeg"
    return "dshow" if sys.platform == "win32" else "avfoundation" if sys.platform == "darwin" else "v4l2"
