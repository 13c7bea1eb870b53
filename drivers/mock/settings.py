"""The mock bench's physics: the `[mock]` table of a rig file."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from labrig.core.settings import CaseInsensitive, Settings, lowercase_keys

FrameLength = Annotated[int, Field(ge=32, le=1280)]

PROFILES: dict[str, dict[str, Any]] = {
    # A single-chip DLP projector and a webcam.
    "consumer": {
        "white_segment": 0.7,
        "banding": 0.01,
        "exposure": 1.4,  # Grey is as bright as on the default bench.
        "denoise": 1.0,
        "local_tone": 0.25,
        "sharpen": 0.6,
        "jpeg_quality": 90,
    },
}


class MockSettings(Settings):
    profile: Annotated[Literal["default", "consumer"], CaseInsensitive] = "default"
    scene: str = "tennis"
    up_axis: Annotated[Literal["auto", "y", "z"], CaseInsensitive] = "auto"  # Of a mesh file.
    seed: int = Field(default=0, ge=0)

    # If None, each of these comes from the scene.
    fill: float | None = Field(default=None, gt=0.05, le=1.5)
    elevation_deg: float | None = Field(default=None, ge=0, le=75)
    yaw_deg: float | None = None

    projector_azimuth_deg: float = Field(default=8.0, ge=-60, le=60)
    projector_lift_deg: float = Field(default=7.0, ge=-10, le=30)
    projector_gamma: float = Field(default=2.2, ge=0.8, le=4)
    black_level: float = Field(default=0.012, ge=0, le=0.5)
    cross_talk: float = Field(default=0.06, ge=0, le=0.3)
    defocus: float = Field(default=1.0, gt=0, le=5)
    limited_range: bool = False
    white_segment: float = Field(default=0.0, ge=0, le=3)  # Its light at full white, relative to red + green + blue.
    banding: float = Field(default=0.0, ge=0, le=0.5)  # The relative amplitude of the colour wheel's bands.

    gloss: float = Field(default=0.12, ge=0, le=2)
    bounce: float = Field(default=1.0, ge=0, le=3)
    ambient: float = Field(default=0.08, ge=0, le=2)
    flicker: float = Field(default=0.0, ge=0, le=0.5)

    size: tuple[FrameLength, FrameLength] = (320, 240)
    distortion: float = Field(default=-0.12, ge=-1, le=1)
    camera_blur: float = Field(default=0.45, gt=0, le=5)
    camera_gamma: float = Field(default=2.2, ge=1, le=4)
    contrast: float = Field(default=0.25, ge=0, le=1)
    noise: float = Field(default=1.0, ge=0, le=20)
    exposure: float = Field(default=1.0, gt=0, le=50)
    auto_gain: bool = False
    denoise: float = Field(default=0.0, ge=0, le=10)
    local_tone: float = Field(default=0.0, ge=0, le=1)
    sharpen: float = Field(default=0.0, ge=0, le=3)
    jpeg_quality: int | None = Field(default=None, ge=10, le=100)
    jpeg_subsampling: Literal["4:2:0", "4:2:2", "4:4:4"] = "4:2:0"

    fps: float = Field(default=30.0, ge=1, le=240)
    lag_ms: float = Field(default=100.0, ge=0, le=2000)
    jitter_ms: float = Field(default=4.0, ge=0, le=200)
    drop_rate: float = Field(default=0.0, ge=0, le=0.5)
    stage_error_deg: float = Field(default=0.05, ge=0, le=5)

    @model_validator(mode="before")
    @classmethod
    def _apply_profile(cls, values: Any) -> Any:
        """Use the profile's value for each key that the table omits."""
        if not isinstance(values, Mapping):
            return values
        table = lowercase_keys(values)
        return PROFILES.get(str(table.get("profile")).strip().lower(), {}) | table
