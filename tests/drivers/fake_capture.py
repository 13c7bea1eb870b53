"""A UVC webcam behind each of OpenCV 5.1's backends. These need hardware, so the fakes replace cv2.VideoCapture."""

import threading
import time
from dataclasses import dataclass, field

import cv2
import numpy as np

PROPERTY_NAMES = {
    getattr(cv2, f"CAP_PROP_{name}"): name
    for name in (
        *("FRAME_WIDTH", "FRAME_HEIGHT", "FPS", "FOURCC", "EXPOSURE", "AUTO_EXPOSURE", "FOCUS", "AUTOFOCUS"),
        *("AUTO_WB", "WB_TEMPERATURE", "TEMPERATURE", "WHITE_BALANCE_BLUE_U", "GAIN", "ZOOM"),
    )
}
AUTOMATIC_MODES = {"AUTO_EXPOSURE": "EXPOSURE", "AUTO_WB": "WB_TEMPERATURE", "AUTOFOCUS": "FOCUS"}
INITIAL_FOCUS = 85  # Where autofocus has left the lens.


@dataclass
class Control:
    minimum: int
    maximum: int
    default: int
    value: int
    is_automatic: bool = False


@dataclass
class Webcam:
    controls: dict
    max_fps: dict = field(
        default_factory=lambda: {
            ("YUY2", (640, 480)): 30,
            ("YUY2", (1280, 720)): 10,
            ("MJPG", (640, 480)): 30,
            ("MJPG", (1280, 720)): 30,
        }
    )
    fourcc: str = "YUY2"
    size: tuple = (640, 480)
    fps: float = 30
    clock_s: float = 0  # Each frame advances it by one frame period.
    is_authorized: bool = True
    has_prompted: bool = False

    def select_format(self, fourcc, size, fps):
        """Keep the current format or size if the requested one does not exist."""
        self.fourcc = fourcc if any(fourcc == key[0] for key in self.max_fps) else self.fourcc
        self.size = size if (self.fourcc, size) in self.max_fps else self.size
        self.fps = min(fps, self.max_fps[self.fourcc, self.size])


class FakeCapture:
    exposure_control = (-11, -3, -5, -4)  # In log2 seconds.

    def __init__(self):
        self.webcam = Webcam(
            {
                "EXPOSURE": Control(*self.exposure_control, is_automatic=True),
                "WB_TEMPERATURE": Control(2800, 6500, 4000, 3300, is_automatic=True),
                "FOCUS": Control(0, 250, 0, INITIAL_FOCUS, is_automatic=True),
                "GAIN": Control(0, 255, 64, 20),
                "ZOOM": Control(100, 400, 100, 100),
            }
        )
        self.is_open = False
        self.requested_fps = 30
        self._pending_size = {}

    def open(self, device, api, parameters):
        assert api == self.api
        self.is_open, self._thread = True, threading.current_thread()
        return self

    def isOpened(self):
        return self.is_open

    def release(self):
        self.is_open = False

    def read(self):
        time.sleep(0.001)
        self.webcam.clock_s += 1 / self.webcam.fps
        return True, np.broadcast_to(np.uint8(0), (*self.webcam.size[::-1], 3))

    def get_exposure_ms(self):
        return 1000 * 2.0 ** self.webcam.controls["EXPOSURE"].value

    def set(self, property_id, value):
        name, webcam = PROPERTY_NAMES[property_id], self.webcam
        if name in ("FRAME_WIDTH", "FRAME_HEIGHT"):
            self._pending_size[name] = int(value)
            if len(self._pending_size) == 2:
                size = self._pending_size.pop("FRAME_WIDTH"), self._pending_size.pop("FRAME_HEIGHT")
                webcam.select_format(self.get_fourcc_after_restart(), size, self.requested_fps)
        elif name == "FPS":
            self.requested_fps = value
            webcam.select_format(self.get_fourcc_after_restart(), webcam.size, value)
        elif name == "FOURCC":
            return self.set_fourcc(int(value).to_bytes(4, "little").decode())
        else:
            return self.set_control(name, int(value))
        return True

    def get(self, property_id):
        name, webcam = PROPERTY_NAMES[property_id], self.webcam
        values = {"FRAME_WIDTH": webcam.size[0], "FRAME_HEIGHT": webcam.size[1], "FPS": self.get_fps()}
        values["FOURCC"] = cv2.VideoWriter.fourcc(*webcam.fourcc)
        return float(values[name] if name in values else self.get_control(name))

    def get_fourcc_after_restart(self):
        return self.webcam.fourcc

    def get_fps(self):
        return self.webcam.fps

    def set_fourcc(self, fourcc):
        self.webcam.select_format(fourcc, self.webcam.size, self.requested_fps)
        return True

    def get_control(self, name):
        return self.webcam.controls[name].value if name in self.webcam.controls else cv2.CAP_PROP_UNKNOWN

    def write_windows_control(self, name, value, is_automatic):
        """IAMCameraControl::Set and IAMVideoProcAmp::Set take a value with a mode, and refuse one out of range."""
        assert threading.current_thread() is self._thread, "COM objects belong to the thread that created them."
        control = self.webcam.controls.get(name)
        if not (control and control.minimum <= value <= control.maximum):
            return False
        control.value, control.is_automatic = value, is_automatic
        return True


class V4l2Capture(FakeCapture):
    api = cv2.CAP_V4L2
    exposure_control = (3, 2047, 250, 333)  # In units of 100 µs.
    exposure_values = None  # If set, the device rounds to the nearest of these.

    def get_exposure_ms(self):
        return self.webcam.controls["EXPOSURE"].value / 10

    def set_control(self, name, value):
        if not (control := self.webcam.controls.get(AUTOMATIC_MODES.get(name, name))):
            return False
        if name in AUTOMATIC_MODES:
            control.is_automatic = value != (1 if name == "AUTO_EXPOSURE" else 0)
            return True
        if control.is_automatic:
            return False
        if name == "EXPOSURE" and self.exposure_values:
            value = min(self.exposure_values, key=lambda supported: abs(supported - value))
        control.value = min(max(value, control.minimum), control.maximum)
        return True


class DirectShowCapture(FakeCapture):
    api = cv2.CAP_DSHOW

    def get_fourcc_after_restart(self):
        return "YUY2"

    def get_fps(self):
        return self.requested_fps

    def set_control(self, name, value):
        if not (control := self.webcam.controls.get(AUTOMATIC_MODES.get(name, name))):
            return False
        if name in AUTOMATIC_MODES:
            new_value = control.default if name == "AUTO_WB" else control.value
            return self.write_windows_control(AUTOMATIC_MODES[name], new_value, value == 1)
        return self.write_windows_control(name, value, control.is_automatic and name != "WB_TEMPERATURE")


class MediaFoundationCapture(FakeCapture):
    api = cv2.CAP_MSMF

    def get_fourcc_after_restart(self):
        return "MJPG"

    def set_fourcc(self, fourcc):
        return False

    def set_control(self, name, value):
        if name in ("AUTO_EXPOSURE", "AUTOFOCUS"):
            return self.write_windows_control(AUTOMATIC_MODES[name], value, value != 0)
        if name in ("AUTO_WB", "WB_TEMPERATURE"):
            return False
        return self.write_windows_control("WB_TEMPERATURE" if name == "TEMPERATURE" else name, value, False)

    def get_control(self, name):
        control = self.webcam.controls.get("WB_TEMPERATURE" if name == "TEMPERATURE" else name)
        return control.default if control else cv2.CAP_PROP_UNKNOWN


class AvFoundationCapture(MediaFoundationCapture):
    api = cv2.CAP_AVFOUNDATION

    def open(self, device, api, parameters):
        super().open(device, api, parameters)
        if not self.webcam.is_authorized:
            self.webcam.has_prompted = threading.current_thread() is threading.main_thread()
            self.is_open = False
        return self

    def set_control(self, name, value):
        return False

    def get_control(self, name):
        return cv2.CAP_PROP_UNKNOWN


FAKE_CAPTURES = {
    "v4l2": V4l2Capture,
    "dshow": DirectShowCapture,
    "msmf": MediaFoundationCapture,
    "avfoundation": AvFoundationCapture,
}
