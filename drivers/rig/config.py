"""The rig file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from labrig.core.config import read_toml, validate_settings
from labrig.core.registry import normalize_name
from labrig.core.settings import CaseInsensitive, Settings, lowercase_keys
from labrig.drivers.base import DEVICE_KINDS, DeviceKind
from labrig.drivers.mock.settings import MockSettings
from labrig.drivers.registry import MOCK_DRIVER

MOCK_DEVICES: dict[str, Any] = {kind: {"driver": MOCK_DRIVER} for kind in DEVICE_KINDS}
MOCK_FOCAL_MM = 35


def _normalize_driver_key(table: dict[str, Any]) -> dict[str, Any]:
    """The other keys keep their case, because they may be a driver's keyword arguments."""
    driver_name = normalize_name(str(lowercase_keys(table).get("driver", "")))
    return {"driver": driver_name, **{key: value for key, value in table.items() if key.lower() != "driver"}}


FrameLength = Annotated[int, Field(ge=64, le=1280, multiple_of=4)]
QuarterTurn = Literal[0, 90, 180, 270]
DeviceTable = Annotated[dict[str, Any], AfterValidator(_normalize_driver_key)]


class RigConfig(Settings):
    moves: Annotated[Literal["camera", "object"], CaseInsensitive] = "camera"
    focal_mm: float | None = Field(default=None, gt=0)
    zoom: Annotated[Literal["auto", "stage", "camera", "digital", "manual"], CaseInsensitive] = "auto"
    zoom_controls: tuple[tuple[float, float], ...] = ()  # Pairs of zoom_mm and the camera's own zoom value.
    digital_margin_mm: float = Field(default=5.0, ge=0)  # A digital zoom starts this far in, so that it can zoom out.
    size: tuple[FrameLength, FrameLength] = (320, 240)
    radius_mm: float | None = Field(default=None, gt=0)  # From the lens to the rotation axis, at pose 0.
    camera_channels: Annotated[Literal["rgb", "bgr"], CaseInsensitive] = "rgb"  # The order that the driver returns.
    # Corrections for frames and patterns: a left-right flip, and then a clockwise rotation.
    camera_mirrored: bool = False
    camera_rotation_deg: QuarterTurn = 0
    projector_mirrored: bool = False
    projector_rotation_deg: QuarterTurn = 0
    detect_stalls: bool = True
    simulated: bool = False
    projector: DeviceTable
    camera: DeviceTable
    stage: DeviceTable
    mock: MockSettings = MockSettings()

    def get_driver_name(self, kind: DeviceKind) -> str:
        return getattr(self, kind)["driver"]

    def get_driver_options(self, kind: DeviceKind) -> dict[str, Any]:
        return {key: value for key, value in getattr(self, kind).items() if key != "driver"}

    @property
    def mock_devices(self) -> set[DeviceKind]:
        return {kind for kind in DEVICE_KINDS if self.get_driver_name(kind) == MOCK_DRIVER}

    @property
    def has_mock_camera(self) -> bool:
        return "camera" in self.mock_devices

    @property
    def is_all_mock(self) -> bool:
        return self.mock_devices == set(DEVICE_KINDS)


def load_rig_config(source: Path | str | Mapping[str, Any]) -> RigConfig:
    if isinstance(source, Mapping):
        return validate_settings(RigConfig, source)
    config = validate_settings(RigConfig, read_toml(Path(source)))
    if (scene_path := Path(source).parent / config.mock.scene).is_file():
        return config.model_copy(update={"mock": config.mock.model_copy(update={"scene": str(scene_path.resolve())})})
    return config


def create_mock_config(scene: Path | str = "tennis", **physics: Any) -> RigConfig:
    return load_rig_config({**MOCK_DEVICES, "focal_mm": MOCK_FOCAL_MM, "mock": {"scene": str(scene), **physics}})
