"""Micro-Manager cameras through pymmcore-plus."""

import threading
from contextlib import ExitStack, suppress
from typing import Annotated, Any

from pydantic import Field

from labrig.core.errors import DeviceError
from labrig.core.images import Image
from labrig.core.settings import CaseInsensitive
from labrig.drivers.cameras.exposure import REFRESH_STEPS_MS, ExposureStepper
from labrig.drivers.cameras.sensor import BayerPattern, Encoding, SensorConverter, SensorSettings
from labrig.drivers.micromanager import CoreSettings, describe_device, get_device_labels, open_core

CLOSE_TIMEOUT_S = 2.0


class MicroManagerCameraSettings(CoreSettings, SensorSettings):
    device: str = ""  # A label. The default is the configuration's camera.
    bayer: Annotated[BayerPattern | None, CaseInsensitive] = None  # Micro-Manager does not report it.
    bit_depth: int | None = Field(default=None, ge=8, le=16)  # The default is what the adapter reports.
    encoding: Annotated[Encoding | None, CaseInsensitive] = None  # The default is sRGB for 8-bit RGB, or else linear.


class MicroManagerCamera:
    """Each `read` snaps one image, which every adapter supports and which is never stale."""

    Settings = MicroManagerCameraSettings
    public_keys = ("config", "adapter_directory", "device", "bayer", "encoding", "adapter", "core_version")

    def __init__(self, options: MicroManagerCameraSettings) -> None:
        self._snap_lock = threading.Lock()
        with ExitStack() as resources:
            self._core = core = resources.enter_context(open_core(options, "camera"))
            label = self._select_camera(options.device)
            self.settings: dict[str, Any] = {
                "device": label,
                "adapter": describe_device(core, label),
                "core_version": core.getVersionInfo(),
            }
            core.setAutoShutter(False)  # Otherwise each snap would switch on the configuration's light source.
            self._exposure = ExposureStepper(
                self._write_exposure, self._write_exposure(options.exposure_ms), REFRESH_STEPS_MS
            )
            self._configure_conversion(options)
            self._resources = resources.pop_all()

    def read(self) -> Image:
        return self._converter.convert_frame(self._snap_frame())

    def get_exposure(self) -> float:
        """Return the exposure that the device has applied, in milliseconds."""
        return self._exposure.applied_ms

    def set_exposure(self, milliseconds: float) -> None:
        self._exposure.set_exposure(milliseconds)

    def close(self) -> None:
        if self._snap_lock.acquire(timeout=CLOSE_TIMEOUT_S):  # Unloading would block on a snap that hangs.
            try:
                self._resources.close()
            finally:
                self._snap_lock.release()

    def _select_camera(self, requested_label: str) -> str:
        labels = get_device_labels(self._core, "Camera")
        label = requested_label or self._core.getCameraDevice()
        if label not in labels:
            problem = f"no camera {label!r}" if label else "no default camera"
            raise DeviceError(
                f"camera.device: the configuration has {problem}. Set it to one of: {', '.join(labels) or 'none'}."
            )
        self._core.setCameraDevice(label)
        return label

    def _configure_conversion(self, options: MicroManagerCameraSettings) -> None:
        frame = self._snap_frame()
        is_rgb, storage_bit_depth = frame.ndim == 3, 8 * frame.itemsize
        # Some adapters report the sensor's bit depth even for an 8-bit format.
        bit_depth = options.bit_depth or min(self._core.getImageBitDepth(), storage_bit_depth)
        if bit_depth > storage_bit_depth:
            raise DeviceError(
                f"camera.bit_depth: it is {bit_depth}, but frames have {storage_bit_depth} bits. Lower it."
            )
        encoding = options.encoding or ("srgb" if is_rgb and storage_bit_depth == 8 else "linear")
        self._converter = SensorConverter(options, bit_depth, options.bayer, encoding)
        self._converter.convert_frame(frame)  # Raises now if the format is unusable.
        self.settings |= {"size": frame.shape[1::-1], "bit_depth": bit_depth, "encoding": encoding}
        self.warnings: list[str] = []
        if not (is_rgb or options.bayer):
            self.warnings.append("camera.bayer: frames are read as monochrome. For a colour sensor, set its pattern.")

    def _write_exposure(self, exposure_ms: float) -> float:
        """Some adapters refuse a value outside their range, and others clamp it."""
        with suppress(RuntimeError):
            self._core.setExposure(exposure_ms)
        self.settings["exposure_ms"] = applied_ms = self._core.getExposure()
        return applied_ms

    def _snap_frame(self) -> Any:
        with self._snap_lock:
            self._core.snapImage()
            return self._core.getImage()
