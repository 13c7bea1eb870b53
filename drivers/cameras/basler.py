"""Basler cameras through pypylon."""

import math
import os
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from labrig.core.errors import DeviceError, summarize_error
from labrig.core.images import Image
from labrig.core.settings import CaseInsensitive
from labrig.drivers.cameras.exposure import REFRESH_STEPS_MS, ExposureStepper
from labrig.drivers.cameras.sensor import BayerPattern, SensorConverter, SensorSettings
from labrig.drivers.extras import import_extra

Transport = Literal["usb", "gige", "emulator"]
DEVICE_CLASSES: dict[Transport, str] = {"usb": "BaslerUsb", "gige": "BaslerGigE", "emulator": "BaslerCamEmu"}
EMULATOR_COUNT_VARIABLE = "PYLON_CAMEMU"
MAX_CONSECUTIVE_FAILURES = 10
RATE_TOLERANCE = 0.05  # Relative.
GAIN_TOLERANCE = 0.5  # In the camera's unit.

# Free-running acquisition of linear data, with no automatic mode. Each camera family has a subset of these features.
FIXED_FEATURES = {
    "AcquisitionMode": "Continuous",
    "TriggerSelector": "FrameStart",
    "TriggerMode": "Off",
    "ExposureMode": "Timed",
    "ExposureAuto": "Off",
    "GainAuto": "Off",
    "BalanceWhiteAuto": "Off",
    "BslColorSpace": "Off",
    "BslColorSpaceMode": "RGB",
    "ColorSpace": "RGB",
    "Gamma": 1.0,
    "GammaEnable": False,
    "LUTEnable": False,
    "AcquisitionFrameRateEnable": True,
}


@dataclass(frozen=True)
class PixelFormat:
    bit_depth: int
    bayer: BayerPattern | None = None
    is_bgr: bool = False


_BIT_DEPTHS = (12, 16, 10, 8)
_BAYER_PATTERNS: dict[str, BayerPattern] = {"RG": "rggb", "GR": "grbg", "GB": "gbrg", "BG": "bggr"}
# By GenICam name, in order of preference: colour first, and more than 8 bits, since 8 linear bits band in the shadows.
PIXEL_FORMATS = {
    **{
        f"Bayer{name}{bit_depth}": PixelFormat(bit_depth, pattern)
        for bit_depth in _BIT_DEPTHS
        for name, pattern in _BAYER_PATTERNS.items()
    },
    **dict.fromkeys(("RGB8", "RGB8Packed"), PixelFormat(8)),
    **dict.fromkeys(("BGR8", "BGR8Packed"), PixelFormat(8, is_bgr=True)),
    **{f"Mono{bit_depth}": PixelFormat(bit_depth) for bit_depth in _BIT_DEPTHS},
}


class BaslerSettings(SensorSettings):
    serial: Annotated[str, Field(coerce_numbers_to_str=True)] = ""  # Optional if there is only one camera.
    transport: Annotated[Transport, CaseInsensitive] = "usb"  # Only "gige" searches the network.
    pixel_format: str = ""
    size: tuple[PositiveInt, PositiveInt] | None = None  # A centred region. If None, the camera's region is kept.
    fps: float = Field(default=30.0, gt=0)
    gain: float | None = None  # In the camera's unit, which is dB on current models.
    timeout_s: float = Field(default=3.0, gt=0)


class BaslerCamera:
    Settings = BaslerSettings
    public_keys = ("serial", "transport", "pixel_format", "model", "pylon")
    has_deadline = True

    def __init__(self, options: BaslerSettings) -> None:
        self._options = options
        self._pylon = pylon = import_extra("pypylon.pylon", "basler")
        device_info = _select_device(options)
        self._camera = pylon.InstantCamera(pylon.TlFactory.GetInstance().CreateDevice(device_info))
        self._configuration_warnings: list[str] = []
        self.settings: dict[str, Any] = {
            "model": device_info.GetModelName(),
            "serial": device_info.GetSerialNumber(),
            "pylon": pylon.GetPylonVersionString(),
        }
        try:
            self._camera.Open()
            self._configure_camera()
            self._camera.StartGrabbing(pylon.GrabStrategy_LatestImageOnly)
        except BaseException:
            self.close()
            raise

    @property
    def warnings(self) -> list[str]:
        """Every requested value that the camera has not applied."""
        warnings = list(self._configuration_warnings)
        feature = self._find_feature("BslResultingAcquisitionFrameRate", "ResultingFrameRate", "ResultingFrameRateAbs")
        if feature is not None and not math.isclose(feature.Value, self._options.fps, rel_tol=RATE_TOLERANCE):
            warnings.append(
                f"camera.fps: requested {self._options.fps:g}, but the camera delivers {feature.Value:.3g} frames a "
                "second. Lower fps, the exposure, the size or the bit depth."
            )
        return warnings

    def read(self) -> Image:
        frame = self._grab_frame()
        return self._converter.convert_frame(frame[..., ::-1] if self._pixel_format.is_bgr else frame)

    def get_exposure(self) -> float:
        """Return the exposure that the device has applied, in milliseconds."""
        return self._exposure.applied_ms

    def set_exposure(self, milliseconds: float) -> None:
        self._exposure.set_exposure(milliseconds)

    def close(self) -> None:
        self._camera.DestroyDevice()

    def _configure_camera(self) -> None:
        options = self._options
        for name, value in FIXED_FEATURES.items():
            if (feature := self._find_feature(name)) is not None:
                feature.TrySetValue(value)
        self._configure_pixel_format()
        self._configure_region()
        self._write_number(options.fps, "AcquisitionFrameRate", "AcquisitionFrameRateAbs")
        self._exposure = ExposureStepper(
            self._write_exposure, self._write_exposure(options.exposure_ms), REFRESH_STEPS_MS
        )
        if options.gain is not None:
            applied_gain = self._write_number(options.gain, "Gain", "GainRaw")
            if not math.isclose(applied_gain, options.gain, abs_tol=GAIN_TOLERANCE):
                self._configuration_warnings.append(
                    f"camera.gain: requested {options.gain:g}, but the camera applied {applied_gain:g}. "
                    "Set a value in its range."
                )
        if (gain := self._find_feature("Gain", "GainRaw")) is not None:
            self.settings["gain"] = gain.Value

    def _configure_pixel_format(self) -> None:
        requested = self._options.pixel_format.strip()
        settable_names = self._camera.PixelFormat.Symbolics
        names = [name for name in PIXEL_FORMATS if name in settable_names]
        if not (matches := [name for name in names if requested.lower() in ("", name.lower())]):
            raise DeviceError(
                f"camera.pixel_format: {requested!r} is not available. Use one of: {', '.join(names) or 'none'}."
            )
        self._camera.PixelFormat.Value = self.settings["pixel_format"] = matches[0]
        self._pixel_format = PIXEL_FORMATS[matches[0]]
        self._converter = SensorConverter(self._options, self._pixel_format.bit_depth, self._pixel_format.bayer)

    def _configure_region(self) -> None:
        camera, requested_size = self._camera, self._options.size
        if requested_size:
            for size_name, offset_name, length in zip(
                ("Width", "Height"), ("OffsetX", "OffsetY"), requested_size, strict=True
            ):
                offset = getattr(camera, offset_name)
                offset.TrySetToMinimum()  # An offset reduces the maximum size.
                self._write_number(length, size_name)
                # An even offset keeps the Bayer pattern.
                offset.TrySetValue(offset.Max // 4 * 2, self._pylon.IntegerValueCorrection_Down)
        self.settings["size"] = size = camera.Width.Value, camera.Height.Value
        if requested_size and size != requested_size:
            self._configuration_warnings.append(
                "camera.size: requested {}x{}, but frames are {}x{}. Set a size that the camera has.".format(
                    *requested_size, *size
                )
            )

    def _write_exposure(self, exposure_ms: float) -> float:
        applied_ms = self._write_number(1000 * exposure_ms, "ExposureTime", "ExposureTimeAbs") / 1000
        self.settings["exposure_ms"] = applied_ms
        return applied_ms

    def _write_number(self, value: float, *names: str) -> float:
        """Set a feature to the nearest value that it allows, and return that value."""
        if (feature := self._find_feature(*names)) is None:
            raise DeviceError(f"camera: {self.settings['model']} has no {names[0]} feature. Use another driver.")
        if isinstance(feature, self._pylon.IntegerParameter):
            feature.SetValue(round(value), self._pylon.IntegerValueCorrection_Nearest)
        else:
            feature.SetValue(float(value), self._pylon.FloatValueCorrection_ClipToRange)
        return feature.Value

    def _find_feature(self, *names: str) -> Any:
        """Return the first of `names` that the camera has, or None. Camera families name one feature differently."""
        return next((feature for name in names if (feature := getattr(self._camera, name)).IsReadable()), None)

    def _grab_frame(self) -> Any:
        timeout_ms = round(1000 * self._options.timeout_s)
        for _ in range(MAX_CONSECUTIVE_FAILURES):
            try:
                result = self._camera.RetrieveResult(timeout_ms, self._pylon.TimeoutHandling_ThrowException)
            except self._pylon.GenericException as error:
                raise DeviceError(
                    f"camera: its frames have stopped ({summarize_error(error)}). "
                    "Check its cable, then run `labrig resume`."
                ) from error
            with result:
                if result.GrabSucceeded():
                    return result.Array
                failure = result.ErrorDescription
        raise DeviceError(
            f"camera: {MAX_CONSECUTIVE_FAILURES} consecutive frames were incomplete ({failure}). "
            "Check its cable, or lower fps or size, then run `labrig resume`."
        )


def enumerate_devices(transport: Transport) -> list[Any]:
    """Ask one transport layer only. pylon's default enumeration broadcasts on every network interface."""
    factory = import_extra("pypylon.pylon", "basler").TlFactory.GetInstance()
    if (transport_layer := factory.CreateTl(DEVICE_CLASSES[transport])) is None:  # It is not installed.
        return []
    try:
        return list(transport_layer.EnumerateDevices())
    finally:
        factory.ReleaseTl(transport_layer)


def list_cameras() -> dict[str, str]:
    """Map each USB camera's serial number to its model. With PYLON_CAMEMU set, list the emulated cameras instead."""
    transport: Transport = "emulator" if os.environ.get(EMULATOR_COUNT_VARIABLE) else "usb"
    return {
        device.GetSerialNumber(): f'{device.GetModelName()}, transport = "{transport}"'
        for device in enumerate_devices(transport)
    }


def _select_device(options: BaslerSettings) -> Any:
    devices = enumerate_devices(options.transport)
    if not devices:
        advice = "Check the cable, the power and camera.transport"
        if options.transport == "emulator":
            advice = f"Set {EMULATOR_COUNT_VARIABLE}=1"
        raise DeviceError(f"camera: there is no Basler camera on the {options.transport} transport. {advice}.")
    matches = [device for device in devices if options.serial.strip() in ("", device.GetSerialNumber())]
    if len(matches) != 1:
        problem = f"no camera has the serial number {options.serial}" if options.serial else "there are several cameras"
        serials = ", ".join(device.GetSerialNumber() for device in devices)
        raise DeviceError(f"camera.serial: {problem}. Set it to one of: {serials}.")
    return matches[0]
