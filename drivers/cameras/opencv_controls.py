"""Sets a VideoCapture's format and controls as each OpenCV backend requires, and reports what was not applied."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import cv2
from pydantic import BeforeValidator, Field, PositiveInt

from labrig.core.errors import DeviceError
from labrig.core.settings import CaseInsensitive, Settings
from labrig.drivers.cameras.exposure import (
    POWER_OF_TWO_STEPS_MS,
    REFRESH_PERIOD_MS,
    REFRESH_STEPS_MS,
    ExposureStepper,
)

Backend = Literal["v4l2", "dshow", "msmf", "avfoundation", "ffmpeg"]
DeviceIndex = BeforeValidator(lambda value: int(value) if isinstance(value, str) and value.isdecimal() else value)
CONTROL_KEYS = ("exposure_ms", "white_balance_k", "focus", "gain")
V4L2_EXPOSURE_UNITS_PER_MS = 10
CONTROL_TOLERANCE = 0.02  # Relative. A device rounds a control to its own step.


class CameraSettings(Settings):
    device: Annotated[int | str, DeviceIndex] = 0
    backend: Annotated[Backend | None, CaseInsensitive] = None
    size: tuple[PositiveInt, PositiveInt] = (1280, 720)
    fps: float = Field(default=30.0, gt=0)
    fourcc: str = Field(default="MJPG", pattern=r"^[ -~]{4}$")
    exposure_ms: float = Field(default=REFRESH_PERIOD_MS, gt=0)
    white_balance_k: int = Field(default=5000, gt=0)
    gain: float | None = None
    focus: float | None = None  # If None, the focus is locked at its current value.
    timeout_s: float = Field(default=3.0, gt=0)


@dataclass(frozen=True)
class BackendProfile:
    """Property names omit `CAP_PROP_`."""

    format_properties: tuple[str, ...]  # In the order in which the backend must receive them.
    manual_modes: tuple[tuple[str, int], ...] = ()  # The values that turn off the automatic modes.
    white_balance_property: str | None = None  # None if the backend has no controls at all.
    has_log2_exposure: bool = False
    has_readback: bool = True


_SIZE = ("FRAME_WIDTH", "FRAME_HEIGHT")
BACKEND_PROFILES: dict[Backend, BackendProfile] = {
    "v4l2": BackendProfile(
        ("FOURCC", *_SIZE, "FPS"), (("AUTO_EXPOSURE", 1), ("AUTO_WB", 0), ("AUTOFOCUS", 0)), "WB_TEMPERATURE"
    ),
    "dshow": BackendProfile(
        ("FPS", *_SIZE, "FOURCC"),
        (("AUTO_EXPOSURE", 0), ("AUTO_WB", 0), ("AUTOFOCUS", 0)),
        "WB_TEMPERATURE",
        has_log2_exposure=True,
    ),
    # On MSMF, writing a control turns its automatic mode off, and AUTOFOCUS = 0 or AUTO_EXPOSURE = 0 also writes 0 to
    # the control. `get` returns a control's default, so the current focus cannot be read and restored.
    "msmf": BackendProfile((*_SIZE, "FPS"), (), "TEMPERATURE", has_log2_exposure=True, has_readback=False),
    "avfoundation": BackendProfile((*_SIZE, "FPS")),
    "ffmpeg": BackendProfile(()),
}


class CaptureControls:
    """Configures `capture` on construction. Use it only on the thread that reads `capture`."""

    def __init__(self, capture: Any, backend: Backend, options: CameraSettings) -> None:
        self._capture, self._backend, self._options = capture, backend, options
        self._profile = BACKEND_PROFILES[backend]
        self.settings: dict[str, float | str] = {"backend": backend}  # Only values that the device has applied.
        self.warnings: list[str] = []
        self.exposure: ExposureStepper | None = None
        self._configure_format()
        if self._profile.white_balance_property:
            self._configure_controls(self._profile.white_balance_property)
        elif backend == "avfoundation" or options.model_fields_set.intersection(CONTROL_KEYS):
            self.warnings.append(
                f"camera: the {backend} backend cannot set {', '.join(CONTROL_KEYS)}. "
                "Lock them on the camera, or with its vendor's tool."
            )

    def set_zoom(self, value: float) -> None:
        applied = self._write_control("ZOOM", round(value)) if self._profile.white_balance_property else None
        if applied is None or not math.isclose(applied, round(value), rel_tol=CONTROL_TOLERANCE):
            raise DeviceError(
                f"zoom_controls: requested zoom {value:.0f}, but {_describe_outcome(applied)}. "
                'Use values that the camera has, or zoom = "digital".'
            )

    def _configure_format(self) -> None:
        options, properties = self._options, self._profile.format_properties
        values = {"FPS": options.fps, "FOURCC": cv2.VideoWriter.fourcc(*options.fourcc)}
        values |= zip(_SIZE, options.size, strict=True)
        for name in properties:
            self._set_property(name, values[name])
        self.settings |= {name.lower(): self._get_property(name) for name in (*_SIZE, "FPS")}
        if "FOURCC" in properties:
            self.settings["fourcc"] = fourcc = _decode_fourcc(self._get_property("FOURCC"))
            if fourcc != options.fourcc:
                self.warnings.append(
                    f"camera.fourcc: requested {options.fourcc}, but the format is {fourcc}. "
                    "Set a format that the camera has at this size."
                )
        elif "fourcc" in options.model_fields_set:
            self.warnings.append(f"camera.fourcc: the {self._backend} backend cannot select a format. Remove the key.")

    def _configure_controls(self, white_balance_property: str) -> None:
        options = self._options
        for name, manual_value in self._profile.manual_modes:
            self._set_property(name, manual_value)
        self._configure_exposure()
        properties = {"white_balance_k": white_balance_property, "focus": "FOCUS", "gain": "GAIN"}
        for key, name in properties.items():
            if (requested := getattr(options, key)) is None:
                if self._profile.has_readback and (value := self._get_property(name)) != cv2.CAP_PROP_UNKNOWN:
                    self.settings[key] = value
                continue
            if (applied := self._write_control(name, round(requested))) is not None:
                self.settings[key] = applied
            if applied is None or not math.isclose(applied, round(requested), rel_tol=CONTROL_TOLERANCE):
                self.warnings.append(
                    f"camera.{key}: requested {requested:g}, but {_describe_outcome(applied)}. "
                    "Set a value in the camera's range, or lock it on the camera."
                )
        if options.focus is None and not self._profile.has_readback:
            self.warnings.append(
                f"camera.focus: the {self._backend} backend cannot lock the focus at its current value, so autofocus "
                'may be on. Set camera.focus, or backend = "dshow".'
            )

    def _configure_exposure(self) -> None:
        applied_ms = self._write_exposure(self._options.exposure_ms)
        if applied_ms is None:
            applied_ms = self._write_raw_exposure(self._get_property("EXPOSURE"))  # Lock the device's own value.
            self.warnings.append(
                f"camera.exposure_ms: requested {self._options.exposure_ms:.3g}, but the camera refused it. "
                "Set a value in the camera's range, or lock it on the camera."
            )
        if applied_ms:
            steps_ms = POWER_OF_TWO_STEPS_MS if self._profile.has_log2_exposure else REFRESH_STEPS_MS
            self.exposure = ExposureStepper(self._write_exposure, applied_ms, steps_ms)

    def _write_exposure(self, exposure_ms: float) -> float | None:
        if self._profile.has_log2_exposure:
            return self._write_raw_exposure(round(math.log2(exposure_ms / 1000)))
        return self._write_raw_exposure(max(1, round(exposure_ms * V4L2_EXPOSURE_UNITS_PER_MS)))

    def _write_raw_exposure(self, value: float) -> float | None:
        """`value` is in the backend's unit. Return the applied exposure in milliseconds."""
        if (applied := self._write_control("EXPOSURE", value)) is None:
            return None
        applied_ms = 1000 * 2.0**applied if self._profile.has_log2_exposure else applied / V4L2_EXPOSURE_UNITS_PER_MS
        self.settings["exposure_ms"] = applied_ms
        return applied_ms

    def _write_control(self, name: str, value: float) -> float | None:
        """Return the value that the device applied, or None if it refused."""
        if not self._set_property(name, value):
            return None
        return self._get_property(name) if self._profile.has_readback else value

    def _set_property(self, name: str, value: float) -> bool:
        return self._capture.set(getattr(cv2, f"CAP_PROP_{name}"), value)

    def _get_property(self, name: str) -> float:
        return self._capture.get(getattr(cv2, f"CAP_PROP_{name}"))


def _describe_outcome(applied: float | None) -> str:
    return "the camera refused it" if applied is None else f"the camera applied {applied:g}"


def _decode_fourcc(value: float) -> str:
    """DirectShow identifies its RGB formats by a number that is not text."""
    code = int(value) & 0xFFFFFFFF
    text = code.to_bytes(4, "little").decode("latin-1")
    return text if text.isascii() and text.isprintable() else f"{code:#010x}"
